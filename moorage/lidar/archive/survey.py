"""`list` and `verify`: what an archive holds, and which scans are hurt. They only read."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from moorage.errors import MoorageError
from moorage.lidar.archive.drives import Contents, Drive, drive_names
from moorage.lidar.archive.getting import Decoder
from moorage.lidar.archive.manifest import NewerError
from moorage.lidar.archive.salvage import Salvager
from moorage.lidar.archive.segments import Kind, Slot
from moorage.lidar.files.access import about
from moorage.lidar.single import POINT_BYTES


class Fault(msgspec.Struct):
    fault: str
    scans: list[str]


class Finding(msgspec.Struct):
    name: str
    status: Literal["unverified", "whole", "incomplete", "damaged", "newer"]
    faults: list[Fault]
    scans: int = 0
    stored_scans: int = 0
    key_scans: int = 0
    points: int = 0
    size_bytes: int = 0
    map_bytes: int = 0
    ratio: float = 0.0
    max_error_m: float | None = None
    rmse_m: float | None = None


def survey(
    archive: Path, only: str | None, every_byte: bool, tell: Callable[[float], None]
) -> list[Finding]:
    names, findings = drive_names(archive) if only is None else [only], list[Finding]()

    def tell_of_drive(share: float) -> None:
        tell((len(findings) + share) / len(names))

    for name in names:
        try:
            drive = Drive(archive, name) if only is None else Drive.asked_for(archive, name)
        except NewerError as error:
            findings.append(Finding(name, "newer", [Fault(str(error), [])]))
            continue
        try:
            findings.append(_look_at(drive, every_byte, tell_of_drive))
        except MoorageError as error:
            findings.append(Finding(name, "damaged", [Fault(str(error), [])]))
    return findings


def _look_at(drive: Drive, every_byte: bool, tell: Callable[[float], None]) -> Finding:
    names, contents, decoder = drive.scan_names(), drive.contents(), Decoder()
    finding = Finding(drive.name, "whole" if every_byte else "unverified", [], len(names))
    faults: dict[str, list[str]] = {drive.fault: []} if drive.fault else {}
    salvager, is_damaged = Salvager(drive), bool(faults)
    for number, name in names.items():
        tell(number / len(names))
        copies = contents.scans.get(number, [])
        slot = next((copy for copy in copies if isinstance(copy, Slot)), None)
        try:
            if every_byte or not slot:
                decoder.points(salvager.by_slots(copies))
        except MoorageError as error:
            faults.setdefault(str(error), []).append(name)
            is_damaged |= bool(copies)
        if slot:
            finding.stored_scans += 1
            finding.key_scans += slot.kind is Kind.KEY
            finding.points += slot.points
    if faults:
        finding.status = "damaged" if is_damaged else "incomplete"
        finding.faults = [Fault(*each) for each in faults.items()]
    _measure(finding, drive, contents)
    return finding


def _measure(finding: Finding, drive: Drive, contents: Contents) -> None:
    with about(drive.folder):
        finding.size_bytes = sum(path.stat().st_size for path in drive.folder.glob("[!.]*"))
    finding.map_bytes = sum(slot.address.size_bytes for slot in contents.map_parts)
    finding.ratio = POINT_BYTES * finding.points / max(finding.size_bytes, 1)
    if drive.manifest and drive.manifest.measure == "max":
        finding.max_error_m = drive.manifest.metres
    elif drive.manifest:
        finding.rmse_m = drive.manifest.metres
