"""Fresh memory in huge pages, which fault in three times as fast as small ones."""

import contextlib
import mmap
import weakref

import numpy as np

from moorage.checkpoint.providers.contract import Bytes

# As torch aligns its own tensors. Some kernels round differently on others.
_ALIGN_BYTES = 64
# Below this an array comes from malloc, and so keeps no huge page alive.
_LARGE_BYTES = 256 << 10
_HUGE_BYTES = 2 << 20
# Only address space, until it is written to.
_MAPPING_BYTES = 128 << 20


def pages(size_bytes: int) -> Bytes:
    """A mapping of its own, aligned for O_DIRECT."""
    mapping, start = _map(size_bytes)
    return np.frombuffer(mapping, np.uint8, size_bytes, start)


def _map(size_bytes: int) -> tuple[mmap.mmap, int]:
    """A mapping, and where in it `size_bytes` begin on a huge page's boundary."""
    try:
        mapping = mmap.mmap(-1, size_bytes + _HUGE_BYTES, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"no memory for {size_bytes:,} bytes") from error
    start = -np.frombuffer(mapping, np.uint8).ctypes.data % _HUGE_BYTES
    with contextlib.suppress(OSError):  # A kernel may have no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size_bytes)
    return mapping, start


class Arena:
    """Packs arrays side by side. Each one's pages go back to the kernel when it dies."""

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None
        self._next = self._end = 0

    def take(self, size_bytes: int) -> Bytes:
        if size_bytes < _LARGE_BYTES:
            loose = np.empty(size_bytes + _ALIGN_BYTES, np.uint8)
            return loose[-loose.ctypes.data % _ALIGN_BYTES :][:size_bytes]
        span = size_bytes + -size_bytes % mmap.PAGESIZE
        if span > _MAPPING_BYTES // 4:
            return pages(size_bytes)
        if self._mapping is None or self._next + span > self._end:
            self._mapping, self._next = _map(_MAPPING_BYTES)
            self._end = self._next + _MAPPING_BYTES
        # NumPy makes this the base of every view of it, so it is the last to die.
        data = np.frombuffer(self._mapping, np.uint8, size_bytes, self._next)
        weakref.finalize(data, _give_back, self._mapping, self._next, span).atexit = False
        self._next += span
        return data


def _give_back(mapping: mmap.mmap, start: int, size_bytes: int) -> None:
    with contextlib.suppress(OSError):  # The job may have locked its memory.
        mapping.madvise(mmap.MADV_DONTNEED, start, size_bytes)
