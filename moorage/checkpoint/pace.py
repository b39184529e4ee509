"""A bound on the rate at which a flusher writes, which its node daemon may set at any moment."""

import threading
import time


class Pace:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._bytes_per_s: float | None = None
        self._free_at = 0.0

    def limit(self, bytes_per_s: float | None) -> None:
        """None lifts the bound, also for writers that are waiting."""
        with self._changed:
            self._bytes_per_s = bytes_per_s
            self._changed.notify_all()

    def spend(self, size_bytes: int) -> None:
        """Wait until that much more may be written. Idle time earns no burst."""
        with self._changed:
            if not self._bytes_per_s:
                return
            now = time.monotonic()
            self._free_at = max(self._free_at, now) + size_bytes / self._bytes_per_s
            self._changed.wait_for(lambda: not self._bytes_per_s, self._free_at - now)
