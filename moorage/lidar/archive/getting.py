"""`get`: a scan from its own record and a few key scans, which need nothing themselves."""

import functools
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from moorage.errors import BadInputError, MoorageError
from moorage.lidar import bounds, codec
from moorage.lidar.archive import basemap
from moorage.lidar.archive.drives import Drive, Whole, some
from moorage.lidar.archive.salvage import Salvager
from moorage.lidar.archive.segments import DamagedError, Record
from moorage.lidar.files.access import about, shown
from moorage.lidar.files.poses import write_poses
from moorage.lidar.files.scans import FORMATS, check_name, write_scan
from moorage.units import format_count, printable

_KEPT_KEYS = 3 * basemap.MOST_KEYS


class Origin(msgspec.Struct):
    drive: str
    scan: str | None  # None for a part of the base map


class ScanReport(msgspec.Struct):
    drive: str
    scan: str
    decoded_points: int
    size_bytes: int
    pose: list[list[float]]
    references: list[Origin]


class DriveReport(msgspec.Struct):
    drive: str
    scans: int
    faults: dict[str, str]


class Decoder:
    """Neighbouring scans share key scans, so it keeps the last few."""

    def __init__(self) -> None:
        self._alone = functools.lru_cache(_KEPT_KEYS)(codec.decode)

    def points(self, found: Whole) -> np.ndarray:
        record = found.record
        if record.is_map_part or not record.references:
            return self._shared(record, found)
        references = [self._shared(found.records[at], found) for at in record.references]
        return codec.decode(record.data, references)

    def _shared(self, record: Record, found: Whole) -> np.ndarray:
        if not record.is_map_part:
            return self._alone(record.data)
        keys = [self._alone(found.records[at].data) for at in record.references]
        return basemap.points_of(record, keys)


def get_scan(drive: Drive, name: str, out: Path) -> ScanReport:
    check_name(out)
    _check_outside(drive.archive, out)
    number, name = _find(drive, name)
    try:
        copies = drive.copies(range(number, number + 1))[number]
        scan = Salvager(drive).by_any_means(number, name, copies)
        points = Decoder().points(scan)
    except MoorageError as error:
        raise DamagedError(f"scan {printable(name)} of {printable(drive.name)}: {error}") from None
    _write(out, scan, points)
    origins = [Origin(at.drive, scan.records[at].name or None) for at in scan.record.references]
    size_bytes, pose = scan.address.size_bytes, scan.record.pose.tolist()
    return ScanReport(drive.name, name, len(points), size_bytes, pose, origins)


def get_drive(drive: Drive, out: Path, suffix: str, tell: Callable[[float], None]) -> DriveReport:
    """Writes every scan that can be read, and their poses."""
    _check_outside(drive.archive, out)
    with about(out):
        if out.suffix.lower() in FORMATS:
            raise BadInputError("name the scan to write there, or a folder for the whole drive")
        out.mkdir(parents=True, exist_ok=True)
        # It may hold the originals.
        if any(out.iterdir()):
            raise BadInputError("the folder is not empty")
    names, contents, decoder = drive.scan_names(), drive.contents(), Decoder()
    salvager, poses, faults = Salvager(drive), [], {}
    for number, name in names.items():
        tell(number / len(names))
        try:
            scan = salvager.by_any_means(number, name, contents.scans.get(number, []))
            points = decoder.points(scan)
        except MoorageError as error:
            faults[name] = str(error)
            continue
        _write(out / f"{name}{suffix}", scan, points)
        poses.append(scan.record.pose)
    write_poses(out / "poses.txt", np.reshape(poses, (-1, 4, 4)))
    return DriveReport(drive.name, len(poses), faults)


def _write(out: Path, scan: Whole, points: np.ndarray) -> None:
    write_scan(out, points, bounds.slack_m(codec.describe(scan.record.data).tolerance))


def _check_outside(archive: Path, out: Path) -> None:
    with about(out):
        if out.resolve().is_relative_to(archive.resolve()):
            raise BadInputError(f"that is inside {shown(archive)}; write elsewhere")


def _find(drive: Drive, asked: str) -> tuple[int, str]:
    names = drive.scan_names()
    stem = Path(asked).stem if Path(asked).suffix.lower() in FORMATS else asked
    for spelled in (str, lambda name: name.lstrip("0") if name.isdecimal() else name):
        found = [(number, name) for number, name in names.items() if spelled(name) == spelled(stem)]
        if stem and len(found) == 1:
            return found[0]
    lacks = f"{printable(drive.name)} has no scan {printable(asked)}"
    if drive.fault:
        raise DamagedError(f"{lacks} that can be read, and {drive.fault}")
    raise BadInputError(
        f"{lacks}; it has {format_count(len(names), 'scan')}: {some(names.values())}"
    )
