"""When the planner next looks at Slurm."""

import threading
import time

# A nudge leaves sbatch before the job does, so the job is looked for a few times.
_LOOKS_AFTER_NUDGE_S = (0.03, 0.1, 0.25, 0.6, 1.5, 3)
# Anyone can nudge, so beyond this burst nudges buy one look a second.
_MAX_BURST = 60


class Pace:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._woken = False
        self._looks: list[float] = []
        self._credit = float(_MAX_BURST)
        self._credited_at = time.monotonic()

    def wake(self) -> None:
        """Look now, on a trusted word."""
        with self._changed:
            self._woken = True
            self._changed.notify()

    def nudge(self) -> None:
        now = time.monotonic()
        with self._changed:
            looks = [now + delay_s for delay_s in _LOOKS_AFTER_NUDGE_S]
            # A stream of nudges must not put the next look off for ever.
            self._looks = sorted(self._looks[:1] + looks)
            self._changed.notify()

    def wait(self, longest_s: float) -> None:
        until = time.monotonic() + longest_s
        with self._changed:
            while not self._woken and (now := time.monotonic()) < until:
                self._credit = min(_MAX_BURST, self._credit + now - self._credited_at)
                self._credited_at = now
                due = max(self._looks[0], now + 1 - self._credit) if self._looks else until
                if due <= now:
                    self._credit -= 1
                    break
                self._changed.wait(min(due, until) - now)
            self._woken = False
            self._looks = [look for look in self._looks if look > time.monotonic()]
