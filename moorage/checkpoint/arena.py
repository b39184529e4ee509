"""Fresh memory in huge pages, which fault in three times as fast as small ones."""

import contextlib
import mmap
import weakref

import numpy as np

from moorage.checkpoint.providers.contract import Bytes

# As torch aligns its own tensors. Some kernels round differently on others.
ALIGN_BYTES = 64
# Below this an array comes from malloc, and so keeps no huge page alive.
LARGE_BYTES = 256 << 10
HUGE_BYTES = 2 << 20
# Only address space, until it is written to.
MAPPING_BYTES = 128 << 20


def pages(size_bytes: int) -> Bytes:
    """A mapping of its own, aligned for O_DIRECT."""
    return Mapping(size_bytes).view(0, size_bytes)


class Mapping:
    """Begins on a huge page's boundary, and lasts as long as any view of it."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        try:
            self._memory = mmap.mmap(-1, size_bytes + HUGE_BYTES, mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"no memory for {size_bytes:,} bytes") from error
        self._origin = -np.frombuffer(self._memory, np.uint8).ctypes.data % HUGE_BYTES
        with contextlib.suppress(OSError):  # A kernel may have no huge pages.
            self._memory.madvise(mmap.MADV_HUGEPAGE, self._origin, size_bytes)

    def view(self, start: int, size_bytes: int) -> Bytes:
        return np.frombuffer(self._memory, np.uint8, size_bytes, self._origin + start)

    def take(self, start: int, size_bytes: int) -> Bytes:
        """A view whose pages go back to the kernel when it dies."""
        # NumPy makes this the base of every view of it, so it is the last to die.
        data = self.view(start, size_bytes)
        weakref.finalize(data, self.give_back, start, start + size_bytes).atexit = False
        return data

    def give_back(self, start: int, end: int) -> None:
        """The pages that lie wholly within."""
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            with contextlib.suppress(OSError):  # The job may have locked its memory.
                self._memory.madvise(mmap.MADV_DONTNEED, self._origin + start, end - start)


class Arena:
    """Packs arrays side by side."""

    def __init__(self) -> None:
        self._mapping: Mapping | None = None
        self._next = 0
        self._slab = np.empty(0, np.uint8)

    def take(self, size_bytes: int) -> Bytes:
        if size_bytes < LARGE_BYTES:
            return self._take_small(size_bytes)
        if size_bytes > MAPPING_BYTES // 4:
            return pages(size_bytes)
        if self._mapping is None or self._next + size_bytes > MAPPING_BYTES:
            self._mapping, self._next = Mapping(MAPPING_BYTES), 0
        data = self._mapping.take(self._next, size_bytes)
        self._next += size_bytes + -size_bytes % mmap.PAGESIZE
        return data

    def _take_small(self, size_bytes: int) -> Bytes:
        # Not empty even for an empty array, so that each has an address of its own.
        span = size_bytes + -size_bytes % ALIGN_BYTES or ALIGN_BYTES
        if span > self._slab.size:
            if size_bytes > LARGE_BYTES // 16:
                return _aligned(size_bytes)
            self._slab = _aligned(LARGE_BYTES)
        data, self._slab = self._slab[:size_bytes], self._slab[span:]
        return data


def _aligned(size_bytes: int) -> Bytes:
    loose = np.empty(size_bytes + ALIGN_BYTES, np.uint8)
    return loose[-loose.ctypes.data % ALIGN_BYTES :][:size_bytes]
