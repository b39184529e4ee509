"""The bytes around the coded cells. docs/lidar-codec.md has the layout."""

import io
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from moorage.errors import BadInputError, MoorageError
from moorage.lidar.codec.values import Tolerance

VERSION = 1
_MAGIC = b"\x8dMl"
_CHECKSUM = struct.Struct("<I")
_SETTINGS = struct.Struct("<BBff")
_REFERENCE = struct.Struct("<8s4h")
MOST_REFERENCES = 2
LEAST_TOLERANCE_M, MOST_TOLERANCE_M = 5e-4, 100.0
_MOST_DEPTH, _MOST_POINTS = 48, 1 << 30
_VARINT_BYTES = 8


@dataclass(frozen=True)
class Placement:
    fingerprint: str
    quaternion: tuple[int, ...]  # w, x, y, z at any scale: from the scan to the reference
    anchor: tuple[int, ...]  # where the lattice's centre is in the reference


@dataclass(frozen=True)
class Header:
    tolerance: Tolerance
    step_m: float
    centre: tuple[int, ...]
    depth: int
    points: int
    references: tuple[Placement, ...] = ()
    weights: tuple[int, ...] = ()  # of the shifts, if there are any


def damaged(why: str) -> MoorageError:
    return MoorageError(f"the packed scan is damaged: {why}")


def write(header: Header, cells: bytes) -> bytes:
    flags = (header.tolerance.kind == "rmse") | bool(header.weights) << 1
    flags |= len(header.references) << 2
    data = _MAGIC + bytes([VERSION])
    data += _SETTINGS.pack(flags, header.depth, header.tolerance.metres, header.step_m)
    data += _varints(header.points, *header.centre)
    for each in header.references:
        data += _REFERENCE.pack(bytes.fromhex(each.fingerprint), *each.quaternion)
        data += _varints(*each.anchor)
    data += struct.pack(f"{len(header.weights)}b", *header.weights) + cells
    return data + _CHECKSUM.pack(zlib.crc32(data))


def read(data: bytes) -> tuple[Header, bytes]:
    """The header, and the coded cells."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise BadInputError("it is not a packed scan, or its first bytes are damaged")
    body, checksum = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    whole = len(body) > len(_MAGIC) and _CHECKSUM.pack(zlib.crc32(body)) == checksum
    version = int.from_bytes(data[len(_MAGIC) : len(_MAGIC) + 1])
    if version > VERSION:
        raise MoorageError(
            f"the packed scan {'' if whole else 'is damaged, or '}has format version {version}, "
            f"and this Moorage reads up to {VERSION}; use a newer Moorage"
        )
    if not whole:
        raise damaged("its checksum is wrong, so it was changed or cut short")
    source = io.BytesIO(body[len(_MAGIC) + 1 :])
    try:
        header = _fields(source)
    except (struct.error, IndexError):
        raise damaged("its header ends early") from None
    if version < 1 or not _possible(header):
        raise damaged("its header holds impossible values")
    return header, source.read()


def _fields(source: io.BytesIO) -> Header:
    flags, depth, metres, step_m = _SETTINGS.unpack(source.read(_SETTINGS.size))
    points, *centre = (_varint(source) for _ in range(4))
    references = []
    for _ in range(flags >> 2):
        name, *quaternion = _REFERENCE.unpack(source.read(_REFERENCE.size))
        anchor = tuple(_varint(source) for _ in range(3))
        references.append(Placement(name.hex(), tuple(quaternion), anchor))
    count = 4 * (1 + len(references)) if flags & 2 else 0
    weights = struct.unpack(f"{count}b", source.read(count))
    # The shortest decimal that gives the same float32: 0.15, as it was asked for.
    metres = float(str(np.float32(metres)))
    tolerance = Tolerance("rmse" if flags & 1 else "max", metres)
    return Header(tolerance, step_m, tuple(centre), depth, points, tuple(references), weights)


def _possible(header: Header) -> bool:
    return (
        LEAST_TOLERANCE_M <= header.tolerance.metres <= MOST_TOLERANCE_M
        and 1 <= header.step_m / header.tolerance.metres <= 16
        and 2 <= header.depth <= _MOST_DEPTH
        and 0 <= header.points <= _MOST_POINTS
        and all(abs(steps) < 1 << _MOST_DEPTH for steps in header.centre)
        and len(header.references) <= MOST_REFERENCES
        and all(any(each.quaternion) for each in header.references)
    )


def _varints(*values: int) -> bytes:
    data = bytearray()
    for value in values:
        rest = 2 * value if value >= 0 else -2 * value - 1
        while rest > 127:
            data.append(128 | rest & 127)
            rest >>= 7
        data.append(rest)
    return bytes(data)


def _varint(source: io.BytesIO) -> int:
    folded = 0
    for index in range(_VARINT_BYTES):
        byte = source.read(1)[0]
        folded |= (byte & 127) << 7 * index
        if byte < 128:
            return (folded >> 1) ^ -(folded & 1)
    raise damaged("its header holds a number that is too long")
