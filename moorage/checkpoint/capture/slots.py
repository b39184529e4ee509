"""The slots of the pool that the flusher has lent to this process."""

import ctypes
import mmap
import threading
from collections.abc import Callable

import numpy as np

from moorage.errors import CheckpointError

_MADV_POPULATE_WRITE = 23
_POLL_S = 0.1

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Slots:
    def __init__(self, pool: mmap.mmap, chunk_bytes: int) -> None:
        self.memory, self.chunk_bytes = memoryview(pool), chunk_bytes
        self.address: int = np.frombuffer(pool, np.uint8).ctypes.data
        # How much of a slot the flusher has made real memory.
        self.fill_bytes = 0
        # By offset, how to unpin it. The flusher may free a slot's pages once it has it back, and
        # a device would go on writing to the old ones.
        self.pinned: dict[int, Callable[[], object]] = {}
        self._idle: list[int] = []
        self._mapped: set[int] = set()
        self._changed = threading.Condition()
        self._fault: str | None = None

    def receive(self, offsets: list[int], fresh: list[int]) -> None:
        self._mapped.difference_update(fresh)
        self.unpin(fresh)
        if self.fill_bytes >= self.chunk_bytes:
            for offset in set(offsets) - self._mapped:
                # One call in place of a thousand faults during the copy. Older kernels refuse it.
                _madvise(self.address + offset, self.chunk_bytes, _MADV_POPULATE_WRITE)
                self._mapped.add(offset)
        with self._changed:
            self._idle += offsets
            self._changed.notify_all()

    def take(self, most: int, while_waiting: Callable[[], None]) -> list[int]:
        """At least one. `while_waiting` is called now and then, and may raise."""
        while True:
            with self._changed:
                if not self._idle and not self._fault:
                    self._changed.wait(_POLL_S)
                if self._idle:
                    return self._pop(most)
                if self._fault:
                    fault, self._fault = self._fault, None
                    raise CheckpointError(fault)
            while_waiting()

    def put_back(self, offsets: list[int]) -> None:
        with self._changed:
            self._idle += offsets

    def surrender(self, most: int) -> list[int]:
        with self._changed:
            offsets = self._pop(most)
        self._mapped.difference_update(offsets)
        self.unpin(offsets)
        return offsets

    def unpin(self, offsets: list[int]) -> None:
        for offset in offsets:
            if unpin := self.pinned.pop(offset, None):
                unpin()

    def fail(self, reason: str) -> None:
        with self._changed:
            self._fault = reason
            self._changed.notify_all()

    def _pop(self, most: int) -> list[int]:
        """The oldest, so that the newest save stays in memory for as long as it can."""
        offsets = self._idle[:most]
        del self._idle[:most]
        return offsets
