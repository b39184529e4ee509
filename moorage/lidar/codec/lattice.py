"""The body-centred cubic lattice, which covers space with 54% of the sites of a cubic one.

Site (i, j, k) lies at (i + k % 2 / 2, j + k % 2 / 2, k / 2) steps. A "fine" coordinate counts
FINE to a step.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from moorage.lidar.codec.cells import Cells, enter, room_for
from moorage.lidar.codec.compiled import kernel, part
from moorage.lidar.codec.values import Floats, Integers

_FINE_BITS = 8
FINE = 1 << _FINE_BITS
HALF = FINE // 2
# No point is farther than this many steps from its nearest site.
COVERING_RADIUS = math.sqrt(5) / 4
TURN_BITS = 30
# Fine coordinates below this can be turned within 63 bits. Points farther out are left out.
_TURN_REACH = float(1 << 31)
_NO_TURN = np.zeros((0, 3), np.int64)


@dataclass(frozen=True)
class Frame:
    step_m: float
    centre: tuple[int, ...]  # in steps

    def steps(self, points: Floats) -> Floats:
        steps = points / self.step_m
        return steps - np.array(self.centre) if any(self.centre) else steps

    def metres(self, fine: Integers) -> Floats:
        points: Floats = (fine + FINE * np.array(self.centre)) * (self.step_m / FINE)
        return points


@dataclass(frozen=True)
class Gathered:
    """A cloud, with each point at its nearest site."""

    sites: Cells
    counts: Integers
    offsets: Integers  # the sum of the points' fine offsets from the site


def fine_of(sites: Integers) -> Integers:
    fine: Integers = sites * np.array([FINE, FINE, HALF])
    fine[:, :2] += (sites[:, 2:] & 1) * HALF
    return fine


def gather(points: Floats, frame: Frame) -> Gathered:
    return gather_turned(points, frame.step_m, FINE * np.array(frame.centre, float), _NO_TURN)


def gather_turned(points: Floats, step_m: float, origin: Floats, turn: Integers) -> Gathered:
    """Takes the fine `origin` off the points, and multiplies them by `turn` / 2 ** TURN_BITS."""
    (keys, table), sums = room_for(len(points)), np.empty((len(points), 4), np.int64)
    count = _gather(points, FINE / step_m, origin, turn, keys, table, sums)
    return Gathered(Cells(keys[:count], table), sums[:count, 3].copy(), sums[:count, :3].copy())


def neighbours(count: int) -> tuple[Integers, Integers]:
    """A site and those nearest to it: their fine offsets, and the steps for `Cells.around`."""
    halves = [
        half
        for half in itertools.product(range(-4, 5), repeat=3)
        if half[0] % 2 == half[1] % 2 == half[2] % 2
    ]
    near = np.array(sorted(halves, key=lambda half: sum(h * h for h in half))[:count])
    steps = np.stack([near, near])
    steps[1, :, :2] += 1
    steps[:, :, :2] >>= 1
    return near * HALF, steps


@kernel
def _gather(
    points: Floats,
    scale: float,
    origin: Floats,
    turn: Integers,
    keys: Integers,
    table: Integers,
    sums: Integers,
) -> int:
    count = 0
    for row in range(len(points)):
        # One product, rounded as IEEE 754 prescribes; all that follows is in whole numbers.
        a = np.rint(points[row, 0] * scale) - origin[0]
        b = np.rint(points[row, 1] * scale) - origin[1]
        c = np.rint(points[row, 2] * scale) - origin[2]
        if len(turn) and max(abs(a), max(abs(b), abs(c))) >= _TURN_REACH:
            continue
        x, y, z = int(a), int(b), int(c)
        if len(turn):
            x, y, z = (
                _turned(x, y, z, turn, 0),
                _turned(x, y, z, turn, 1),
                _turned(x, y, z, turn, 2),
            )
        odd = abs(_offset(x)) + abs(_offset(y)) + abs(_offset(z)) > 3 * FINE // 4
        x, y, z = x - odd * HALF, y - odd * HALF, z - odd * HALF
        i, j, k = (x + HALF) >> _FINE_BITS, (y + HALF) >> _FINE_BITS, (z + HALF) >> _FINE_BITS
        sums[count, 0] = sums[count, 1] = sums[count, 2] = sums[count, 3] = 0
        site, count = enter(keys, table, count, i, j, 2 * k + odd)
        sums[site, 0] += _offset(x)
        sums[site, 1] += _offset(y)
        sums[site, 2] += _offset(z)
        sums[site, 3] += 1
    return count


@part
def _turned(x: int, y: int, z: int, turn: Integers, axis: int) -> int:
    total: int = x * turn[0, axis] + y * turn[1, axis] + z * turn[2, axis]
    return total >> TURN_BITS


@part
def _offset(fine: int) -> int:
    return ((fine + HALF) & (FINE - 1)) - HALF
