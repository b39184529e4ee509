"""The saves that are under way, and the ranks' agreement on what has become of each."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moorage.checkpoint.agreement import Agreement, Call
from moorage.checkpoint.capture.save import Save
from moorage.checkpoint.log import say

# How often waiting ranks compare notes. A rank's own news cuts its pause short.
MEET_S = 0.05
# A save is late once it has taken this long, and this many times as long as usual.
LATE_S, _LATE_FACTOR = 30.0, 3
_NONE = 2**62


class Standing(NamedTuple):
    """Of the slowest rank."""

    under_way: int
    is_capturing: bool
    votes: list[int]


class Ledger:
    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement
        # The same on all ranks, oldest first.
        self.saves: list[Save] = []
        self._known_failed: set[Save] = set()
        self._late: tuple[Save, float] | None = None
        self._durable: Save | None = None
        # What a save usually takes: one stall must not stretch the interval for hours.
        self.save_s: float | None = None
        self._recent_s: deque[float] = deque(maxlen=5)

    def note_durable(self, save: Save) -> float:
        self._recent_s.append(took_s := max(0.0, time.time() - save.began_at))
        self._durable, self.save_s = save, sorted(self._recent_s)[(len(self._recent_s) - 1) // 2]
        return took_s

    def review(self, call: Call, step: int = 0, votes: Sequence[int] = ()) -> Standing:
        """One meeting, with the caller's own votes. Raises on all ranks, once, for a failure."""
        while True:
            with self._agreement.meeting(call, step) as ballot:
                # In this order: a failure is set before its save is settled.
                ballot.votes = [
                    -self._first(lambda save: not save.settled.is_set() or _is_capturing(save)),
                    any(map(_is_capturing, self.saves)),
                    -self._first(lambda s: s.failure is not None and s not in self._known_failed),
                    *votes,
                ]
            unsettled, capturing, failed, *others = ballot.votes
            if -failed == _NONE:
                break
            self._agree_on_failure(call, self.saves[-failed])
        del self.saves[:-unsettled]
        self._known_failed.intersection_update(self.saves)
        if self.saves and self._agreement.rank == 0:
            self._report_lag(self.saves[0])
        return Standing(len(self.saves), bool(capturing), others)

    def wait(self, call: Call, most_under_way: int = 0) -> None:
        """Until all ranks have captured every save, and no more than so many are unsettled."""
        while True:
            excess = self.saves[: max(0, len(self.saves) - most_under_way)]
            for event in [*(save.captured for save in self.saves), *(s.settled for s in excess)]:
                if not event.wait(MEET_S):
                    break
            standing = self.review(call)
            if standing.under_way <= most_under_way and not standing.is_capturing:
                return

    def say_untold_failures(self) -> None:
        for save in self.saves:
            if save.failure is not None and not (save.is_reported or save.is_dropped):
                say(str(save.error()))

    def _first(self, test: Callable[[Save], bool]) -> int:
        return next((index for index, save in enumerate(self.saves) if test(save)), _NONE)

    def _agree_on_failure(self, call: Call, save: Save) -> None:
        error = None if save.failure is None else save.error()
        with self._agreement.meeting(call) as ballot:
            ballot.votes = [not save.is_reported, save.is_dropped]
        untold, dropped = ballot.votes
        self._known_failed.add(save)
        save.is_reported = True
        # The failed rank may have been unable to leave word in the folder.
        if save.cancel and not save.settled.is_set():
            save.cancel()
        if untold and not dropped:
            with self._agreement.meeting(call):
                if error:
                    raise error

    def _report_lag(self, save: Save) -> None:
        if not self._late or self._late[0] is not save:
            self._late = save, max(LATE_S, _LATE_FACTOR * (self.save_s or 0))
        if (lag_s := time.time() - save.began_at) >= self._late[1]:
            self._late = save, 2 * lag_s
            newest = f"step {self._durable.step}" if self._durable else "none"
            say(
                f"step {save.step} is not yet durable, {lag_s:.0f} s after it was saved, and "
                f"periodic saves wait for it; this run's newest durable save: {newest}"
            )


def _is_capturing(save: Save) -> bool:
    return not save.captured.is_set()
