"""A drive as it lies on disk: a folder of scans, and a pose for each."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moorage.errors import BadInputError
from moorage.lidar.files.access import about, shown
from moorage.lidar.files.poses import is_kitti_calib, of_sensor, read_poses
from moorage.lidar.files.scans import FORMATS
from moorage.units import format_count, printable

# Where KITTI's odometry and raw drives, and others, keep their scans.
_SCAN_FOLDERS = ("velodyne", "velodyne_points/data", "scans")
_POSE_FILES = ("poses.txt", "poses.npy")


@dataclass(frozen=True)
class Recording:
    name: str
    files: list[Path]
    poses: np.ndarray
    calib: Path | None


def find_recording(
    folder: Path, poses: Path | None, calib: Path | None, finds_calib: bool = True
) -> Recording:
    path = os.path.abspath(folder)
    for inner in _SCAN_FOLDERS:
        path = path.removesuffix(f"/{inner}") or path
    # Naming a drive's velodyne/ is naming the drive.
    top = Path(path)
    homes = [folder] if path == os.path.abspath(folder) else [folder, top]
    usual = [home / name for home in homes for name in _POSE_FILES]
    kittis = top.parent.parent / "poses" / f"{top.name}.txt"
    if top.parent.name == "sequences":
        usual.append(kittis)
    with about(folder):
        files = _scans_in(folder, poses)
        poses = poses or next(filter(Path.exists, usual), None)
        if not poses:
            raise BadInputError("it has no poses.txt; name the scans' poses with --poses")
    if not calib and finds_calib:
        calib = next(filter(is_kitti_calib, (home / "calib.txt" for home in homes)), None)
        if not calib and poses is kittis:
            raise BadInputError(
                f"{shown(poses)} has a camera's poses if it is KITTI's, and {shown(folder)} has no "
                "calib.txt with a `Tr` line; give --calib, or --no-calib"
            )
    matrices = read_poses(poses)
    if len(matrices) != len(files):
        raise BadInputError(
            f"{shown(poses)} has {format_count(len(matrices), 'pose')}, and "
            f"{shown(files[0].parent)} has {format_count(len(files), 'scan')}; "
            "give a pose for each scan, in the order of their names"
        )
    return Recording(top.name, files, of_sensor(matrices, calib) if calib else matrices, calib)


def _scans_in(folder: Path, poses: Path | None) -> list[Path]:
    # glob would hide why a folder cannot be read.
    os.listdir(folder)
    for inner in (*_SCAN_FOLDERS, "."):
        files = [
            path
            for path in (folder / inner).glob("[!.]*")
            if path.suffix.lower() in FORMATS and path.name not in _POSE_FILES
            if not (poses and path.name == poses.name and path.samefile(poses))
        ]
        if files:
            break
    else:
        raise BadInputError(f"it has no scans, whose names end in one of {', '.join(FORMATS)}")
    seen: dict[str, Path] = {}
    for path in sorted(files, key=_in_order):
        if not path.name.isprintable():
            raise BadInputError(f"{printable(path.name)}: a scan's name must be printable")
        if (other := seen.setdefault(path.stem, path)) != path:
            raise BadInputError(f"{shown(other.name)} and {shown(path.name)} name the same scan")
    return list(seen.values())


def _in_order(path: Path) -> tuple[list[str | int], str]:
    """scan-9 comes before scan-10, and the time 12.25 before 12.5."""
    if seconds := re.fullmatch(r"([0-9]+)\.([0-9]+)", path.stem):
        return ["", int(seconds[1]), f".{seconds[2]}"], path.name
    parts = re.split(r"([0-9]+)", path.stem)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path.name
