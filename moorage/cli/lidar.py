"""`moorage lidar`: pack one scan, or keep whole drives in an archive."""

import dataclasses
import importlib.util
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.errors import BadInputError, MoorageError
from moorage.lidar.files.access import shown
from moorage.units import format_count, format_size, printable

# The engine is imported late, since numpy would slow `moorage --help`.
if TYPE_CHECKING:
    from moorage.lidar.archive.survey import Finding

app = typer.Typer(help="Store LiDAR scans as differences from past drives.", no_args_is_help=True)

_EXTRA = ("laspy", "lazrs", "numba")
_SCAN = "KITTI .bin, .las, .laz, .ply or .npy"

Format = StrEnum("Format", "bin las laz ply npy")
ArchiveArgument = Annotated[Path, typer.Argument(metavar="ARCHIVE", help="The archive's folder.")]
OnlyArgument = Annotated[str | None, typer.Argument(metavar="DRIVE", help="Only this drive.")]
MaxErrorOption = Annotated[
    float | None,
    typer.Option(metavar="M", help="No point is further from the other cloud, in metres."),
]
RmseOption = Annotated[
    float | None,
    typer.Option(metavar="M", help="Or bound the mean of the two one-way RMSEs, in metres."),
]


def _require_extra() -> None:
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise MoorageError(f'lidar needs {", ".join(missing)}; run: pip install "moorage[lidar]"')


@app.command()
def pack(
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help=f"{_SCAN}.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="What to write.")],
    reference: Annotated[
        Path | None, typer.Option(metavar="REF", help="An earlier scan of the same place.")
    ] = None,
    pose: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A rough pose, from SCAN's frame to REF's.")
    ] = None,
    max_error: MaxErrorOption = None,
    rmse: RmseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compress one scan, within --max-error or --rmse. Only its geometry is kept."""
    _require_extra()
    from moorage.lidar import bounds, single

    done = single.pack(scan, output, bounds.tolerance_of(max_error, rmse), reference, pose)
    if as_json:
        print_json(done)
        return
    print(
        f"Packed {format_count(done.points, 'point')} into {format_size(done.size_bytes)}, "
        f"{done.ratio:.1f} times smaller; max error {done.max_error_m:.4f} m, "
        f"RMSE {done.rmse_m:.4f} m."
    )
    if reference and done.used_reference:
        print("Keep the reference: unpack needs it.")
    elif reference:
        print("The reference did not help, so unpack does not need it.")


@app.command()
def unpack(
    packed: Annotated[Path, typer.Argument(metavar="OUT", help="What pack wrote.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="SCAN", help=f"{_SCAN}.")],
    reference: Annotated[
        Path | None, typer.Option(metavar="REF", help="The scan that it was packed against.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a packed scan's points."""
    _require_extra()
    from moorage.lidar import single

    done = single.unpack(packed, output, reference)
    if as_json:
        print_json(done)
    else:
        print(f"Wrote {format_count(done.decoded_points, 'point')} to {shown(output)}.")


@app.command()
def add(
    archive: ArchiveArgument,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A drive's scans.")],
    max_error: MaxErrorOption = None,
    rmse: RmseOption = None,
    poses: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A pose for each scan, if not FOLDER/poses.txt."),
    ] = None,
    calib: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="KITTI's calibration, if not FOLDER/calib.txt."),
    ] = None,
    no_calib: Annotated[
        bool, typer.Option("--no-calib", help="The poses are the LiDAR's; ignore calib.txt.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="DRIVE", help="If not the folder's.")
    ] = None,
    part: Annotated[
        str, typer.Option(metavar="I/N", help="Only the Ith of N parts, counted from 0.")
    ] = "0/1",
    as_json: JsonFlag = False,
) -> None:
    """Put a drive into an archive. Run again, it stores only what is missing or hurt."""
    _require_extra()
    from moorage.cli.progress import progress
    from moorage.lidar import bounds
    from moorage.lidar.archive import adding
    from moorage.lidar.archive.source import Source
    from moorage.lidar.files.recording import find_recording

    tolerance = bounds.tolerance_of(max_error, rmse)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part, re.ASCII)
    if not match or int(match[1]) >= int(match[2]):
        raise BadInputError(f"--part={printable(part)}: four parts are 0/4, 1/4, 2/4 and 3/4")
    if calib and no_calib:
        raise BadInputError("give --calib or --no-calib, not both")
    recording = find_recording(folder, poses, calib, finds_calib=not no_calib)
    if name is not None:
        recording = dataclasses.replace(recording, name=name)
    if recording.calib and not calib:
        _warn(f"taking the poses as the camera's, by {shown(recording.calib)} (see --no-calib)")
    with progress("Adding") as tell:
        done = adding.add(
            archive, Source(recording, tolerance), (int(match[1]), int(match[2])), tell
        )
    if as_json:
        print_json(done)
        return
    print(
        f"{printable(done.drive)}: added {format_count(done.added_scans, 'scan')} in "
        f"{format_size(done.size_bytes)}, and found {done.present_scans:,} there already."
    )


@app.command()
def get(
    archive: ArchiveArgument,
    drive: Annotated[str, typer.Argument(metavar="DRIVE", help="Its name in the archive.")],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="OUT", help=f"{_SCAN}; for a drive, a new folder."),
    ],
    scan: Annotated[
        str | None, typer.Argument(metavar="SCAN", help="Its file's name, such as 000720 or 720.")
    ] = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", help="Of a whole drive's scans, if not bin."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one scan, or a whole drive with its poses. Exits 1 if a scan is hurt or missing."""
    _require_extra()
    from moorage.cli.progress import progress
    from moorage.lidar.archive.drives import Drive, some
    from moorage.lidar.archive.getting import get_drive, get_scan

    if scan is not None and form:
        raise BadInputError("--format is for a whole drive; one scan's is the ending of OUT")
    found = Drive.asked_for(archive, drive)
    if found.fault:
        _warn(f"{found.fault}; going by the scans' own records")
    if scan is not None:
        one = get_scan(found, scan, output)
        if as_json:
            print_json(one)
        else:
            print(f"Wrote {format_count(one.decoded_points, 'point')} to {shown(output)}.")
        return
    with progress("Getting") as tell:
        done = get_drive(found, output, f".{form or 'bin'}", tell)
    if as_json:
        print_json(done)
    else:
        print(f"Wrote {format_count(done.scans, 'scan')} and their poses to {shown(output)}.")
    if done.faults:
        raise MoorageError(f"left out {some(done.faults)}; `moorage lidar verify` says why")


@app.command("list")
def list_drives(
    archive: ArchiveArgument, drive: OnlyArgument = None, as_json: JsonFlag = False
) -> None:
    """List the drives. Exits 1 if a manifest or an index is damaged."""
    findings = _survey(archive, drive, False, as_json)
    if any(each.status in ("damaged", "newer") for each in findings):
        raise typer.Exit(1)


@app.command()
def verify(archive: ArchiveArgument, drive: OnlyArgument = None, as_json: JsonFlag = False) -> None:
    """Decode every scan. Exits 1 if one is hurt or missing, or there is none."""
    findings = _survey(archive, drive, True, as_json)
    if {each.status for each in findings} != {"whole"}:
        raise typer.Exit(1)


def _survey(archive: Path, drive: str | None, every_byte: bool, as_json: bool) -> "list[Finding]":
    _require_extra()
    from moorage.cli.progress import progress
    from moorage.lidar.archive.drives import some
    from moorage.lidar.archive.survey import survey

    with progress("Reading") as tell:
        findings = survey(archive, drive, every_byte, tell)
    if as_json:
        print_json({"drives": findings})
    elif not findings:
        print(f"{shown(archive)} has no drive.")
    else:
        headers = "drive", "scans", "keys", "bound", "size", "of it map", "ratio", "status"
        print_table(shown(archive), headers, map(_row, findings))
        for finding in findings:
            for each in finding.faults:
                scans = f"scan {some(each.scans)}: " if each.scans else ""
                print(f"{printable(finding.name)}: {scans}{each.fault}")
    return findings


def _row(drive: "Finding") -> tuple[object, ...]:
    scans = f"{drive.stored_scans:,}"
    scans += f" of {drive.scans:,}" if drive.stored_scans < drive.scans else ""
    bounds = {"max": drive.max_error_m, "RMSE": drive.rmse_m}
    bound = "".join(f"{kind} {metres:g} m" for kind, metres in bounds.items() if metres)
    sizes = format_size(drive.size_bytes), format_size(drive.map_bytes), f"{drive.ratio:.1f}"
    return printable(drive.name), scans, drive.key_scans, bound, *sizes, drive.status


def _warn(text: str) -> None:
    print(f"moorage: {text}", file=sys.stderr)
