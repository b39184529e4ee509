"""`add`: checks a drive against what the archive has of it, and stores the scans that it lacks."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from moorage.errors import BadInputError, MoorageError
from moorage.lidar.archive import manifest, spacing
from moorage.lidar.archive.basemap import Cloud
from moorage.lidar.archive.catalogue import Catalogue
from moorage.lidar.archive.drives import Contents, Drive, drive_names, gather, is_name, whole
from moorage.lidar.archive.getting import Decoder
from moorage.lidar.archive.segments import (
    Address,
    DamagedError,
    Kind,
    Slot,
    Writer,
    folder_of,
)
from moorage.lidar.archive.source import Source
from moorage.lidar.archive.stretch import Stretch
from moorage.lidar.bounds import FLAGS
from moorage.lidar.files.access import about, shown, sync_folder
from moorage.units import printable

# A run that is killed leaves a segment's unused slots behind.
_MOST_SEGMENT_SCANS = 1024
# About how much of the time goes to reading every scan first.
_CHECKING_SHARE = 0.03
_KEPT_REFERENCES = 4


class AddReport(msgspec.Struct):
    drive: str
    scans: int
    present_scans: int = 0
    added_scans: int = 0
    key_scans: int = 0
    map_parts: int = 0
    points: int = 0
    size_bytes: int = 0


def add(
    archive: Path, source: Source, part: tuple[int, int], tell: Callable[[float], None]
) -> AddReport:
    name, everything = source.recording.name, range(len(source.recording.files))
    if not is_name(name):
        raise BadInputError(
            f"`{printable(name)}` cannot name a drive; give a short --name, "
            "with no / in it and no dot in front"
        )
    scans, wanted = spacing.share(everything, *part), source.manifest()
    with about(archive):
        exists = archive.exists()
    stored = Drive(archive, name) if exists and name in drive_names(archive) else None
    if stored:
        _check_same(stored, wanted, is_all=scans == everything)
    contents = stored.contents() if stored else Contents()
    # A bad scan is found before anything is written.
    places = {}
    for done, number in enumerate(scans):
        tell(_CHECKING_SHARE * done / len(scans))
        scan = source.scan(number)
        copies = contents.scans.get(number, [])
        if any(isinstance(copy, Slot) and copy.source != scan.checksum for copy in copies):
            raise _taken(archive, name, f"in which scan {printable(scan.name)} differs")
        places[number] = scan.place

    report = AddReport(name, len(scans))
    missing = sum(number not in contents.scans for number in scans)
    try:
        drive = _open(archive, name, wanted, stored)
        for slot in _store(drive, source, places):
            _count(report, slot)
            share = report.added_scans / max(missing, report.added_scans, 1)
            tell(_CHECKING_SHARE + (1 - _CHECKING_SHARE) * share)
    except OSError as error:
        raise MoorageError(
            f"{shown(archive)}: {error.strerror}; what was stored is kept, "
            "and the same command goes on from there"
        ) from None
    report.present_scans = report.scans - report.added_scans
    return report


def _taken(archive: Path, name: str, how: str) -> BadInputError:
    return BadInputError(
        f"{shown(archive)} already has a drive {printable(name)}, {how}; give this one a --name"
    )


def _check_same(drive: Drive, wanted: manifest.Manifest, is_all: bool) -> None:
    held, how = drive.manifest, None
    if not held:
        # The slots still tell whether each scan is the same, but only all of them settle it.
        if not is_all:
            raise DamagedError(f"{drive.fault}; add the whole drive again, without --part")
        if any(number >= len(wanted.scans) for number in drive.contents().scans):
            how = "with more scans"
    elif (held.measure, held.metres) != (wanted.measure, wanted.metres):
        how = f"with {FLAGS[held.measure]}={held.metres:g}"
    elif held.scans != wanted.scans:
        how = "with other scans"
    elif held.poses != wanted.poses:
        how = "with other poses"
    elif held.first_scan != wanted.first_scan:
        how = f"in which scan {printable(held.scans[0])} differs"
    if how:
        raise _taken(drive.archive, drive.name, how)


def _open(archive: Path, name: str, wanted: manifest.Manifest, stored: Drive | None) -> Drive:
    if not stored:
        archive.mkdir(parents=True, exist_ok=True)
        sync_folder(archive.parent)
        manifest.create(folder_of(archive, name), wanted)
    elif not stored.manifest:
        manifest.write(stored.folder, wanted)
    drive = Drive(archive, name)
    # Another adder may have taken the name meanwhile.
    _check_same(drive, wanted, is_all=False)
    return drive


def _lacking(drive: Drive, scans: range) -> dict[int, bool]:
    """Those that are missing or hurt, and whether each was a key scan."""
    lacking = {}
    for number, copies in drive.copies(scans).items():
        try:
            whole(drive.archive, copies)
        except DamagedError:
            lacking[number] = any(isinstance(c, Slot) and c.kind is Kind.KEY for c in copies)
    return lacking


def _store(drive: Drive, source: Source, places: dict[int, np.ndarray]) -> Iterator[Slot]:
    catalogue, decoder = Catalogue(drive.archive), Decoder()

    @functools.lru_cache(_KEPT_REFERENCES)
    def load(address: Address) -> Cloud:
        found = gather(drive.archive, address)
        return decoder.points(found), found.record.pose

    scans = range(min(places), max(places) + 1) if places else range(0)
    count = math.ceil(len(scans) / _MOST_SEGMENT_SCANS)
    for block in (spacing.share(scans, index, count) for index in range(count)):
        if not (lacking := _lacking(drive, block)):
            continue
        writer = Writer(drive.archive, drive.name, range(min(lacking), max(lacking) + 1))
        with contextlib.closing(writer):
            for span in spacing.stretches(np.array([places[number] for number in block])):
                # Asked again, in case another adder has the same scans.
                still = lacking.keys() & _lacking(drive, block[span.start : span.stop])
                if here := {number: places[number] for number in sorted(still)}:
                    nearby = catalogue.near(np.array([*here.values()]), spacing.STRETCH_M)
                    hurt_keys = [number for number in here if lacking[number]]
                    yield from Stretch(source, here, writer, load).store(nearby, hurt_keys)


def _count(report: AddReport, slot: Slot) -> None:
    report.size_bytes += slot.address.size_bytes
    if slot.kind is Kind.MAP:
        report.map_parts += 1
    else:
        report.added_scans += 1
        report.key_scans += slot.kind is Kind.KEY
        report.points += slot.points
