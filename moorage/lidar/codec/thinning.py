"""Drops the sites whose bits buy the least error, for a bound on the RMSE."""

import numpy as np

from moorage.lidar.codec.cells import slot
from moorage.lidar.codec.compiled import kernel
from moorage.lidar.codec.lattice import FINE, Gathered, neighbours
from moorage.lidar.codec.values import Floats, Integers

# A site's points move to a site at most this many steps away, over all the moves that they make.
FARTHEST_STEPS = 2.0
_OFFSETS, _STEPS = neighbours(65)
# The first 14 neighbours share a face with the site.
_FACES = 14
# What a site costs, in units of the mean: one with few neighbours is hard to predict.
_COSTS = 2.2 / (1 + 0.35 * np.arange(_FACES + 1))
# The squared error, in square steps for each point of an average site, that is worth its cost.
_PRICE = 0.06


def thin(scan: Gathered) -> tuple[Integers, Floats, Floats]:
    """The sites that stay, the number of points that each stands for, and their fine mean."""
    counts, sums = scan.counts.astype(np.float64), scan.offsets / FINE
    _thin(
        scan.sites.keys,
        scan.sites.table,
        np.argsort(scan.counts, kind="stable"),
        _STEPS,
        _OFFSETS / FINE,
        _COSTS * _PRICE * counts.mean(),
        counts,
        sums,
        np.zeros(len(counts)),
    )
    kept = counts > 0
    return scan.sites.keys[kept], counts[kept], FINE * sums[kept] / counts[kept, None]


@kernel
def _thin(
    keys: Integers,
    table: Integers,
    order: Integers,
    steps: Integers,
    offsets: Floats,
    worth: Floats,
    counts: Floats,
    sums: Floats,
    moved: Floats,
) -> None:
    for site in order:
        x, y, z = keys[site, 0], keys[site, 1], keys[site, 2]
        least, heir, way, far, faces = np.inf, 0, 0, 0.0, 0
        for n in range(1, len(offsets)):
            if n > _FACES and (faces or counts[site] > worth[0]):
                break
            dx, dy, dz = steps[z & 1, n, 0], steps[z & 1, n, 1], steps[z & 1, n, 2]
            other = table[slot(keys, table, x + dx, y + dy, z + dz)]
            if other < 0 or counts[other] == 0:
                continue
            faces += n <= _FACES
            square, towards = 0.0, 0.0
            for axis in range(3):
                square += offsets[n, axis] * offsets[n, axis]
                towards += offsets[n, axis] * sums[site, axis]
            added, distance = counts[site] * square - 2 * towards, moved[site] + np.sqrt(square)
            if added < least and distance <= FARTHEST_STEPS:
                least, heir, way, far = added, other, n, distance
        if least < worth[faces]:
            for axis in range(3):
                sums[heir, axis] += sums[site, axis] - counts[site] * offsets[way, axis]
            counts[heir] += counts[site]
            counts[site] = 0
            moved[heir] = max(moved[heir], far)
