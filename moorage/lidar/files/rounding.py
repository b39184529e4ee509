"""Whether single precision can hold a cloud."""

import numpy as np


def as_float32(points: np.ndarray, slack_m: float) -> np.ndarray | None:
    """None if a point would move by more than `slack_m`."""
    narrow = points.astype("<f4")
    moved_m = np.linalg.norm(narrow - points, axis=1).max(initial=0)
    return narrow if moved_m <= slack_m else None
