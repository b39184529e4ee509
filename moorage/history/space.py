"""The free part of a range of bytes. A frame may lie in several pieces, so nothing need move."""

import bisect

from moorage.protocol.history import MOST_EXTENTS, Extents


class Space:
    def __init__(self) -> None:
        self.free_bytes = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_of_end: dict[int, int] = {}

    def give(self, extents: Extents) -> None:
        for start, size in extents:
            self.free_bytes += size
            if (before := self._start_of_end.get(start)) is not None:
                start, size = before, size + self._remove(before)
            if start + size in self._size_at:
                size += self._remove(start + size)
            self._add(start, size)

    def take(self, size_bytes: int) -> Extents | None:
        """The best fit, or else the largest pieces. One of MOST_EXTENTS is left to the caller."""
        if size_bytes > self.free_bytes:
            return None
        taken: Extents = []
        while size_bytes and len(taken) < MOST_EXTENTS - 1:
            fit = min(bisect.bisect_left(self._by_size, (size_bytes, 0)), len(self._by_size) - 1)
            size, start = self._by_size[fit]
            self._remove(start)
            if size > size_bytes:
                self._add(start + size_bytes, size - size_bytes)
            taken.append((start, size := min(size, size_bytes)))
            self.free_bytes -= size
            size_bytes -= size
        if size_bytes:
            self.give(taken)
            return None
        return taken

    def _add(self, start: int, size: int) -> None:
        bisect.insort(self._by_size, (size, start))
        self._size_at[start], self._start_of_end[start + size] = size, start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_of_end[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        return size
