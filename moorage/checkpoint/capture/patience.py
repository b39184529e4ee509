"""What a capture does when the pool is full and nothing leaves it."""

import contextlib
import time
from collections.abc import Iterator

from moorage.checkpoint.log import say
from moorage.errors import CheckpointError

# A disk that takes nothing for this long has stalled, and is not merely slow.
FIRST_PATIENCE_S = 10.0


class DroppedError(CheckpointError):
    """A periodic save was given up, so that the job could go on."""


class Patience:
    """Doubles with each save given up, so that a disk that often stalls still gets its saves."""

    def __init__(self) -> None:
        self.limit_s = FIRST_PATIENCE_S


class Wait:
    """Counts only the time for which the job itself is held up."""

    def __init__(self, patience: Patience, step: int, *, optional: bool) -> None:
        self._patience, self._step, self._optional = patience, step, optional
        self._held_since: float | None = None
        self._progress_at = 0.0
        self._say_after_s = patience.limit_s
        self._given_up: str | None = None

    @contextlib.contextmanager
    def holding_job(self) -> Iterator[None]:
        self._held_since = time.monotonic()
        try:
            yield
        finally:
            self._held_since = None

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()
        self.check()

    def give_up(self, reason: str) -> None:
        self._given_up = reason

    def check(self) -> None:
        if self._given_up:
            raise CheckpointError(self._given_up)
        if (held_since := self._held_since) is None:
            return
        stalled_s = time.monotonic() - max(held_since, self._progress_at)
        if stalled_s < self._say_after_s:
            return
        stall = f"the pool is full, and the file system has taken nothing for {stalled_s:.0f} s"
        if self._optional:
            self._patience.limit_s *= 2
            say(f"gave up the periodic save of step {self._step}: {stall}")
            raise DroppedError(stall)
        self._say_after_s *= 2
        say(f"the job waits for the save of step {self._step}: {stall}")
