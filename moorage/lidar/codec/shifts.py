"""Moves each site towards where its points probably were, from what the decoder knows too.

The shift is a weighted sum of hints: towards the occupied sites nearby, and towards each
reference's points. The encoder fits the weights; applying them is integer arithmetic.
"""

from collections.abc import Sequence

import numpy as np

from moorage.lidar.codec.cells import group
from moorage.lidar.codec.compiled import kernel
from moorage.lidar.codec.lattice import HALF, Gathered, neighbours
from moorage.lidar.codec.values import Floats, Integers

_OFFSETS, _STEPS = neighbours(15)
# Ranges of those neighbours. A hint is the mean of the points at them.
_OWN_SHELLS = (1, 9), (9, 15)
_REFERENCE_SHELLS = (0, 1), (1, 9)
_ONE = 64


def hints(sites: Integers, references: Sequence[Gathered]) -> Integers:
    """By hint, site and axis."""
    own = Gathered(group(sites)[0], np.ones(len(sites), np.int64), np.zeros_like(sites))
    shells = [(own, shell) for shell in _OWN_SHELLS]
    shells += [(reference, shell) for reference in references for shell in _REFERENCE_SHELLS]
    found = np.zeros((len(shells), len(sites), 3), np.int64)
    for hint, (cloud, (first, end)) in zip(found, shells, strict=True):
        if len(cloud.sites):
            near = cloud.sites.around(sites, _STEPS[:, first:end].copy())
            _mean(near, _OFFSETS[first:end], cloud.counts, cloud.offsets, hint)
    return found


def fit(found: Integers, counts: Floats, means: Floats) -> tuple[int, ...]:
    """For each hint, a weight along x and y and one along z."""
    # One way of the error counts points and the other counts sites.
    importance = (1 + counts / counts.mean())[:, None]
    weights = []
    for axes in (slice(0, 2), slice(2, 3)):
        plain = found[:, :, axes].reshape(len(found), -1).astype(np.float64)
        weighted = (found[:, :, axes] * importance).reshape(len(found), -1)
        normal = weighted @ plain.T + HALF * np.eye(len(found))
        weights.append(np.linalg.solve(normal, weighted @ means[:, axes].ravel()))
    return tuple(np.clip(np.rint(np.transpose(weights) * _ONE), -127, 127).astype(int).flat)


def shift(found: Integers, weights: Sequence[int]) -> Integers:
    by_axis = np.reshape(weights, (-1, 2))[:, [0, 0, 1]]
    total = np.einsum("hsa,ha->sa", found, by_axis)
    shifts: Integers = np.clip((total + _ONE // 2) // _ONE, -HALF, HALF)
    return shifts


@kernel
def _mean(
    near: Integers, offsets: Integers, counts: Integers, sums: Integers, means: Integers
) -> None:
    for site in range(len(near)):
        # The site itself counts as one point, so that a few points move it little.
        count, x, y, z = 1, 0, 0, 0
        for n in range(len(offsets)):
            other = near[site, n]
            there = other >= 0
            count += there * counts[other]
            x += there * (sums[other, 0] + counts[other] * offsets[n, 0])
            y += there * (sums[other, 1] + counts[other] * offsets[n, 1])
            z += there * (sums[other, 2] + counts[other] * offsets[n, 2])
        means[site, 0], means[site, 1], means[site, 2] = x // count, y // count, z // count
