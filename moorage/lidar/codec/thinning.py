"""Drops the sites whose bits buy the least error, for a bound on the RMSE."""

import numpy as np

from moorage.lidar.codec.cells import slot
from moorage.lidar.codec.compiled import kernel
from moorage.lidar.codec.lattice import FINE, Gathered, neighbours
from moorage.lidar.codec.values import Floats, Integers

# A site's points move to a site at most this many steps away, over all the moves that they make.
FARTHEST_STEPS = 2.0
_OFFSETS, _STEPS = neighbours(65)
# For each neighbour: its offset in steps, and the length of that.
_WAYS = np.column_stack([_OFFSETS, np.linalg.norm(_OFFSETS, axis=1)]) / FINE
# The first 14 neighbours share a face with the site.
_FACES = 14
# What a site costs, in units of the mean: one with few neighbours is hard to predict.
_COSTS = 3.0 / (1 + 0.6 * np.arange(_FACES + 1))
# The squared error, in square steps for each point of an average site, that is worth its cost.
_PRICE = 0.17
# Added where a branch would be hard to predict.
_NEVER = 1e30


def thin(scan: Gathered) -> tuple[Integers, Floats, Floats]:
    """The sites that stay, the number of points that each stands for, and their fine mean."""
    # The last count is that of the index -1.
    counts, sums = np.append(scan.counts, 0.0), scan.offsets / FINE
    _thin(
        scan.sites.keys,
        scan.sites.table,
        np.argsort(np.minimum(scan.counts, 65535).astype(np.uint16), kind="stable"),
        _STEPS,
        _WAYS,
        _COSTS * _PRICE * scan.counts.mean(),
        counts,
        sums,
        np.zeros(len(counts)),
    )
    kept = np.flatnonzero(counts)
    means = sums.take(kept, axis=0) * (FINE / counts[kept, None])
    return scan.sites.keys.take(kept, axis=0), counts[kept], means


@kernel
def _thin(
    keys: Integers,
    table: Integers,
    order: Integers,
    steps: Integers,
    ways: Floats,
    worth: Floats,
    counts: Floats,
    sums: Floats,
    moved: Floats,
) -> None:
    for site in order:
        x, y, z = keys[site, 0], keys[site, 1], keys[site, 2]
        count, sum_x, sum_y, sum_z = counts[site], sums[site, 0], sums[site, 1], sums[site, 2]
        least, heir, way, faces = np.inf, 0, 0, 0
        for n in range(1, len(ways)):
            if n > _FACES and (faces or count > worth[0]):
                break
            dx, dy, dz = steps[z & 1, n, 0], steps[z & 1, n, 1], steps[z & 1, n, 2]
            other = table[slot(keys, table, x + dx, y + dy, z + dz)]
            there = counts[other] > 0
            faces += there & (n <= _FACES)
            towards = ways[n, 0] * sum_x + ways[n, 1] * sum_y + ways[n, 2] * sum_z
            added = count * ways[n, 3] * ways[n, 3] - 2 * towards
            added += _NEVER * (1 - (there & (moved[site] + ways[n, 3] <= FARTHEST_STEPS)))
            if added < least:
                least, heir, way = added, other, n
        if least < worth[faces]:
            for axis in range(3):
                sums[heir, axis] += sums[site, axis] - count * ways[way, axis]
            counts[heir] += count
            counts[site] = 0
            moved[heir] = max(moved[heir], moved[site] + ways[way, 3])
