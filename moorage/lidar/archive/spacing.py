"""Divides a drive by the places of its scans: into parts, stretches, and key scans' groups."""

import itertools
import math
from typing import TypeVar

import numpy as np
from scipy.spatial import KDTree

# A scan is compared with a key scan no further away than this.
KEY_REACH_M = 15.0
# A key scan this near saves so much more that a few scans pay for storing one alone.
_NEAR_M, _FEW_SCANS = 5.0, 3
# A stretch shares one part of the base map, and has about as many key scans as fit in one.
STRETCH_M = 64.0
_MOST_STRETCH_SCANS = 256

T = TypeVar("T")


def share(scans: range, index: int, count: int) -> range:
    return scans[len(scans) * index // count : len(scans) * (index + 1) // count]


def stretches(places: np.ndarray) -> list[range]:
    """Of even length, along the path."""
    steps = np.linalg.norm(np.diff(places, axis=0, prepend=places[:1]), axis=1) / STRETCH_M
    lengths = np.clip(steps, 1 / _MOST_STRETCH_SCANS, 1)
    middles = np.cumsum(lengths) - lengths / 2
    count = math.ceil(lengths.sum())
    cuts = np.searchsorted(middles, np.linspace(0, lengths.sum(), count + 1)).tolist()
    return [range(*pair) for pair in itertools.pairwise(cuts) if pair[0] < pair[1]]


def new_keys(places: np.ndarray, keys: np.ndarray) -> list[int]:
    """Which scans to store alone, so that each has a key within reach, old or new."""
    nearest_m, chosen = np.asarray(KDTree(keys).query(places)[0]), []
    lacks = nearest_m > _NEAR_M
    while lacks.any():
        ahead = np.flatnonzero(lacks)
        apart_m = np.linalg.norm(places[ahead] - places[ahead[0]], axis=1)
        group = ahead[np.logical_and.accumulate(apart_m <= 2 * _NEAR_M)]
        # The middle of the group serves those before it and those after.
        middle = group[: (len(group) + 1) // 2]
        key = middle[apart_m[: len(middle)] <= _NEAR_M][-1]
        from_key_m = np.linalg.norm(places - places[key], axis=1)
        served = lacks & (from_key_m <= _NEAR_M)
        if served.sum() >= _FEW_SCANS or nearest_m[ahead[0]] > KEY_REACH_M:
            chosen.append(int(key))
            nearest_m = np.minimum(nearest_m, from_key_m)
            lacks &= ~served
        lacks[ahead[0]] = False
    return chosen


def spread(items: list[T], count: int) -> list[T]:
    """At most `count` of them, evenly."""
    count = min(count, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]
