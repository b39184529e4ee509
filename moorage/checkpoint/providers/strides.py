"""A range of an array's elements in C order, as slices, so that no whole copy is needed."""

import math
from collections.abc import Iterator
from types import EllipsisType

Index = tuple[slice | EllipsisType, ...]


def elements_over(start: int, size_bytes: int, item_bytes: int) -> tuple[int, int, slice]:
    """The elements that hold a range of bytes, and where among their bytes the range is."""
    first, skip = divmod(start, item_bytes)
    return first, -(-(start + size_bytes) // item_bytes), slice(skip, skip + size_bytes)


def slices_over(shape: tuple[int, ...], first: int, end: int) -> Iterator[Index]:
    """In order; at most two for each dimension."""
    if first >= end:
        return
    if end - first == math.prod(shape):
        yield (...,)
        return
    row = math.prod(shape[1:])
    while first < end:
        at, within = divmod(first, row)
        if rows := 0 if within else (end - first) // row:
            yield (slice(at, at + rows),)
            first += rows * row
        else:
            stop = min(end - at * row, row)
            for inner in slices_over(shape[1:], within, stop):
                yield (slice(at, at + 1), *inner)
            first = at * row + stop
