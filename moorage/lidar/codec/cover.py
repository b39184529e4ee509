"""Chooses few sites such that each point has one within the lattice's covering radius."""

import numpy as np

from moorage.lidar.codec.cells import group
from moorage.lidar.codec.compiled import kernel
from moorage.lidar.codec.values import Floats, Integers

# The square of the covering radius, and room for the rounding of a sum of squares.
_REACH = 5 / 16 + 1e-12
# Of each of the two cubic lattices, at most two sites are in reach of a point.
_MOST = 4


def cover(steps: Floats) -> Integers:
    """Each site is also in reach of a point, so the bound holds both ways."""
    options, starts = (
        np.empty((_MOST * len(steps), 3), np.int64),
        np.zeros(len(steps) + 1, np.int64),
    )
    _in_reach(steps, options, starts)
    sites, ids = group(options[: starts[-1]])
    chosen = np.zeros(len(sites), np.bool_)
    chosen[ids[starts[:-1][np.diff(starts) == 1]]] = True
    _choose(ids, starts, chosen, np.zeros(len(sites), np.int64))
    return sites.keys[chosen]


@kernel
def _in_reach(steps: Floats, options: Integers, starts: Integers) -> None:
    count = 0
    for row in range(len(steps)):
        a, b, c = np.floor(steps[row, 0]), np.floor(steps[row, 1]), np.floor(steps[row, 2])
        for odd in range(2):
            # The whole steps come off first, which keeps this exact far from the centre.
            x, y, z = steps[row, 0] - a, steps[row, 1] - b, steps[row, 2] - c
            x, y, z = x - odd / 2, y - odd / 2, z - odd / 2
            i, j, k = np.rint(x), np.rint(y), np.rint(z)
            x, y, z, i, j, k = x - i, y - j, z - k, i + a, j + b, k + c
            square, most = x * x + y * y + z * z, max(abs(x), max(abs(y), abs(z)))
            options[count, 0], options[count, 1], options[count, 2] = i, j, 2 * k + odd
            count += square <= _REACH
            if square + 1 - 2 * most <= _REACH:
                if abs(x) == most:
                    i += np.sign(x)
                elif abs(y) == most:
                    j += np.sign(y)
                else:
                    k += np.sign(z)
                options[count, 0], options[count, 1], options[count, 2] = i, j, 2 * k + odd
                count += 1
        starts[row + 1] = count


@kernel
def _choose(ids: Integers, starts: Integers, chosen: Integers, wanted: Integers) -> None:
    """Counts the uncovered points at each site, then gives each point its most wanted one."""
    for sweep in range(2):
        for row in range(len(starts) - 1):
            best, covered = ids[starts[row]], False
            for option in range(starts[row], starts[row + 1]):
                covered |= chosen[ids[option]]
                if wanted[ids[option]] > wanted[best]:
                    best = ids[option]
            if covered:
                continue
            chosen[best] = sweep == 1
            for option in range(starts[row], starts[row + 1]):
                wanted[ids[option]] += 1 - 2 * sweep
