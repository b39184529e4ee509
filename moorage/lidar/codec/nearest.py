"""Exact nearest neighbours within a few cells: several times faster than a k-d tree."""

import math

import numpy as np

from moorage.lidar.codec.cells import enter, room_for, slot
from moorage.lidar.codec.compiled import kernel, part
from moorage.lidar.codec.values import Distances, Floats, Integers, summary


class Grid:
    def __init__(self, points: Floats, cell_m: float) -> None:
        self._cell_m = cell_m
        (keys, table), count = room_for(len(points)), len(points)
        self._order, self._columns = np.empty(count, np.int64), np.empty((3, count))
        self._index = keys, table, np.zeros(count + 2, np.int64)
        _sort(
            points, 1 / cell_m, *self._index, np.empty(count, np.int32), self._order, self._columns
        )

    def nearest(self, queries: Floats, rings: int) -> tuple[Floats, Integers]:
        """Distances and indices; infinite, with any index, beyond `rings` cells."""
        squares, found = np.empty(len(queries)), np.empty(len(queries), np.int64)
        _nearest(*self._index, self._columns, self._cell_m, rings, queries, squares, found)
        return np.sqrt(squares), self._order[found]

    def distances(self, other: Floats, reach_m: float) -> Distances:
        """Between the two clouds; infinite if they are farther apart than `reach_m`."""
        own, theirs = np.full(self._columns.shape[1], np.inf), np.empty(len(other))
        bits = own.view(np.int64), theirs.view(np.int64)
        _meet(*self._index, self._columns, self._cell_m, other, *bits)
        sure = (self._cell_m / 2) ** 2 * (1 - 1e-9)
        if len(rest := np.flatnonzero(own > sure)):
            queries, cell_m = self._columns[:, rest].T.copy(), 2 * self._cell_m
            own[rest] = Grid(other, cell_m).nearest(queries, math.ceil(reach_m / cell_m))[0] ** 2
        if len(rest := np.flatnonzero(theirs > sure)):
            theirs[rest] = self.nearest(other[rest], math.ceil(reach_m / self._cell_m))[0] ** 2
        return summary(own, theirs)


@kernel
def _sort(
    points: Floats,
    scale: float,
    keys: Integers,
    table: Integers,
    starts: Integers,
    ids: Integers,
    order: Integers,
    columns: Floats,
) -> None:
    count = 0
    for row in range(len(points)):
        x, y, z = points[row, 0] * scale, points[row, 1] * scale, points[row, 2] * scale
        ids[row], count = enter(keys, table, count, _floor(x), _floor(y), _floor(z))
        starts[ids[row] + 2] += 1
    for cell in range(count):
        starts[cell + 2] += starts[cell + 1]
    for row in range(len(points)):
        at = starts[ids[row] + 1]
        starts[ids[row] + 1] += 1
        order[at] = row
        for axis in range(3):
            columns[axis, at] = points[row, axis]


@part
def _square(columns: Floats, row: int, x: float, y: float, z: float) -> float:
    at = np.uint64(row)
    dx, dy, dz = columns[0, at] - x, columns[1, at] - y, columns[2, at] - z
    square: float = dx * dx + dy * dy + dz * dz
    return square


@kernel
def _meet(
    keys: Integers,
    table: Integers,
    starts: Integers,
    columns: Floats,
    cell_m: float,
    other: Floats,
    own: Integers,
    theirs: Integers,
) -> None:
    """Compares each of `other` with the eight cells around it: all points within half a cell."""
    scale = 1 / cell_m
    for query in range(len(other)):
        x, y, z = other[query, 0], other[query, 1], other[query, 2]
        i, j, k = _floor(x * scale - 0.5), _floor(y * scale - 0.5), _floor(z * scale - 0.5)
        # Squares are ordered as their bits are, and a minimum of integers becomes vector code.
        best = np.float64(np.inf).view(np.int64)
        for n in range(8):
            cell = table[slot(keys, table, i + (n & 1), j + (n >> 1 & 1), k + (n >> 2))]
            if cell >= 0:
                for row in range(starts[cell], starts[cell + 1]):
                    square = np.float64(_square(columns, row, x, y, z)).view(np.int64)
                    own[np.uint64(row)] = min(own[np.uint64(row)], square)
                    best = min(best, square)
        theirs[query] = best


@kernel
def _nearest(
    keys: Integers,
    table: Integers,
    starts: Integers,
    columns: Floats,
    cell_m: float,
    rings: int,
    queries: Floats,
    squares: Floats,
    found: Integers,
) -> None:
    winner, scale = 0, 1 / cell_m
    for query in range(len(queries)):
        x, y, z = queries[query, 0], queries[query, 1], queries[query, 2]
        # Scans come in order, so the last answer is close, and few cells can hold a better one.
        best = _square(columns, winner, x, y, z)
        radius_m = cell_m / 2
        while True:
            reach_m = min(np.sqrt(best), radius_m)
            for k in range(_floor((z - reach_m) * scale), _floor((z + reach_m) * scale) + 1):
                for j in range(_floor((y - reach_m) * scale), _floor((y + reach_m) * scale) + 1):
                    low = _floor((x - reach_m) * scale)
                    for i in range(low, _floor((x + reach_m) * scale) + 1):
                        cell = table[slot(keys, table, i, j, k)]
                        if cell >= 0:
                            for row in range(starts[cell], starts[cell + 1]):
                                square = _square(columns, row, x, y, z)
                                if square < best:
                                    best, winner = square, row
            if best <= radius_m * radius_m:
                break
            if radius_m >= rings * cell_m:
                best = np.inf
                break
            radius_m *= 2
        squares[query], found[query] = best, winner


@part
def _floor(value: float) -> int:
    return int(np.floor(value))
