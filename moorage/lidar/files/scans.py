"""Reads and writes a scan, in the format that its name gives."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from moorage.errors import BadInputError
from moorage.lidar.files import kitti, las, npy, ply
from moorage.lidar.files.access import about, write_whole

# A writer is given how far, in metres, its rounding may move a point.
Writer = Callable[[np.ndarray, float], bytes]
FORMATS: dict[str, tuple[Callable[[bytes], np.ndarray], Writer]] = {
    ".bin": (kitti.read, kitti.write),
    ".las": (las.read, las.write),
    ".laz": (las.read, las.write_compressed),
    ".ply": (ply.read, ply.write),
    ".npy": (npy.read, npy.write),
}
# Further than this from any origin, numbers are not coordinates but misread bytes.
_FURTHEST_M = 1e9


def check_name(path: Path) -> None:
    with about(path):
        if path.is_dir():
            raise BadInputError("it is a folder, not a scan")
        if path.suffix.lower() not in FORMATS:
            raise BadInputError(f"a scan's name must end in one of {', '.join(FORMATS)}")
        if path.name.lower().endswith(".pcd.bin"):
            raise BadInputError("that is nuScenes' layout, not KITTI's; use .npy")


def read_scan(path: Path) -> np.ndarray:
    """(n, 3) float64, finite and not empty."""
    check_name(path)
    with about(path):
        if not (data := path.read_bytes()):
            raise BadInputError("the file is empty")
        # Widening a signalling NaN would warn.
        with np.errstate(invalid="ignore", over="ignore"):
            points = np.ascontiguousarray(FORMATS[path.suffix.lower()][0](data), np.float64)
        if not len(points):
            raise BadInputError("it has no points")
        if not np.isfinite(points).all():
            bad = np.flatnonzero(~np.isfinite(points).all(axis=1))
            raise BadInputError(
                f"{len(bad):,} of its {len(points):,} points are not finite (NaN or infinity), "
                f"first point {bad[0]:,}; take them out"
            )
        if (furthest := np.abs(points).max()) > _FURTHEST_M:
            raise BadInputError(f"it has a coordinate of {furthest:.3g} m; is it a scan?")
        return points


def write_scan(path: Path, points: np.ndarray, slack_m: float) -> None:
    """Whole or not at all, with no point further than `slack_m` from where it was."""
    check_name(path)
    with about(path):
        data = FORMATS[path.suffix.lower()][1](points, slack_m)
    write_whole(path, data)
