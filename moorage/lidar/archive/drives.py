"""Finds an archive's drives, and each scan's records."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from moorage.errors import BadInputError
from moorage.lidar.archive import manifest
from moorage.lidar.archive.segments import (
    Address,
    DamagedError,
    Kind,
    Record,
    Segment,
    Slot,
    folder_of,
    read_record,
)
from moorage.lidar.files.access import about, shown
from moorage.units import printable

_MOST_NAME_BYTES = 100
_MOST_NAMES = 5
# What a drive's slots say of one scan. There are several after a repair, or a race of adders.
Copies = list[Slot | DamagedError]
Reader = Callable[[Path, Address], Record]


def is_name(name: str) -> bool:
    is_plain = name.isprintable() and "/" not in name and not name.startswith(".")
    return is_plain and 0 < len(name.encode()) <= _MOST_NAME_BYTES


def some(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(printable, names[:_MOST_NAMES])) + more


def drive_names(archive: Path) -> list[str]:
    with about(archive):
        entries = {e for e in os.listdir(archive) if not e.startswith(".")} - {"lost+found"}
        names = sorted(e.removesuffix(".drive") for e in entries if e.endswith(".drive"))
        if entries and not names:
            raise BadInputError(f"it is no LiDAR archive; it holds {some(sorted(entries))}")
    return names


def segments_of(archive: Path, drive: str, scans: range | None = None) -> list[Segment]:
    """All, or those with a slot for any of these scans."""
    with about(folder := folder_of(archive, drive)):
        names = sorted(os.listdir(folder))
    found = [s for name in names if (s := Segment.named(archive, drive, name))]
    return [segment for segment in found if scans is None or _overlap(segment.scans, scans)]


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


@dataclass
class Contents:
    scans: dict[int, Copies] = field(default_factory=dict)
    map_parts: list[Slot] = field(default_factory=list)


class Drive:
    def __init__(self, archive: Path, name: str) -> None:
        self.archive, self.name, self.folder = archive, name, folder_of(archive, name)
        self.manifest: manifest.Manifest | None = None
        self.fault: str | None = None
        try:
            self.manifest = manifest.read(self.folder)
        except DamagedError as error:
            self.fault = str(error)

    @classmethod
    def asked_for(cls, archive: Path, name: str) -> "Drive":
        with about(archive):
            if is_name(name) and folder_of(archive, name).is_dir():
                return cls(archive, name)
        held = some(drive_names(archive)) or "none"
        raise BadInputError(f"{shown(archive)} has no drive {printable(name)}; it has {held}")

    def copies(self, scans: range) -> dict[int, Copies]:
        """Reads these scans' slots alone."""
        found: dict[int, Copies] = {number: [] for number in scans}
        for segment in segments_of(self.archive, self.name, scans):
            numbers, first = _overlap(segment.scans, scans), segment.scans.start
            slots = segment.table(range(numbers.start - first, numbers.stop - first))
            for number, slot in zip(numbers, slots, strict=True):
                found[number] += [slot] if slot else []
        return found

    def contents(self) -> Contents:
        contents = Contents()
        for segment in segments_of(self.archive, self.name):
            for index, slot in enumerate(segment.table()):
                if slot and index < len(segment.scans):
                    contents.scans.setdefault(segment.scans[index], []).append(slot)
                elif isinstance(slot, Slot) and slot.kind is Kind.MAP:
                    contents.map_parts.append(slot)
        return contents

    def scan_names(self) -> dict[int, str]:
        """Without a manifest, the records still know theirs."""
        if self.manifest:
            return dict(enumerate(self.manifest.scans))
        names = {}
        for number, copies in sorted(self.contents().scans.items()):
            names[number] = f"#{number}"
            for slot in (copy for copy in copies if isinstance(copy, Slot)):
                with contextlib.suppress(DamagedError):
                    names[number] = read_record(self.archive, slot.address).name
        return names


@dataclass(frozen=True)
class Whole:
    """A record and all that it needs, with sound checksums."""

    address: Address
    records: dict[Address, Record]

    @property
    def record(self) -> Record:
        return self.records[self.address]


def whole(archive: Path, copies: Copies, read_reference: Reader = read_record) -> Whole:
    """The first copy that is."""
    fault = DamagedError("it is missing: its `add` has not finished, or a file is lost")
    for copy in copies:
        if isinstance(copy, DamagedError):
            fault = copy
            continue
        try:
            return gather(archive, copy.address, read_reference)
        except DamagedError as error:
            fault = error
    raise fault


def gather(archive: Path, address: Address, read_reference: Reader = read_record) -> Whole:
    record = read_record(archive, address)
    try:
        records = {at: read_reference(archive, at) for at in record.references}
        keys = [at for each in records.values() if each.is_map_part for at in each.references]
        records |= {at: read_reference(archive, at) for at in keys if at not in records}
    except DamagedError as error:
        raise DamagedError(f"its reference is hurt: {error}") from None
    return Whole(address, records | {address: record})
