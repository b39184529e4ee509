"""Touch idle slots in the background, so that a copy into them meets no page faults."""

import threading
import time

from moorage.checkpoint.pages import Pages
from moorage.policies.history.touching import Supply, untouched_bytes


class Toucher:
    """Call it with `lock` held, which is the lock of `changed`."""

    def __init__(self, pages: Pages, lock: threading.RLock, changed: threading.Condition) -> None:
        self._pages, self._changed = pages, changed
        # How much of each slot to touch: a small state does not fill one.
        self.fill_bytes = 0
        self.touched_bytes: dict[int, int] = {}
        # Idle slots that are not yet touched, oldest first.
        self.due: dict[int, None] = {}
        # During a copy, the slots that it is still to fill. Touching others would only slow it.
        self._focus: list[int] | None = None
        self.current: int | None = None
        self._current_since = 0.0
        self._is_refused = self._is_stopped = False
        self._has_work = threading.Condition(lock)
        threading.Thread(target=self._work, name="moorage-toucher", daemon=True).start()

    @property
    def is_at_work(self) -> bool:
        return not (self._is_refused or self._is_stopped)

    def is_touched(self, offset: int) -> bool:
        return self.touched_bytes.get(offset, 0) >= self.fill_bytes

    def add(self, offsets: list[int]) -> None:
        self.due |= {offset: None for offset in offsets if not self.is_touched(offset)}
        if self.due:
            self._is_refused = False
            self._has_work.notify()

    def focus_on(self, offsets: list[int] | None) -> None:
        self._focus = offsets
        if self.due:
            self._has_work.notify()

    def withdraw(self, offsets: list[int]) -> None:
        """Waits for a touch under way: a late one would allocate what the flusher has freed."""
        for offset in offsets:
            self.due.pop(offset, None)
        self._changed.wait_for(lambda: self.current not in offsets)

    def stop(self) -> None:
        self._is_stopped = True
        self._has_work.notify()
        self._changed.wait_for(lambda: self.current is None)

    def slots_to_skip(self, wanted: int, touched: int) -> int:
        """How many of the `wanted` slots are sooner written untouched than waited for."""
        if not self.is_at_work:
            return wanted - touched
        costs, step_bytes = self._pages.costs, self.fill_bytes
        spent_s = 0 if self.current is None else time.perf_counter() - self._current_since
        next_in_s = max(0, step_bytes * costs.touching - spent_s)
        supply = Supply(touched * step_bytes, next_in_s, step_bytes)
        return round(untouched_bytes(wanted * step_bytes, supply, costs) / step_bytes)

    def _work(self) -> None:
        while turn := self._next():
            offset, size_bytes = turn
            try:
                self._pages.touch(offset, size_bytes)
            except OSError:  # The capture meets the same, and knows what to do.
                size_bytes = 0
            with self._changed:
                self.current, self._is_refused = None, not size_bytes
                self.touched_bytes[offset] = size_bytes
                if self.is_touched(offset):
                    self.due.pop(offset, None)
                self._changed.notify_all()

    def _next(self) -> tuple[int, int] | None:
        with self._has_work:
            while not self._is_stopped:
                offset = None if self._is_refused else next(iter(self.due), None)
                if offset is not None and (self._focus is None or offset in self._focus):
                    self.current, self._current_since = offset, time.perf_counter()
                    return offset, self.fill_bytes
                self._has_work.wait()
        return None
