"""The thread that moves a history on, so that the job's calls need only leave word."""

import contextlib
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

Task = Callable[[], None]


class Clerk:
    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._is_ticking = self._is_stopped = False
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[bool], bool], guarded: Callable[[Task], Task]) -> None:
        """`work` hears whether a period has passed, and says whether it wants the next."""
        serve = guarded(lambda: self._serve(work))
        self._thread = threading.Thread(target=serve, name="moorage-clerk", daemon=True)
        self._thread.start()

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def ring_later(self) -> None:
        if not self._is_ticking:
            self.ring()

    def stop(self, timeout_s: float) -> None:
        self._is_stopped = True
        self._bell.put(None)
        if self._thread:
            self._thread.join(timeout_s)

    def _serve(self, work: Callable[[bool], bool]) -> None:
        due_at: float | None = None
        while True:
            with contextlib.suppress(Empty):
                self._bell.get(timeout=due_at and max(0, due_at - time.monotonic()))
            if self._is_stopped:
                return
            # Before the work, so that no word that is left during it goes unheard.
            self._is_ticking = False
            is_due = due_at is not None and time.monotonic() >= due_at
            if work(is_due):
                self._is_ticking = True
                due_at = time.monotonic() + self._period_s if is_due or not due_at else due_at
            else:
                due_at = None
