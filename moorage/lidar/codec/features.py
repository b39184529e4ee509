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
_SECTORS, _RANGES, _SLOPES, _LEVELS = 8, 24, 256, 8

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
    "slope": _SLOPES,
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
    long, short = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    square = x * x + y * y
    # A square root is rounded as IEEE 754 prescribes.
    flat = np.sqrt(256.0 * square).astype(np.int64) + 1
    sector = np.where(5 * short < 2 * long, abs(x) > abs(y), 2 + (x * y > 0)) + 4 * (z > 0)
    ranges = np.searchsorted(1 << np.arange(_RANGES - 1), square, side="right")
    slope = np.clip(z * 2048 // flat + _SLOPES // 2, 0, _SLOPES - 1)
    levels = np.full(len(nodes), min(level, _LEVELS - 1))
    columns = {"level": levels, "sector": sector, "range": ranges, "slope": slope}
    return np.stack([FIRST[name] + column for name, column in columns.items()], axis=1)
