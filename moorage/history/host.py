"""The host level: shared memory that takes writes from the start, while a thread touches it."""

import ctypes
import mmap
import threading
import time
from collections.abc import Callable

from moorage.checkpoint.frames.blocks import padded, views_of, within
from moorage.checkpoint.pages import Pages, new_shared
from moorage.checkpoint.providers.contract import Block
from moorage.history.frames import HOST
from moorage.history.level import Level
from moorage.history.order import Order
from moorage.policies.history import touching
from moorage.protocol.history import Extents

# The job's own mmap calls wait while a step is touched, and each step waits for the GIL.
_STEP_BYTES = 4 << 20


class Host(Level):
    """The toucher works upwards, and writes that cannot wait for it take pages from the top."""

    def __init__(self, size_bytes: int, order: Order, changed: threading.Condition) -> None:
        super().__init__(HOST, size_bytes, order)
        self.pages, self._changed = Pages(new_shared(size_bytes), size_bytes), changed
        # Below the first all is touched, and below the second it is being.
        self.touched_bytes = self._touching_to = 0
        # Between these lie pages that nobody has been given.
        self._low, self._high = 0, size_bytes
        self._lands_at = 0.0

    @property
    def free_bytes(self) -> int:
        return self.space.free_bytes + self._high - self._low

    def touch_all(self, is_closed: Callable[[], bool]) -> None:
        while self.touched_bytes < self.size_bytes and not is_closed():
            start = self.touched_bytes
            end = min(start + _STEP_BYTES, self.size_bytes)
            with self._changed:
                self._touching_to = end
                self._lands_at = time.monotonic() + (end - start) * self.pages.costs.touching
                if (low := min(end, self._high)) > self._low:
                    self.space.give([(self._low, low - self._low)])
                    self._low = low
            try:
                self.pages.touch(start, end - start)
            except OSError:  # Each write finds out for itself whether there is memory.
                end = start
            with self._changed:
                self.touched_bytes = self._touching_to = end
                self._changed.notify_all()
            if end == start:
                return

    def _take(self, size_bytes: int) -> Extents | None:
        untouched, free = self._high - self._low, self.space.free_bytes
        if not untouched:
            return self.space.take(size_bytes)
        coming = self._touching_to - self.touched_bytes
        supply = touching.Supply(
            max(0, free - coming), abs(self._lands_at - time.monotonic()), _STEP_BYTES
        )
        cold = padded(touching.untouched_bytes(size_bytes, supply, self.pages.costs))
        cold = min(untouched, max(cold, size_bytes - free))
        if (rest := self.space.take(size_bytes - cold)) is None:
            return None
        self._high -= cold
        return [(self._high, cold), *rest] if cold else rest

    def write(self, extents: Extents, at: int, block: Block, start: int, size_bytes: int) -> None:
        """Without the lock."""
        address = block.host_address()
        for offset, count in within(extents, at, size_bytes):
            if not address:
                self.prepare([(offset, count)])
                block.read(start, self.pages.memory[offset : offset + count])
            elif offset + count <= self.touched_bytes or self._await(offset + count):
                self.pages.write_touched(offset, address + start, count)
            else:
                self.pages.write_untouched(offset, address + start, count)
            start += count

    def prepare(self, extents: Extents) -> None:
        """For a copy that can only store into memory."""
        for offset, count in extents:
            if offset + count > self.touched_bytes:
                self.pages.touch(offset - offset % mmap.PAGESIZE, offset % mmap.PAGESIZE + count)

    def _await(self, end: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self.touched_bytes < end <= self._touching_to)
            return end <= self.touched_bytes

    def read(self, extents: Extents, at: int, block: Block, start: int, size_bytes: int) -> None:
        for offset, count in within(extents, at, size_bytes):
            copy_into(block, start, self.pages.memory[offset : offset + count])
            start += count

    def views(self, extents: Extents, size_bytes: int) -> list[memoryview]:
        return views_of(self.pages.memory, within(extents, 0, size_bytes))


def copy_into(block: Block, start: int, data: memoryview) -> None:
    # A tensor must hear of a write, for autograd's sake.
    if data and block.saved_kind == "ndarray" and (address := block.host_address()):
        ctypes.memmove(address + start, ctypes.byref(ctypes.c_char.from_buffer(data)), len(data))
    else:
        block.write(start, data)
