"""One process's lease. It is kept from step to step until the daemon recalls it, so a step that
nobody contends costs no message. A thread gives it back when the program is between steps."""

import contextlib
import math
import select
import socket
import threading
import time
from collections import defaultdict

import msgspec

from moorage.checkpoint.forks import keep_from_children
from moorage.checkpoint.log import say
from moorage.errors import LeaseError
from moorage.gpu import meters
from moorage.protocol import gpu as wire
from moorage.protocol import packets
from moorage.protocol.job import Refused, Welcome

# An optimizer makes its state in the first step, so the second has the first true peak.
_MEASURED_STEPS = 3
# Allocators do not lay two steps out alike.
_MARGIN, _MARGIN_BYTES = 1.05, 16 << 20
# Reading the peak costs as much as a very short step.
_PEAK_GAP_S = 0.2
_REPORT_S = 0.25
# With no request for this long, inference lets training have its memory.
_IDLE_S = 0.005
_REDIAL_S = 0.25
_ANSWER_S = 5
# Longer than the daemon takes to restart. After that, steps go on without leases.
_ABSENT_S = 15


class Holder:
    def __init__(self, path: str) -> None:
        self._path, self._meter = path, meters.current()
        self._changed = threading.Condition()
        self._sock: socket.socket | None = None
        self._absent_since: float | None = time.monotonic()
        self._said_absent = False
        # By thread, when each of its open steps was asked for, and when it began.
        self._open: dict[int, list[tuple[float, float]]] = defaultdict(list)
        self._waiters = 0
        self._has_asked = self._holds = False
        # Granted, and no step has begun under it yet, so a recall must wait.
        self._is_fresh = False
        self._recall: wire.Recall | None = None
        self._denial: str | None = None
        self._rest_bytes = 0
        self._granted_bytes = math.inf
        self._peak_bytes = self._named_bytes = 0
        self._to_measure = _MEASURED_STEPS
        self._peak_read_at = self._ended_at = self._longest_s = 0.0
        self._count = 0
        self._steps: list[tuple[int, float, float]] = []
        self._budget_s: float | None = None
        threading.Thread(target=self._listen, name="moorage-lease", daemon=True).start()

    def enter(self, asked_at: float, peak_bytes: int, budget_s: float | None) -> None:
        with self._changed:
            self._budget_s = budget_s or self._budget_s
            self._named_bytes = max(self._named_bytes, peak_bytes)
            if threading.get_ident() not in self._open:
                if self._holds and self._named_bytes > self._granted_bytes:
                    self._recall = wire.Recall()
                if not self._may_step():
                    self._wait()
            self._is_fresh = False
            self._open[threading.get_ident()].append((asked_at, time.monotonic()))

    def exit(self, error: BaseException | None) -> None:
        with self._changed:
            # A generator may be closed by another thread than the one that began it.
            thread = threading.get_ident()
            thread = thread if thread in self._open else next(iter(self._open))
            asked_at, began_at = self._open[thread].pop()
            if self._open[thread]:
                return
            del self._open[thread]
            self._ended_at = now = time.monotonic()
            self._count += 1
            self._steps.append((self._count, asked_at, now))
            self._longest_s = max(self._longest_s, now - began_at)
            if self._to_measure or now > self._peak_read_at + _PEAK_GAP_S or error:
                self._read_peak(now, ran_out="OutOfMemory" in type(error).__name__)
            if self._recall:
                self._release_if_due()

    def _read_peak(self, now: float, ran_out: bool) -> None:
        self._peak_bytes, self._peak_read_at = max(self._peak_bytes, self._meter.peak()), now
        if self._holds and (self._to_measure or ran_out or self._peak_bytes > self._granted_bytes):
            self._recall = wire.Recall()
        # A step that is tried again then gets all that there is.
        self._to_measure = max(self._to_measure - 1, int(ran_out))

    def _may_step(self) -> bool:
        return self._holds and (self._is_fresh or not self._recall or self._recall.when_idle)

    def _wait(self) -> None:
        self._waiters += 1
        try:
            while not self._may_step():
                self._release_if_due()
                if self._denial:
                    denial, self._denial = self._denial, None
                    raise LeaseError(denial)
                if self._absent_since and time.monotonic() > self._absent_since + _ABSENT_S:
                    self._go_without()
                    return
                if self._sock and not (self._holds or self._has_asked):
                    self._ask()
                self._changed.wait(_REDIAL_S)
        finally:
            self._waiters -= 1

    def _go_without(self) -> None:
        if not self._said_absent:
            self._said_absent = True
            say("the node daemon does not answer, so steps go on without leases")

    def _ask(self) -> None:
        # The program may have cached memory since, outside any step.
        self._rest_bytes = self._meter.rest()
        extra = int(max(0, self._peak_bytes - self._rest_bytes) * _MARGIN)
        extra += _MARGIN_BYTES * bool(extra)
        if self._named_bytes:
            extra = max(extra, self._named_bytes - self._rest_bytes)
        is_known = self._named_bytes or not self._to_measure
        self._has_asked = True
        self._send(wire.Want(extra if is_known else None, self._longest_s))

    def _release_if_due(self) -> None:
        recall = self._recall
        if not recall or self._open or (self._is_fresh and self._waiters):
            return
        if recall.when_idle and time.monotonic() < self._ended_at + _IDLE_S:
            return
        if not self._is_fresh:
            self._peak_bytes = max(self._peak_bytes, self._meter.peak())
        self._holds, self._recall, self._is_fresh = False, None, False
        self._meter.rest()
        self._meter.allow(None)
        self._report()
        self._send(wire.Release())
        self._changed.notify_all()

    def _report(self) -> None:
        steps, self._steps = self._steps, []
        if steps:
            stride = math.ceil(len(steps) / wire.MAX_STEPS)
            self._send(wire.Steps(tuple(steps[::-stride][::-1]), self._budget_s))

    def _send(self, message: msgspec.Struct) -> None:
        if self._sock:
            try:
                packets.send(self._sock, message)
            except OSError:
                # The listener then dials again, so that the two ends agree.
                with contextlib.suppress(OSError):
                    self._sock.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        while True:
            with (
                contextlib.suppress(OSError, EOFError, packets.ProtocolError),
                keep_from_children(packets.connect(self._path, _ANSWER_S)) as sock,
            ):
                self._converse(sock)
            with self._changed:
                self._sock, self._has_asked, self._steps = None, False, []
                self._absent_since = self._absent_since or time.monotonic()
            time.sleep(_REDIAL_S)

    def _converse(self, sock: socket.socket) -> None:
        packets.send(sock, wire.Hello(wire.VERSION, "lease", self._holds))
        answer = packets.receive(sock, wire.TO_JOB)[0]
        if isinstance(answer, Refused):
            with self._changed:
                if not self._said_absent:
                    say(f"steps go on without leases: {answer.reason}")
                self._said_absent, self._absent_since = True, -math.inf
        if not isinstance(answer, Welcome):
            return
        with self._changed:
            self._sock, self._absent_since, self._said_absent = sock, None, False
            self._changed.notify_all()
        poller, report_at = select.poll(), 0.0
        poller.register(sock, select.POLLIN)
        while True:
            is_ready = poller.poll(1000 * (_IDLE_S if self._recall else _REPORT_S))
            message = packets.receive(sock, wire.TO_JOB)[0] if is_ready else None
            with self._changed:
                self._hear(message)
                self._release_if_due()
                if time.monotonic() > report_at:
                    self._report()
                    report_at = time.monotonic() + _REPORT_S

    def _hear(self, message: wire.ToJob | None) -> None:
        match message:
            case wire.Grant(extra_bytes):
                self._has_asked, self._holds, self._is_fresh = False, True, True
                allowed = 1 << 50 if extra_bytes is None else self._rest_bytes + extra_bytes
                self._granted_bytes = allowed
                self._meter.allow(allowed)
            case wire.Recall() if self._holds and (not self._recall or not message.when_idle):
                self._recall = message
            case wire.Recall() if not (self._holds or self._has_asked):
                self._send(wire.Release())
            case wire.Denied(reason):
                self._has_asked, self._denial = False, reason
            case _:
                return
        self._changed.notify_all()
