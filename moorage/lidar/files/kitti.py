"""KITTI's .bin: x, y, z and reflectance, as little-endian float32, with no header."""

import numpy as np

from moorage.errors import BadInputError
from moorage.lidar.files.rounding import as_float32

_POINT_BYTES = 16
# Other data sets call these .bin too. Every width divides the sample.
_OTHER_WIDTHS, _SAMPLE_VALUES = (3, 5, 6, 7), 2100
_CLEARLY = 4


def read(data: bytes) -> np.ndarray:
    if len(data) % _POINT_BYTES:
        raise BadInputError(
            f"its {len(data):,} bytes are no whole number of KITTI's {_POINT_BYTES}-byte points; "
            "it is cut short, or has another layout"
        )
    values = np.frombuffer(data, "<f4")
    if width := _other_width(values):
        raise BadInputError(
            f"its points have {width} numbers each, and KITTI's have 4; convert it to .npy"
        )
    return values.reshape(-1, 4)[:, :3]


def _other_width(values: np.ndarray) -> int | None:
    """A sensor's points follow each other closely, but not when their columns are mixed up."""
    # Mixed up, coordinates also land where the reflectance is.
    if len(values) < _SAMPLE_VALUES or not (values[3::4] < 0).any():
        return None
    middle = len(values) // 2 // _SAMPLE_VALUES * _SAMPLE_VALUES
    sample = values[middle : middle + _SAMPLE_VALUES]

    def step_m(width: int) -> float:
        return float(np.median(np.abs(np.diff(sample.reshape(-1, width)[:, :3], axis=0)).max(1)))

    widths = (width for width in _OTHER_WIDTHS if len(values) % width == 0)
    return next((width for width in widths if _CLEARLY * step_m(width) < step_m(4)), None)


def write(points: np.ndarray, slack_m: float) -> bytes:
    if (narrow := as_float32(points, slack_m)) is None:
        raise BadInputError(
            f".bin holds float32, which at {np.abs(points).max():,.0f} m from the origin is too "
            "coarse for the error bound; write .laz, .las, .ply or .npy"
        )
    rows = np.zeros((len(points), 4), "<f4")
    rows[:, :3] = narrow
    return rows.tobytes()
