"""One process's lease. It is kept from step to step until the daemon recalls it, so a step that
nobody contends costs no message. A thread gives it back when the program is between steps."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from moorage.checkpoint.log import say
from moorage.errors import LeaseError
from moorage.gpu import meters
from moorage.gpu.line import Line
from moorage.protocol import gpu as wire

# An optimizer makes its state in the first step, so the second has the first true peak.
_MEASURED_STEPS = 3
# Allocators do not lay two steps out alike.
_MARGIN, _MARGIN_BYTES = 1.05, 16 << 20
# Reading the peak costs as much as a very short step.
_PEAK_GAP_S = 0.2
_REPORT_S = 0.25
# With no request for this long, inference lets training have its memory.
_IDLE_S = 0.005
# Longer than the daemon takes to restart.
_ABSENT_S = 15
# The least that a new step waits for the open ones to end after a recall.
_DRAIN_S = 1
_UNBOUNDED = 1 << 50


@dataclass(eq=False)
class Step:
    asked_at: float
    thread: int
    # As the program has named it.
    peak_bytes: int = 0
    began_at: float = 0
    # Whether a step that it may have been waiting for was kept out.
    was_stalled: bool = False


class Holder:
    def __init__(self, path: str) -> None:
        self._meter = meters.current()
        self._changed = threading.Condition()
        self.open: set[Step] = set()
        self._waiters: set[Step] = set()
        self._serial = 0
        self._ran_out = False
        self._has_asked = self._holds = False
        # Granted, and no step has begun under it yet, so a recall must wait.
        self._is_fresh = False
        self._recall: wire.Recall | None = None
        self._recalled_at = 0.0
        self._denial: str | None = None
        # Since when an answer has been owed. The daemon says so if it must keep a step waiting.
        self._silent_since: float | None = time.monotonic()
        self._said_absent = False
        self._rest_bytes = self._allowed_bytes = self._peak_bytes = self._named_bytes = 0
        self._to_measure, self._must_ask_again = _MEASURED_STEPS, False
        self._peak_read_at = self._ended_at = self._longest_s = self._reported_at = 0.0
        self._count = 0
        self._steps: list[tuple[int, float, float]] = []
        self.budget_s: float | None = None
        self._line = Line(path, self._hello, self._hear, self._lost)
        self._line.start()

    def enter(self, step: Step) -> None:
        with self._changed, self.waiting(step):
            while not self.try_enter(step):
                self._changed.wait(_REPORT_S)

    @contextlib.contextmanager
    def waiting(self, step: Step) -> Iterator[None]:
        with self._changed:
            self._waiters.add(step)
        try:
            yield
        finally:
            with self._changed:
                self._waiters.remove(step)
                # It was interrupted, and may have been the one that asked for so much.
                if self._has_asked and step not in self.open:
                    self._has_asked, self._serial = False, self._serial + 1
                    self._line.send(wire.Withdraw())
                    self._changed.notify_all()

    def try_enter(self, step: Step) -> bool:
        """Call it while `waiting`."""
        with self._changed:
            is_larger = self._holds and step.peak_bytes > self._allowed_bytes
            self._must_ask_again |= is_larger and not self.open
            self._is_fresh &= not is_larger
            self._release_if_due()
            is_larger &= self._holds
            if not ((not is_larger and self._may_step()) or self._goes_without(step, is_larger)):
                return False
            self._is_fresh, step.began_at = False, time.monotonic()
            self._named_bytes = max(self._named_bytes, step.peak_bytes)
            self.open.add(step)
            return True

    def exit(self, step: Step, error: BaseException | None) -> None:
        with self._changed:
            self.open.discard(step)
            self._ended_at = now = time.monotonic()
            self._count += 1
            # The first steps are slow for reasons of their own.
            if self._count > _MEASURED_STEPS:
                self._steps.append((self._count, step.asked_at, now))
            if not step.was_stalled:
                self._longest_s = max(self._longest_s, now - step.began_at)
            ran_out = "OutOfMemory" in type(error).__name__
            self._ran_out |= ran_out
            if self._to_measure or ran_out or now > self._peak_read_at + _PEAK_GAP_S:
                self._peak_bytes, self._peak_read_at = self._read_peak(), now
                has_grown = self._peak_bytes > self._allowed_bytes
                self._must_ask_again |= bool(self._to_measure or ran_out or has_grown)
                # A step that is tried again then gets all that there is.
                self._to_measure = max(self._to_measure - (not self.open), int(ran_out))
            # A fault of the device shows in the program's own next call.
            with contextlib.suppress(RuntimeError):
                self._release_if_due()

    def _read_peak(self) -> int:
        return max(self._peak_bytes, self._meter.peak())

    def _may_step(self) -> bool:
        if not self._holds:
            return False
        if self._is_fresh or not self._recall or self._recall.when_idle:
            return True
        now = time.monotonic()
        if now < self._recalled_at + max(_DRAIN_S, 2 * self._longest_s):
            return False
        # An open step may be waiting for this one, as for the threads of a pool.
        older = [step for step in self.open if step.began_at <= self._recalled_at]
        for step in older:
            step.was_stalled = True
        self._recalled_at = self._recalled_at if older else now
        return bool(older)

    def _goes_without(self, step: Step, is_larger: bool) -> bool:
        """Asks if that is due, and says whether to give up on the daemon."""
        if self._denial:
            denial, self._denial = self._denial, None
            raise LeaseError(denial)
        if self._holds and not is_larger:
            return False
        if self._line.is_up and not self._has_asked:
            self._ask()
        if time.monotonic() < (self._silent_since or math.inf) + _ABSENT_S:
            return False
        share = os.environ.get(wire.SHARE_VARIABLE, "")
        is_large = share.isdecimal() and max(self._peak_bytes, step.peak_bytes) > int(share)
        must_wait = is_large and os.environ.get(wire.ENFORCEMENT_VARIABLE) == "driver"
        if not self._said_absent:
            self._said_absent = True
            then = "go on without leases"
            then = "wait for it, since the driver refuses what they need" if must_wait else then
            say(f"{self._line.refusal or 'the node daemon does not answer'}, so steps {then}")
            self._meter.allow(_UNBOUNDED)
        return not must_wait

    def _ask(self) -> None:
        # The program may have cached memory since, outside any step.
        self._rest_bytes = self._rest_bytes if self._holds else self._meter.rest()
        named = max(self._named_bytes, *(step.peak_bytes for step in self._waiters))
        extra = int(max(0, self._peak_bytes - self._rest_bytes) * _MARGIN)
        extra = max(extra + _MARGIN_BYTES * bool(extra), named - self._rest_bytes)
        self._has_asked, self._must_ask_again, self._serial = True, False, self._serial + 1
        self._silent_since = self._silent_since or time.monotonic()
        wanted = extra if named or not self._to_measure else None
        self._line.send(wire.Want(self._serial, wanted, self._longest_s, self._count, self._holds))

    def _release_if_due(self) -> None:
        if not self._holds or self.open or (self._is_fresh and self._waiters):
            return
        is_idle = time.monotonic() >= self._ended_at + _IDLE_S
        is_recalled = self._recall and (is_idle or not self._recall.when_idle)
        # Without a daemon to ask, what it has is better than nothing.
        if not (is_recalled or (self._must_ask_again and self._line.is_up)):
            return
        if not self._is_fresh:
            self._peak_bytes = self._read_peak()
        self._meter.rest()
        self._meter.allow(None)
        self._holds, self._recall, self._is_fresh = False, None, False
        # That ends a request for a larger lease too.
        self._has_asked, self._serial = False, self._serial + 1
        self._report()
        self._line.send(wire.Release(self._ran_out))
        self._changed.notify_all()

    def _report(self) -> None:
        steps, self._steps, self._reported_at = self._steps, [], time.monotonic()
        if steps:
            stride = math.ceil(len(steps) / wire.MAX_STEPS)
            self._line.send(wire.Steps(tuple(steps[::-stride][::-1]), self.budget_s))

    def _hello(self) -> wire.Hello:
        with self._changed:
            held = min(self._allowed_bytes - self._rest_bytes, _UNBOUNDED) if self._holds else None
            return wire.Hello(wire.VERSION, "lease", held, self._longest_s)

    def _lost(self) -> None:
        with self._changed:
            self._has_asked, self._steps = False, []
            self._silent_since = self._silent_since or time.monotonic()
            if self._line.refusal:
                self._silent_since = time.monotonic() - _ABSENT_S

    def _hear(self, message: wire.ToJob | None) -> float:
        """Returns how soon to call it again without a message."""
        with self._changed:
            if message:
                self._silent_since, self._said_absent = None, False
                self._changed.notify_all()
            # CUDA refuses these calls while the program captures a graph, so they are tried again.
            with contextlib.suppress(RuntimeError):
                self._obey(message)
                self._release_if_due()
            if self._has_asked:
                self._silent_since = self._silent_since or time.monotonic()
            if time.monotonic() > self._reported_at + _REPORT_S:
                self._report()
            return _IDLE_S if self._recall else _REPORT_S

    def _obey(self, message: wire.ToJob | None) -> None:
        match message:
            case wire.Grant(self._serial, extra_bytes):
                self._has_asked, self._holds, self._is_fresh = False, True, True
                extra_bytes = _UNBOUNDED if extra_bytes is None else extra_bytes
                self._allowed_bytes = self._rest_bytes + extra_bytes
                self._meter.allow(self._allowed_bytes)
            case wire.Recall() if self._holds and (not self._recall or self._recall.when_idle):
                self._recall, self._recalled_at = message, time.monotonic()
            case wire.Recall() if not (self._holds or self._has_asked):
                self._line.send(wire.Release())
            case wire.Denied(self._serial, reason):
                self._has_asked, self._denial = False, reason
