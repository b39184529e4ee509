"""Rectangular parts of an array."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from moorage.checkpoint.providers.contract import Shape
from moorage.checkpoint.providers.strides import slices_over


class Box(NamedTuple):
    offsets: Shape
    shape: Shape

    @staticmethod
    @functools.lru_cache(1024)
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self if self.elements else None
        offsets, shape = [], []
        for start, size, other_start, other_size in zip(*self, *other, strict=True):
            first, end = max(start, other_start), min(start + size, other_start + other_size)
            if end <= first:
                return None
            offsets.append(first)
            shape.append(end - first)
        return Box(tuple(offsets), tuple(shape))

    def without(self, inner: "Box") -> Iterator["Box"]:
        rest = self
        for axis, (start, size, first, count) in enumerate(zip(*self, *inner, strict=True)):
            if start < first:
                yield rest._along(axis, start, first - start)
            if first + count < start + size:
                yield rest._along(axis, first + count, start + size - first - count)
            rest = rest._along(axis, first, count)

    def _along(self, axis: int, start: int, size: int) -> "Box":
        offsets, shape = self
        return Box(
            (*offsets[:axis], start, *offsets[axis + 1 :]),
            (*shape[:axis], size, *shape[axis + 1 :]),
        )

    def strides(self) -> Shape:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def span_in(self, outer: "Box") -> range:
        """From its first element to its last, among those of `outer` in C order."""
        if self == outer:
            return range(self.elements)
        first = last = 0
        for start, size, origin, length in zip(*self, *outer, strict=True):
            first = first * length + start - origin
            last = last * length + start - origin + size - 1
        return range(first, last + 1)

    def cut(self, first: int, end: int) -> Iterator["Box"]:
        """A range of its elements in C order, as boxes in that order."""
        for index in slices_over(self.shape, first, end):
            box = self
            for axis, rows in enumerate(index):
                if isinstance(rows, slice):
                    box = box._along(axis, self.offsets[axis] + rows.start, rows.stop - rows.start)
            yield box

    def in_bytes(self, item_bytes: int) -> "Box":
        """With one more dimension, for the bytes of an element."""
        return Box((*self.offsets, 0), (*self.shape, item_bytes))
