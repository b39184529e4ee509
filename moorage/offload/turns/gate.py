"""Lets a process's transfers through while it has the turn."""

import threading
import time

from moorage.policies.offload.turns import LEASE_S

# No more transfers than this leave a device partly idle, so the next process begins beside them.
_FEW = 2
# Bridges the moment between a thread's transfers.
_LINGER_S = 0.002
# However long the queue is, a transfer goes ahead after this.
_PATIENCE_S = 10


class Gate:
    """`with gate:` goes round a transfer. The other methods are for the one thread that holds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened = threading.Condition(self._lock)
        self._stirred = threading.Condition(self._lock)
        self._is_open = False
        self._openings = 0
        self._waiting = 0
        self._inside = 0
        self._slack_since = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._is_open:
                openings = self._openings
                self._waiting += 1
                self._stirred.notify()
                try:
                    self._opened.wait_for(lambda: self._openings != openings, _PATIENCE_S)
                finally:
                    self._waiting -= 1
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._inside == _FEW:
                self._slack_since = time.monotonic()
                self._stirred.notify()

    def open(self) -> None:
        with self._lock:
            self._is_open = True
            self._openings += 1
            self._slack_since = time.monotonic()
            self._opened.notify_all()

    def shut(self) -> None:
        with self._lock:
            self._is_open = False

    def is_needed(self, timeout_s: float) -> bool:
        """Wait, at most that long, for a transfer to come to the shut gate."""
        with self._lock:
            return self._stirred.wait_for(lambda: self._waiting > 0, timeout_s)

    def wind_down(self, until: float) -> None:
        """Shut once few transfers are under way, or at `until`, and wait until few are."""
        with self._lock:
            # Those who were let in and have yet to wake must not be taken for the next in line.
            limit = time.monotonic() + LEASE_S
            while self._waiting and time.monotonic() < limit:
                self._stirred.wait(_LINGER_S)
            while True:
                is_busy = self._inside > _FEW
                shut_at = until if is_busy else min(until, self._slack_since + _LINGER_S)
                if (left_s := shut_at - time.monotonic()) <= 0:
                    break
                self._stirred.wait(left_s)
            self._is_open = False
            # By then the turn has lapsed, and transfers that hang must not stop the rest.
            self._stirred.wait_for(lambda: self._inside <= _FEW, LEASE_S)
