"""Sets of integer cells, in a hash table."""

from dataclasses import dataclass

import numpy as np

from moorage.lidar.codec.compiled import kernel, part
from moorage.lidar.codec.values import Floats, Integers

CUBE = np.array([(x, y, z) for z in (-1, 0, 1) for y in (-1, 0, 1) for x in (-1, 0, 1)])
_ODD = tuple(
    map(np.uint64, (0x2545F4914F6CDD1D, 0x1B03738712FAD5C9, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85))
)


@dataclass(frozen=True)
class Cells:
    keys: Integers  # each cell once, in order of first appearance
    table: Integers

    def __len__(self) -> int:
        return len(self.keys)

    def around(self, cells: Integers, steps: Integers) -> Integers:
        """The index of each of `cells` plus each step, or -1.

        `steps` holds two lists: for cells with an even z, and with an odd z.
        """
        if not len(self):
            return np.full((len(cells), steps.shape[1]), -1)
        found = np.empty((len(cells), steps.shape[1]), np.int64)
        _around(self.keys, self.table, cells, steps, found)
        return found


def room_for(count: int) -> tuple[Integers, Integers]:
    """Keys, and an empty table: a sparse one where that still fits in the processor's cache."""
    size = 1 << count.bit_length()
    table = np.full(max(2 * size, min(16 * size, 1 << 17)), -1, np.int32)
    # An empty slot is compared with the first key, so there has to be one.
    return np.empty((count + 1, 3), np.int64), table


def group(cells: Integers) -> tuple[Cells, Integers]:
    """The distinct cells, and the index of each given one among them."""
    (keys, table), ids = room_for(len(cells)), np.empty(len(cells), np.int64)
    return Cells(keys[: _group(cells, keys, table, ids)], table), ids


def totals(ids: Integers, values: Floats, groups: int) -> Floats:
    sums = np.zeros((groups, values.shape[1]))
    _totals(ids, values, sums)
    return sums


@part
def slot(keys: Integers, table: Integers, x: int, y: int, z: int) -> np.uint64:
    """Where the cell is in the table, or would be put."""
    # Unsigned, since the compiler may assume that a signed product never overflows.
    mixed = np.uint64(x) * _ODD[0] + np.uint64(y) * _ODD[1] + np.uint64(z) * _ODD[2]
    mask = len(table) - 1
    at = np.int64((mixed ^ (mixed >> np.uint64(29))) * _ODD[3] >> np.uint64(32)) & mask
    while True:
        # Found and absent take the same branch, which the processor then predicts.
        index = table[np.uint64(at)]
        row = np.uint64(index & ~(index >> 31))
        differs = (keys[row, 0] ^ x) | (keys[row, 1] ^ y) | (keys[row, 2] ^ z)
        if not min(np.uint64(differs), np.uint64(index + 1)):
            break
        at = (at + 1) & mask
    return np.uint64(at)


@part
def enter(keys: Integers, table: Integers, count: int, x: int, y: int, z: int) -> tuple[int, int]:
    """The cell's index, and how many cells there now are."""
    at = slot(keys, table, x, y, z)
    if table[at] < 0:
        table[at] = count
        keys[count, 0], keys[count, 1], keys[count, 2] = x, y, z
        count += 1
    return table[at], count


@kernel
def _group(cells: Integers, keys: Integers, table: Integers, ids: Integers) -> int:
    count = 0
    for row in range(len(cells)):
        ids[row], count = enter(keys, table, count, cells[row, 0], cells[row, 1], cells[row, 2])
    return count


@kernel
def _around(
    keys: Integers, table: Integers, cells: Integers, steps: Integers, found: Integers
) -> None:
    for row in range(len(cells)):
        x, y, z = cells[row, 0], cells[row, 1], cells[row, 2]
        for n in range(steps.shape[1]):
            dx, dy, dz = steps[z & 1, n, 0], steps[z & 1, n, 1], steps[z & 1, n, 2]
            found[row, n] = table[slot(keys, table, x + dx, y + dy, z + dz)]


@kernel
def _totals(ids: Integers, values: Floats, sums: Floats) -> None:
    for row in range(len(ids)):
        for column in range(values.shape[1]):
            sums[ids[row], column] += values[row, column]
