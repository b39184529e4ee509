"""Finds an archive's drives, and each scan's records."""

import contextlib
import os
from collections.abc import Iterable, Iterator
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


@dataclass
class Contents:
    scans: dict[int, Copies] = field(default_factory=dict)
    map_parts: list[Slot] = field(default_factory=list)

    def slots(self) -> Iterator[Slot]:
        yield from (c for copies in self.scans.values() for c in copies if isinstance(c, Slot))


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

    def segments(self) -> list[Segment]:
        with about(self.folder):
            names = sorted(os.listdir(self.folder))
        return [s for name in names if (s := Segment.named(self.archive, self.name, name))]

    def copies(self, number: int) -> Copies:
        """Reads this scan's slots alone."""
        found: Copies = []
        for segment in self.segments():
            try:
                if number in segment.scans and (slot := segment.slot(number)):
                    found.append(slot)
            except DamagedError as error:
                found.append(error)
        return found

    def contents(self) -> Contents:
        contents = Contents()
        for segment in self.segments():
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


def whole(archive: Path, copies: Copies) -> Whole:
    """The first copy that is."""
    fault = DamagedError("it is missing: its `add` has not finished, or a file is lost")
    for copy in copies:
        if isinstance(copy, DamagedError):
            fault = copy
            continue
        try:
            return gather(archive, copy.address)
        except DamagedError as error:
            fault = error
    raise fault


def gather(archive: Path, address: Address) -> Whole:
    record = read_record(archive, address)
    try:
        records = {at: read_record(archive, at) for at in record.references}
        keys = [at for each in records.values() if each.is_map_part for at in each.references]
        records |= {at: read_record(archive, at) for at in keys if at not in records}
    except DamagedError as error:
        raise DamagedError(f"its reference is hurt: {error}") from None
    return Whole(address, records | {address: record})
