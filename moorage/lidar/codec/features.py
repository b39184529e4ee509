"""What the model sees of a cell, as rows of its first layer.

A node's eight children are coded in turn. Child c is at (c & 1, c >> 1 & 1, c >> 2) in its node,
and a "spot" is 8 * n + c: child c of the n-th of the 27 nodes around and at the one being coded.
"""

import functools

import numpy as np

from moorage.lidar.codec.cells import CUBE
from moorage.lidar.codec.values import Integers

CHILDREN = np.array([(c & 1, c >> 1 & 1, c >> 2) for c in range(8)])
REFERENCES = 2
# A reference's points in a cell are counted as 0, 1, 2-3, 4-7 and so on.
DENSITIES = 8
_SECTORS, _RANGES, _LEVELS = 8, 24, 8

_SIZES = {
    "head": 8,  # the second layer, for each child
    "child": 8 * 4,  # by how many of the node's children are occupied so far
    "own": 5**3,
    "waiting": 8 * 27,
    "seen": REFERENCES * 4**3,
    "density": REFERENCES * DENSITIES,
    "references": 2 * (REFERENCES + 1),  # by the kind of tolerance
    "level": _LEVELS,
    "sector": _SECTORS,
    "range": _RANGES,
}
FIRST = dict(zip(_SIZES, np.cumsum([0, *_SIZES.values()]).tolist(), strict=False))
ROWS = sum(_SIZES.values())


@functools.cache
def spot_rows(leaves: bool) -> Integers:
    """By child and spot (the scan's, then each reference's); -1 where it is too far."""
    apart = (2 * CUBE[:, None] + CHILDREN).reshape(-1, 3) - CHILDREN[:, None]
    between = apart[..., 2] & 1 if leaves else np.zeros_like(apart[..., 2])
    # Odd layers of the lattice lie half a step aside. This gives both the same neighbours.
    apart[..., :2] -= (between * CHILDREN[:, 2:])[..., None]
    own = np.where(abs(apart).max(axis=2) <= 2, FIRST["own"] + (apart + 2) @ [1, 5, 25], -1)
    near = (abs(apart).max(axis=2) <= 1) & (apart[..., :2].max(axis=2) <= 1 - between)
    seen = FIRST["seen"] + (apart + 1) @ [1, 4, 16]
    return np.hstack([own, *(np.where(near, seen + 4**3 * r, -1) for r in range(REFERENCES))])


def node_rows(nodes: Integers, level: int, depth: int) -> Integers:
    """Where each node lies from the frame's centre, which is often the sensor."""
    # Twice the node's middle, in nodes.
    x, y, z = np.clip(2 * nodes + 1 - (1 << (depth - level - 1)), -(1 << 20), 1 << 20).T
    square, product = x * x + y * y, x * y
    # Along an axis, or along a diagonal: a sensor's rings run across that direction.
    sector = np.where(3 * abs(product) < square, abs(x) > abs(y), 2 + (product > 0))
    rows = np.empty((len(nodes), 3), np.int64)
    rows[:, 0] = FIRST["level"] + min(level, _LEVELS - 1)
    rows[:, 1] = FIRST["sector"] + sector + 4 * (z > 0)
    rows[:, 2] = FIRST["range"] + np.searchsorted(1 << np.arange(_RANGES - 1), square, "right")
    return rows
