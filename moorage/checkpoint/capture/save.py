"""One save, on its way from the call to being durable."""

import threading
import time
from collections.abc import Callable
from typing import Literal

from moorage.checkpoint.folder import CheckpointId
from moorage.errors import BadInputError, CheckpointError


class Save:
    """Each event is also set once a failure means that its stage will never be reached."""

    def __init__(self, step: int, which: CheckpointId, directory: str, began_at: float) -> None:
        self.step, self.which, self.began_at = step, which, began_at
        self.captured, self.staged = threading.Event(), threading.Event()
        # The flusher is done with it.
        self.settled = threading.Event()
        self.failure: str | None = None
        self.is_reported = False
        # A periodic save that was given up so that the job could go on: no error.
        self.is_dropped = False
        # The job has been told to go, and its flush goes on behind it.
        self.is_left_behind = False
        # None unless a flusher that outlives the job holds it.
        self.capture_s: float | None = None
        self.notice: int | None = None
        self.fence: Callable[[], None] | None = None
        self.cancel: Callable[[], None] | None = None
        self._directory = directory
        self._is_captured = False
        self._decided = threading.Event()

    def wait(self, until: Literal["captured", "durable"] = "durable") -> None:
        """Block until the save survives this process, or this node. Not a collective call."""
        if until not in ("captured", "durable"):
            raise BadInputError(f'wait({until!r}): write "captured" or "durable"')
        if fence := self.fence:
            fence()
        (self.captured if until == "captured" else self._decided).wait()
        if self.failure is not None and not (until == "captured" and self._is_captured):
            self.is_reported = True
            raise self.error()

    def error(self) -> CheckpointError:
        return CheckpointError(
            f"step {self.step} was not saved in {self._directory}: {self.failure}"
        )

    def end_capture(self, *, whole: bool, outlives_job: bool) -> None:
        self._is_captured = whole
        if whole and outlives_job:
            self.capture_s = max(0.0, time.time() - self.began_at)
        self.captured.set()

    def fail(self, reason: str) -> None:
        """The first reason stands: later ones follow from it."""
        self.failure = self.failure or reason
        self._decided.set()

    def settle(self, failure: str | None) -> None:
        if failure is not None:
            self.fail(failure)
        self.cancel = None
        for event in (self.staged, self.settled, self._decided):
            event.set()
