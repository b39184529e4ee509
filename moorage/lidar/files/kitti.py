"""KITTI's .bin: x, y, z and reflectance, as little-endian float32, with no header."""

import numpy as np

from moorage.errors import BadInputError
from moorage.lidar.files.rounding import as_float32

_POINT_BYTES = 16


def read(data: bytes) -> np.ndarray:
    if len(data) % _POINT_BYTES:
        raise BadInputError(
            f"its {len(data):,} bytes are no whole number of KITTI's {_POINT_BYTES}-byte points; "
            "it is cut short, or has another layout"
        )
    return np.frombuffer(data, "<f4").reshape(-1, 4)[:, :3]


def write(points: np.ndarray, slack_m: float) -> bytes:
    if (narrow := as_float32(points, slack_m)) is None:
        raise BadInputError(
            f".bin holds float32, which at {np.abs(points).max():,.0f} m from the origin is too "
            "coarse for the error bound; write .laz, .las, .ply or .npy"
        )
    rows = np.zeros((len(points), 4), "<f4")
    rows[:, :3] = narrow
    return rows.tobytes()
