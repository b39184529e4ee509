"""A segment: the file that one run of `add` appends records to, behind a table of their slots."""

import contextlib
import enum
import os
import re
import secrets
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import xxhash

from moorage.errors import MoorageError
from moorage.lidar.files.access import shown, sync_folder

# With its checksum a slot has 64 bytes, so none crosses a sector, and no crash tears one.
_SLOT = struct.Struct("<QQ3dQIB3x")
CHECKSUM_BYTES = 8
SLOT_BYTES = _SLOT.size + CHECKSUM_BYTES
_ROW = np.dtype(
    [("address", "V16"), ("place", "<f8", 3), ("_", "V12"), ("kind", "u1"), ("", "V11")]
)
# The table has a slot for a map part for every so many scans.
SCANS_A_MAP_SLOT = 8
_NAME = re.compile(r"(\d{6,9})-([1-9]\d{0,3})-([0-9a-f]{8})\.scans", re.ASCII)

# What comes out of an archive is never taken as a path.
FileName = Annotated[str, msgspec.Meta(pattern=r"^(?!\.)[^/\x00]*\Z")]
_Size = Annotated[int, msgspec.Meta(ge=0)]


class DamagedError(MoorageError):
    pass


class Kind(enum.IntEnum):
    KEY = 1  # a scan that needs nothing else, and that others may refer to
    DIFFERENCE = 2
    MAP = 3


_KINDS = frozenset(Kind)


class SegmentName(msgspec.Struct, frozen=True, array_like=True):
    first: int
    count: int
    token: int

    def __str__(self) -> str:
        return f"{self.first:06}-{self.count}-{self.token:08x}.scans"


class Address(msgspec.Struct, frozen=True, array_like=True):
    drive: FileName
    segment: SegmentName
    start: _Size
    size_bytes: _Size


class Record(msgspec.Struct, frozen=True, array_like=True):
    name: FileName
    pose_bytes: Annotated[bytes, msgspec.Meta(min_length=96, max_length=96)]
    references: tuple[Address, ...]
    data: bytes

    @property
    def is_map_part(self) -> bool:
        return not self.name

    @property
    def pose(self) -> np.ndarray:
        return np.vstack([np.frombuffer(self.pose_bytes, "<f8").reshape(3, 4), (0, 0, 0, 1)])


@dataclass(frozen=True)
class Slot:
    address: Address
    place: tuple[float, ...]
    source: int
    points: int
    kind: Kind


def pose_bytes(pose: np.ndarray) -> bytes:
    return np.asarray(pose[..., :3, :] + 0.0, "<f8").tobytes()


def folder_of(archive: Path, drive: str) -> Path:
    return archive / f"{drive}.drive"


def _read(archive: Path, where: Address) -> bytes:
    path = folder_of(archive, where.drive) / str(where.segment)
    try:
        with open(path, "rb", buffering=0) as file:
            size_bytes = min(
                where.size_bytes, max(os.fstat(file.fileno()).st_size - where.start, 0)
            )
            return os.pread(file.fileno(), size_bytes, where.start) if size_bytes else b""
    except OSError as error:
        raise DamagedError(f"{_named(where)}: {error.strerror}") from None


def _named(where: Address) -> str:
    return shown(folder_of(Path(), where.drive) / str(where.segment))


def parse_record(data: bytes) -> Record | None:
    body = data[CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(body) == data[:CHECKSUM_BYTES]:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(body, type=Record)
    return None


def read_record(archive: Path, where: Address) -> Record:
    data = _read(archive, where)
    if len(data) < where.size_bytes:
        raise DamagedError(f"{_named(where)} is cut short")
    if record := parse_record(data):
        return record
    last = where.start + where.size_bytes - 1
    raise DamagedError(f"{_named(where)} is damaged in bytes {where.start:,} to {last:,}")


@dataclass(frozen=True)
class Segment:
    archive: Path
    drive: str
    name: SegmentName

    @classmethod
    def named(cls, archive: Path, drive: str, name: str) -> "Segment | None":
        if not (match := _NAME.fullmatch(name)):
            return None
        return cls(archive, drive, SegmentName(int(match[1]), int(match[2]), int(match[3], 16)))

    @property
    def scans(self) -> range:
        return range(self.name.first, self.name.first + self.name.count)

    @property
    def slot_count(self) -> int:
        return len(self.scans) + len(self.scans) // SCANS_A_MAP_SLOT

    def read(self) -> bytes:
        return _read(self.archive, Address(self.drive, self.name, 0, sys.maxsize))

    def table(self, indices: range | None = None) -> list[Slot | DamagedError | None]:
        """A slot for each scan, and then those for map parts; or only these."""
        indices = range(self.slot_count) if indices is None else indices
        try:
            data = _read(self.archive, self._slots(indices.start, len(indices)))
        except DamagedError as error:
            return [error] * len(indices)
        return [
            self.parse(index, data[at * SLOT_BYTES : (at + 1) * SLOT_BYTES])
            for at, index in enumerate(indices)
        ]

    def rows(self) -> np.ndarray:
        """The table at a glance, with each `place` and `kind`. Nothing is checked."""
        data = _read(self.archive, self._slots(0, self.slot_count))
        return np.frombuffer(data, _ROW, len(data) // SLOT_BYTES)

    def checksum(self, index: int, body: bytes) -> bytes:
        """It also covers which scan the slot is for, so a renamed file passes for no other."""
        return xxhash.xxh3_64_digest(body, seed=self.scans.start + index)

    def _slots(self, index: int, count: int) -> Address:
        return Address(self.drive, self.name, index * SLOT_BYTES, count * SLOT_BYTES)

    def parse(self, index: int, data: bytes) -> Slot | DamagedError | None:
        """None if nothing was ever stored here."""
        if not any(data):
            return None
        body = data[: _SLOT.size]
        if data[_SLOT.size :] != self.checksum(index, body) or body[-4] not in _KINDS:
            return DamagedError(f"{_named(self._slots(index, 1))} is damaged in slot {index}")
        start, size_bytes, *place, source, points, kind = _SLOT.unpack(body)
        address = Address(self.drive, self.name, start, size_bytes)
        return Slot(address, tuple(place), source, points, Kind(kind))


class Writer:
    """Makes a new segment at its first record. A record is durable before its slot is written."""

    def __init__(self, archive: Path, drive: str, scans: range) -> None:
        name = SegmentName(scans.start, len(scans), secrets.randbits(32))
        self._segment = Segment(archive, drive, name)
        self._path = folder_of(archive, drive) / str(name)
        self._end = self._segment.slot_count * SLOT_BYTES
        self._map_slots = iter(range(len(scans), self._segment.slot_count))
        self._fd: int | None = None
        self._is_used = False

    def append(
        self, number: int | None, record: Record, place: np.ndarray, source: int, points: int
    ) -> Slot:
        """A map part has no number."""
        if self._fd is None:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            sync_folder(self._path.parent)
        if number is None:
            index, kind = next(self._map_slots), Kind.MAP
        else:
            index = self._segment.scans.index(number)
            kind = Kind.DIFFERENCE if record.references else Kind.KEY
        body = msgspec.msgpack.encode(record)
        data = xxhash.xxh3_64_digest(body) + body
        address = Address(self._segment.drive, self._segment.name, self._end, len(data))
        _write(self._fd, data, address.start)
        os.fsync(self._fd)
        self._end, self._is_used = self._end + address.size_bytes, True
        body = _SLOT.pack(address.start, address.size_bytes, *place, source, points, kind)
        _write(self._fd, body + self._segment.checksum(index, body), index * SLOT_BYTES)
        return Slot(address, tuple(place), source, points, kind)

    def close(self) -> None:
        if self._fd is None:
            return
        try:
            if self._is_used:
                os.fsync(self._fd)
            else:
                self._path.unlink()
        finally:
            os.close(self._fd)


def _write(fd: int, data: bytes, start: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], start + done)
