"""One scan to bytes and back, within a tolerance, helped by clouds that both sides hold.

docs/lidar-codec.md has the method. What needs numba is imported when it is first used.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from moorage.lidar.codec import header
from moorage.lidar.codec.values import (
    Description,
    Distances,
    Floats,
    Packed,
    Reference,
    Tolerance,
    cloud,
    summary,
)

__all__ = [
    "Description",
    "Distances",
    "Packed",
    "Reference",
    "Tolerance",
    "decode",
    "describe",
    "distances",
    "encode",
    "fingerprint",
]


def encode(points: ArrayLike, tolerance: Tolerance, references: Sequence[Reference] = ()) -> Packed:
    """Uses those of up to two references that make the bytes fewer."""
    from moorage.lidar.codec import encoder

    return encoder.encode(points, tolerance, references)


def decode(data: bytes, references: Sequence[ArrayLike] = ()) -> Floats:
    """The references may come in any order, and with others that are not needed."""
    from moorage.lidar.codec import decoder

    return decoder.decode(bytes(data), references)


def describe(data: bytes) -> Description:
    head = header.read(bytes(data))[0]
    names = tuple(each.fingerprint for each in head.references)
    return Description(header.VERSION, head.tolerance, names, head.points)


def fingerprint(points: ArrayLike) -> str:
    """The same for the same coordinates, in any order and of any type."""
    from moorage.lidar.codec import placement

    return placement.fingerprint(cloud(points, "the reference"))


def distances(a: ArrayLike, b: ArrayLike) -> Distances:
    """Between any two clouds, by other means than the encoder's own measure."""
    from scipy.spatial import KDTree

    one, other = cloud(a, "a cloud"), cloud(b, "a cloud")
    if not len(one) or not len(other):
        apart_m = math.inf if len(one) or len(other) else 0.0
        return Distances(apart_m, apart_m)
    ways = KDTree(other).query(one)[0], KDTree(one).query(other)[0]
    return summary(*(np.square(way) for way in ways))
