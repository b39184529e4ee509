"""When the next periodic save is due, and how long a step takes."""

import time

from moorage.policies.interval import ASSUMED_BYTES_PER_S, interval_s

# The daemon hears of a new step time once it is off by this factor and by this much.
_TICK_FACTOR, _TICK_SLACK_S = 1.5, 0.05


class Schedule:
    def __init__(self, every_s: float | None, mtbf_s: float) -> None:
        self._every_s, self._mtbf_s = every_s, mtbf_s
        self.size_bytes = 0
        self.saved_at = time.monotonic()
        self.ticked_at: float | None = None
        self._tick_s = 0.0
        self._reported_tick_s: float | None = None

    def every_s(self, save_s: float | None) -> float:
        if self._every_s is not None:
            return self._every_s
        cost_s = self.size_bytes / ASSUMED_BYTES_PER_S if save_s is None else save_s
        return interval_s(cost_s, self._mtbf_s)

    def is_due(self, save_s: float | None) -> bool:
        return time.monotonic() - self.saved_at >= self.every_s(save_s)

    def new_step_time(self) -> float | None:
        """From the end of one tick to the start of the next, if that is worth reporting."""
        if self.ticked_at is None:
            return None
        # Up at once and down slowly: a notice may arrive in the longest step.
        self._tick_s = now_s = max(time.monotonic() - self.ticked_at, 0.95 * self._tick_s)
        told_s = self._reported_tick_s
        if told_s is None or max(now_s, told_s) > _TICK_FACTOR * min(now_s, told_s) + _TICK_SLACK_S:
            self._reported_tick_s = now_s
            return now_s
        return None
