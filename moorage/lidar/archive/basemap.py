"""Builds a part of the base map: the surfaces that several scans of a stretch agree on."""

from collections.abc import Iterable

import numpy as np

from moorage.lidar import codec
from moorage.lidar.frames import moved, relative

# More scans than this add little surface.
SOURCES = 16
# What one scan alone has seen is mostly traffic, noise, or too far away to be seen again.
_LEAST_SCANS = 2
# Cells, against each kind of bound.
_CELL_SHARE = {"max": 1.0, "rmse": 2.0}


def build(
    scans: Iterable[tuple[np.ndarray, np.ndarray]], frame: np.ndarray, tolerance: codec.Tolerance
) -> codec.Packed | None:
    """From each scan's points and pose, in the frame whose pose is `frame`."""
    cell_m = tolerance.metres * _CELL_SHARE[tolerance.kind]
    clouds: list[np.ndarray] = []
    correction = np.eye(4)
    for points, pose in scans:
        given = relative(pose, frame)
        placed = correction @ given
        if clouds:
            # Poses drift, which would smear the surfaces.
            before = codec.Reference(np.concatenate(clouds[-3:]), relative(placed))
            fitted = codec.encode(points, tolerance, [before]).poses[0]
            placed = placed if fitted is None else fitted
            correction = placed @ np.linalg.inv(given)
        clouds.append(_thinned(moved(points, placed), cell_m, 1))
    surfaces = _thinned(np.concatenate(clouds), cell_m, _LEAST_SCANS)
    return codec.encode(surfaces, tolerance) if len(surfaces) else None


def _thinned(points: np.ndarray, cell_m: float, least: int) -> np.ndarray:
    """The mean of each cell that has at least so many points."""
    cells = np.floor(points / cell_m).astype(np.int64)
    order = np.lexsort(cells.T)
    starts = np.flatnonzero(np.r_[True, np.diff(cells[order], axis=0).any(axis=1)])
    counts = np.diff(starts, append=len(points))
    means = np.add.reduceat(points[order], starts) / counts[:, None]
    return np.asarray(means[counts >= least])
