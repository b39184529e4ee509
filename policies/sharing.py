"""Which of several ranks that hold the same arrays writes what."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

# Whole arrays are easier to read without Moorage, and worth this much of a share in imbalance.
_SLACK = 1 / 8
# Below this a piece costs more in bookkeeping than it saves.
_SPLIT_ABOVE_BYTES = 1 << 20


class Size(NamedTuple):
    rows: int
    size_bytes: int


def portion(arrays: Sequence[Size], writers: int, writer: int) -> dict[int, range]:
    """The rows that `writer` takes of each array, by the array's index; `rows` is at least 1.

    The arrays are laid end to end and cut into nearly equal runs.
    """
    starts = [0, *itertools.accumulate(array.size_bytes for array in arrays)]
    first, first_row = _cut(arrays, starts, writers, writer)
    last, end_row = _cut(arrays, starts, writers, writer + 1)
    taken = {
        index: range(first_row * (index == first), end_row if index == last else arrays[index].rows)
        for index in range(first, min(last + 1, len(arrays)))
    }
    return {index: rows for index, rows in taken.items() if rows}


def _cut(arrays: Sequence[Size], starts: list[int], writers: int, writer: int) -> tuple[int, int]:
    """The array and the row at which a writer's run begins."""
    if writer == 0:
        return 0, 0
    if writer == writers or not starts[-1]:
        return len(arrays), 0
    at = starts[-1] * writer // writers
    index = bisect.bisect_right(starts, at) - 1
    rows, size_bytes = arrays[index]
    before, after = at - starts[index], starts[index + 1] - at
    if size_bytes <= _SPLIT_ABOVE_BYTES or min(before, after) <= _SLACK * starts[-1] / writers:
        return index + (after < before), 0
    return index, round(rows * before / size_bytes)
