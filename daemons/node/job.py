"""One attempt of one job on this node: who in it can be asked to save, and how it answers."""

import signal
from dataclasses import dataclass, field

from moorage.daemons import audit
from moorage.daemons.node.client import Client
from moorage.daemons.node.folder import BATCH_STEP, Attempt, JobFolder, Step
from moorage.daemons.node.processes import UNKNOWN_STATUS
from moorage.daemons.node.rehearsal import Rehearsal
from moorage.protocol.cluster import Answer, Ask, Flush, JobReport, Mark
from moorage.protocol.job import Notice, Progress, Withdrawn

# A program that says "saved" and exits within this time did so because of the notice.
_EXIT_AFTER_SAVING_S = 30
# How long held steps wait for Slurm's TERM to end the script, so that its next line never runs.
_TERM_ARRIVES_S = 1
# File times come from a clock that lags by up to a tick.
_FILE_CLOCK_LAG_S = 0.02


@dataclass
class _Asking:
    mark: Mark
    since: float
    steps: set[int]
    clients: list[Client] = field(default_factory=list)
    had_exit: bool = True
    # Set once the job has been requeued.
    hold_until: float | None = None
    # The last arguments of write_mark.
    written: object = None


class LocalJob:
    def __init__(self, attempt: Attempt, folder: JobFolder, now: float) -> None:
        self.attempt = attempt
        self.folder = folder
        self.steps: dict[int, Step] = {}
        self.active_at = now
        self._clients: list[Client] = []
        self._asking: _Asking | None = None
        self._rehearsal: Rehearsal | None = None
        # A signal or a command cannot be taken back, so whatever marks come and go, the steps that
        # had one stay guarded, and an exit before this time is put down to it.
        self._signalled: set[int] = set()
        self._catch_until = 0.0
        # From Checkpointers that have left, and from commands.
        self._durable_at: float | None = None

    @property
    def marked(self) -> bool:
        """Whether an answer or an exit may come at any moment."""
        return self._asking is not None and not self.is_held

    @property
    def is_asked(self) -> bool:
        """To save, in earnest or in a rehearsal."""
        return self._asking is not None or self._rehearsal is not None

    @property
    def is_held(self) -> bool:
        """Evicted, and kept from starting again while its flush goes on."""
        if self._asking is None or not self._asking.mark.flush_behind:
            return False
        # A job that is still there may be waiting for the flush, which must not be paced yet.
        # And it may be gone before the planner has said so.
        return not self.steps and (self._asking.mark.evicted or bool(self._asking.mark.farewell))

    def refresh(self, now: float) -> None:
        self.steps = self.folder.steps()
        if self.steps or self._clients or self._asking:
            self.active_at = now
        if self._asking and now > self._asking.mark.expires_at:
            # The library and the guard see the lease end by themselves.
            self.folder.remove("notice.json")
            self._audit("unmark", "its lease ran out", self._asking.mark)
            self._asking = None
        if self._asking:
            self._arm_guard(self._asking, now)

    def join(self, client: Client, now: float) -> None:
        self._clients.append(client)
        if self._asking:
            self._notify(self._asking, now)
        elif self._rehearsal:
            self._rehearsal.ask(client)

    def hear(self, client: Client, progress: Progress) -> None:
        client.progress = progress
        if self._rehearsal:
            self._rehearsal.hear(client)

    def leave(self, client: Client) -> None:
        client.connected = False
        self._clients.remove(client)
        self._durable_at = client.progress.durable_at or self._durable_at

    def command_ended(self, client: Client, status: int, now: float) -> None:
        client.command_status = status
        if status == 0:
            self._durable_at = now

    def mark(self, mark: Mark, now: float) -> None:
        """`mark` is on this node's clock."""
        if self._asking is None or self._asking.mark.notice != mark.notice:
            self.steps = self.folder.steps()
            self._audit("mark", "the planner's order", mark, within_s=mark.deadline - now)
            self._asking = _Asking(mark, now, self._steps_asked(mark))
            if mark.ask:
                self.folder.write_notice(mark.reason, mark.deadline)
        self._asking.mark = mark
        if mark.evicted and self._asking.hold_until is None:
            # Tasks that Slurm's TERM ends cannot outrun it; only those that had exited can.
            self._asking.hold_until = now + (_TERM_ARRIVES_S if self._asking.had_exit else 0)
        elif not mark.evicted:
            statuses = (s for step in self.steps.values() for s in step.exit_statuses())
            self._asking.had_exit = mark.ask != "library" or any(s is not None for s in statuses)
        self._notify(self._asking, now)

    def rehearse(self, mark: Mark | None, now: float) -> None:
        """None ends a rehearsal."""
        if self._rehearsal and (mark is None or mark.notice != self._rehearsal.mark.notice):
            self._rehearsal.end()
            self._rehearsal = None
        if mark and not self._rehearsal and not self._asking:
            self._rehearsal = Rehearsal(mark, now)
            self._audit("rehearse", "the planner's order", mark, within_s=mark.deadline - now)
            for client in self._clients:
                self._rehearsal.ask(client)

    def withdraw(self, now: float) -> None:
        asking, self._asking = self._asking, None
        if asking is None:
            return
        self.folder.remove("notice.json")
        mark = asking.mark
        self._audit("unmark", "it has left" if mark.evicted else "the planner withdrew it", mark)
        if mark.evicted:
            self.folder.write_mark(set(), 0, 0, f"{mark.fallback} {mark.job}", mark.farewell)
            return
        for client in self._clients:
            if client.is_library:
                client.send(Withdrawn())
        if self._signalled:
            # With no hand-over to wait for, the guard stops the job at once.
            held = self._held(asking, now) & self._signalled
            self.folder.write_mark(held, self._catch_until, 0, f"{mark.fallback} {mark.job}", "")
        else:
            self.folder.remove("mark")

    def report(self, may_flush_behind: bool, flush: Flush) -> JobReport | None:
        if not self._asking and not self.steps:
            return None
        ask, signal_name = self._how_to_ask()
        libraries = [client.progress for client in self._clients if client.is_library]
        if libraries:
            times = [progress.durable_at for progress in libraries]
            durable_at = None if None in times else min(filter(None, times), default=None)
        else:
            durable_at = self._last_saved_at() or None
        # A notice is seen at the next tick.
        costs = [p.save_s + (p.tick_s or 0) for p in libraries if p.save_s is not None]
        captures = [p.capture_s + (p.tick_s or 0) for p in libraries if p.capture_s is not None]
        # Of the Checkpointers that have saved, each must have done so through our flusher.
        ours = len(captures) == len(costs)
        behind = self._asking is not None and self._asking.mark.flush_behind
        answer = self._answer(self._asking) if self._asking else None
        if answer == "captured" and not (behind and may_flush_behind):
            answer = "pending"
        return JobReport(
            *self.attempt,
            ask=ask,
            signal=signal_name,
            durable_at=durable_at,
            save_s=min(max(costs), 1e9) if costs else None,
            notice=self._asking.mark.notice if self._asking else None,
            answer=answer,
            capture_s=min(max(captures), 1e9) if captures and ours else None,
            may_flush_behind=may_flush_behind and ours,
            flush=flush if behind else None,
            timing=self._rehearsal.timing() if self._rehearsal else None,
        )

    def _audit(
        self, action: audit.NodeAction, why: str, mark: Mark, within_s: float | None = None
    ) -> None:
        audit.record(
            action,
            why,
            job=mark.job,
            restarts=mark.restarts,
            uid=next((step.uid for step in self.steps.values()), None),
            reason=mark.reason,
            asked_by=mark.ask,
            within_s=within_s,
        )

    def _how_to_ask(self) -> tuple[Ask | None, str]:
        if self._clients:
            return "library" if any(c.is_library for c in self._clients) else "command", ""
        for step in self.steps.values():
            name = _signal_name(step.signal)
            if name and name.startswith("B:") == (step.id == BATCH_STEP):
                return "signal", name
        return None, ""

    def _steps_asked(self, mark: Mark) -> set[int]:
        if mark.ask == "signal" and mark.signal.startswith("B:"):
            # The shell passes the signal on, and must see its steps end.
            return self.steps.keys() & {BATCH_STEP}
        if mark.ask == "signal":
            return self.steps.keys() - {BATCH_STEP}
        return set(self.steps) if mark.ask == "command" else set()

    def _notify(self, asking: _Asking, now: float) -> None:
        mark = asking.mark
        fitting = [
            client
            for client in self._clients
            if mark.ask == ("library" if client.is_library else "command")
        ]
        fresh = [client for client in fitting if client not in asking.clients]
        if mark.ask == "command":
            # It runs once.
            fresh = [] if asking.clients else fresh[:1]
        for client in fresh:
            client.command_status = None
        asking.clients += fresh
        self._arm_guard(asking, now)
        notice = Notice(
            *(mark.notice, mark.reason, mark.deadline, mark.expires_at, mark.wait, mark.text),
            flush_behind=mark.flush_behind,
        )
        for client in fitting if mark.ask == "library" else fresh:
            client.send(notice)

    def _arm_guard(self, asking: _Asking, now: float) -> None:
        mark = asking.mark
        if mark.ask in ("signal", "command"):
            self._signalled |= asking.steps | {BATCH_STEP}
            self._catch_until = (self._declared_at(asking) or mark.deadline) + _EXIT_AFTER_SAVING_S
        arguments = (
            self._held(asking, now),
            max(self._catch_until, mark.expires_at if mark.ask == "library" else 0),
            mark.expires_at,
            f"{mark.fallback} {mark.job}",
            mark.farewell,
        )
        if arguments != asking.written:
            self.folder.write_mark(*arguments)
            asking.written = arguments

    def _held(self, asking: _Asking, now: float) -> set[int]:
        mark = asking.mark
        if mark.finished or self._answer(asking) == "finished":
            return set()
        if asking.hold_until is not None:
            script = self.steps.get(BATCH_STEP)
            script_runs = script is not None and None in script.exit_statuses()
            if not script_runs or now >= asking.hold_until:
                return set()
        if mark.ask != "library" or not mark.wait:
            return set(self._signalled)
        unfinished = {client.step for client in asking.clients if not client.finished}
        return self._signalled | unfinished | {BATCH_STEP}

    def _last_saved_at(self) -> float:
        """Zero if never."""
        return max(self._durable_at or 0, self.folder.saved_at() or 0)

    def _declared_at(self, asking: _Asking) -> float | None:
        at = self._last_saved_at()
        return at if at >= asking.since - _FILE_CLOCK_LAG_S else None

    def _answer(self, asking: _Asking) -> Answer | None:
        if asking.mark.ask == "library":
            return _library_answer(asking.clients)
        if asking.mark.ask is None:
            return None
        if self.folder.finished():
            return "finished"
        declared = self._declared_at(asking) is not None
        steps = [self.steps[step] for step in asking.steps if step in self.steps]
        # While a step's exit is held, its script only waits for it.
        working = [step for step in steps if step.id != BATCH_STEP] or steps
        statuses = {status for step in working for status in step.exit_statuses()}
        if statuses and not statuses & {None, UNKNOWN_STATUS}:
            return "stopped" if declared or statuses == {0} else "failed"
        if declared:
            return "declared"
        if any(client.command_status for client in asking.clients):
            return "failed"
        return "pending" if asking.clients or (steps and asking.mark.ask == "signal") else None


def _library_answer(clients: list[Client]) -> Answer | None:
    unfinished = [client for client in clients if not client.finished]
    if not unfinished:
        return "finished" if clients else None
    unsaved = [c for c in unfinished if not (c.progress.waiting or c.progress.captured)]
    if unsaved:
        return "pending" if any(client.connected for client in unsaved) else "failed"
    return "stopped" if all(client.progress.waiting for client in unfinished) else "captured"


def _signal_name(flag: str) -> str | None:
    """`b:sigusr1` or `B:10` as `B:USR1`; None for what is no signal."""
    target, _, name = flag.upper().rpartition(":")
    try:
        found = (
            signal.Signals(int(name))
            if name.isdecimal()
            else signal.Signals["SIG" + name.removeprefix("SIG")]
        )
    except (KeyError, ValueError):
        return None
    return ("B:" if target else "") + found.name.removeprefix("SIG")
