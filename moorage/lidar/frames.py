"""Moves between the frames of scans."""

import numpy as np


def relative(pose: np.ndarray, base: np.ndarray | None = None) -> np.ndarray:
    """`pose` as seen from `base`, and exactly rigid, which a pose with few digits is not."""
    seen = pose.copy()
    if base is not None:
        # The difference first: a rounded rotation times a UTM position is metres out.
        seen[:3, 3] -= base[:3, 3]
        seen[:3] = base[:3, :3].T @ seen[:3]
    left, _, right = np.linalg.svd(seen[:3, :3])
    seen[:3, :3] = left @ right
    return seen


def moved(points: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """The same to the bit on every machine, which a matrix product is not."""
    x, y, z = (points[..., axis, None] for axis in range(3))
    return np.asarray(x * pose[:3, 0] + y * pose[:3, 1] + z * pose[:3, 2] + pose[:3, 3])
