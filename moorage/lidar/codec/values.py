"""What the codec takes and returns."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moorage.errors import BadInputError

Floats = NDArray[np.float64]
Integers = NDArray[Any]  # of any width; numpy's types cannot follow their arithmetic

# Up to here, float64 places a point to a ten-thousandth of a millimetre.
FARTHEST_M = 1e9


@dataclass(frozen=True)
class Tolerance:
    """Bounds the distances to the nearest point of the other cloud.

    "max" bounds each, both ways; "rmse" bounds the mean of the two one-way RMSEs.
    """

    kind: Literal["max", "rmse"]
    metres: float


@dataclass(frozen=True)
class Reference:
    points: NDArray[Any]
    pose: NDArray[Any] | None = None  # 4x4, from the scan to these points; a guess will do


@dataclass(frozen=True)
class Distances:
    max_error_m: float
    rmse_m: float


@dataclass(frozen=True)
class Packed:
    data: bytes
    decoded: Floats
    used: tuple[int, ...]  # indices into the references given
    max_error_m: float
    rmse_m: float
    poses: tuple[Floats | None, ...]  # one for each reference given; None if it does not fit


@dataclass(frozen=True)
class Description:
    version: int
    tolerance: Tolerance
    references: tuple[str, ...]  # fingerprints
    points: int


def cloud(points: ArrayLike, name: str) -> Floats:
    """The points in the one layout that the kernels are compiled for."""
    array = np.require(points, np.float64, ["C", "W", "A", "E"])
    if not array.size:
        return np.zeros((0, 3))
    if array.ndim != 2 or array.shape[1] != 3:
        raise BadInputError(f"{name} has the shape {array.shape}; give rows of x, y and z")
    if not np.isfinite(array).all():
        bad = np.flatnonzero(~np.isfinite(array).all(axis=1))
        raise BadInputError(
            f"{name} has points that are not finite ({len(bad)}, the first in row {bad[0]})"
        )
    return array


def summary(*squares: Floats) -> Distances:
    """Of the squared distances, one way and the other."""
    return Distances(
        max(math.sqrt(way.max()) for way in squares),
        sum(math.sqrt(way.mean()) for way in squares) / 2,
    )
