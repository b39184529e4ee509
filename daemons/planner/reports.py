"""The latest report of every node, and what the reports of one job's nodes add up to."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from moorage.protocol.cluster import (
    Answer,
    Ask,
    Flush,
    GpuReport,
    JobReport,
    Report,
    TierReport,
    Timing,
    Vitals,
)

# A node daemon that restarts is back well within this, and its jobs can still save.
_TRUST_AFTER_DISCONNECT_S = 10

_PRECEDENCE: tuple[Answer, ...] = (
    "declared",
    "pending",
    "failed",
    "finished",
    "captured",
    "stopped",
)

Parts = Mapping[int, tuple[str, ...]]
# A raw job id and one of its nodes.
Place = tuple[int, str]


@dataclass(frozen=True)
class Checkpointing:
    ask: Ask | None = None
    signal: str = ""
    durable_at: float | None = None
    save_s: float | None = None
    capture_s: float | None = None
    may_flush_behind: bool = False


@dataclass
class _Node:
    jobs: dict[tuple[int, int], JobReport]
    vitals: Vitals | None = None
    tiers: tuple[TierReport, ...] = ()
    gpus: tuple[GpuReport, ...] = ()
    disconnected_at: float | None = None


class Reports:
    """Written by the network thread, and read by the others."""

    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._lock = threading.Lock()
        self._started_at = time.time()
        self._actions: Counter[tuple[str, str]] = Counter()

    def receive(self, node: str, report: Report) -> bool:
        """Whether a job's answer to a notice has changed, or the tenants of a GPU."""
        shift = time.time() - report.sent_at
        jobs = {
            (job.raw_id, job.restarts): msgspec.structs.replace(
                job, durable_at=job.durable_at and job.durable_at + shift
            )
            for job in report.jobs
        }
        with self._lock:
            before = self._nodes.get(node, _Node({}))
            self._nodes[node] = _Node(jobs, report.vitals, report.tiers, report.gpus)
            if report.vitals:
                self._count_actions(before.vitals, report.vitals, shift)
        has_answered = _answers(jobs.values()) != _answers(before.jobs.values())
        return has_answered or _tenancy(report.gpus) != _tenancy(before.gpus)

    def disconnect(self, node: str) -> None:
        with self._lock:
            if node in self._nodes:
                self._nodes[node].disconnected_at = time.monotonic()

    def connected(self) -> set[str]:
        with self._lock:
            return {name for name, node in self._nodes.items() if node.disconnected_at is None}

    def vitals(self) -> dict[str, Vitals]:
        """Of the connected nodes."""
        with self._lock:
            heard = ((name, n.vitals) for name, n in self._nodes.items() if not n.disconnected_at)
            return {name: vitals for name, vitals in heard if vitals}

    def tiers(self) -> dict[str, tuple[TierReport, ...]]:
        """Of the connected nodes."""
        with self._lock:
            return {name: n.tiers for name, n in self._nodes.items() if not n.disconnected_at}

    def gpus(self) -> dict[str, tuple[GpuReport, ...]]:
        """Of the connected nodes."""
        with self._lock:
            return {name: n.gpus for name, n in self._nodes.items() if not n.disconnected_at}

    def actions(self) -> dict[tuple[str, str], int]:
        """What all node daemons have done since the planner started. No count ever falls."""
        with self._lock:
            return dict(self._actions)

    def _count_actions(self, before: Vitals | None, now: Vitals, shift: float) -> None:
        if before is None and now.started_at + shift < self._started_at:
            # The last planner has counted these.
            return
        same_daemon = before is not None and before.started_at == now.started_at
        known = {(a, o): count for a, o, count in before.actions} if before and same_daemon else {}
        for action, outcome, count in now.actions:
            self._actions[action, outcome] += max(0, count - known.get((action, outcome), 0))

    def checkpointing(self, parts: Parts, restarts: int) -> Checkpointing:
        reports = self._of(parts, restarts)
        asks: tuple[Ask, ...] = ("library", "command", "signal")
        ask = next((ask for ask in asks if any(r.ask == ask for r in reports)), None)
        if ask == "library":
            # Nodes may run separate programs, and then the oldest checkpoint counts.
            reports = [report for report in reports if report.ask == ask]
        times = [report.durable_at or 0 for report in reports]
        return Checkpointing(
            ask=ask,
            signal=next((report.signal for report in reports if report.signal), ""),
            durable_at=(min if ask == "library" else max)(times, default=0) or None,
            save_s=max((r.save_s for r in reports if r.save_s is not None), default=None),
            capture_s=_slowest([report.capture_s for report in reports]),
            may_flush_behind=ask == "library" and all(r.may_flush_behind for r in reports),
        )

    def has_arrived(self, parts: Parts, restarts: int, notice: int) -> bool:
        reports = self._of(parts, restarts)
        return bool(reports) and all(report.notice == notice for report in reports)

    def answer(self, parts: Parts, restarts: int, notice: int) -> Answer:
        if not self.has_arrived(parts, restarts, notice):
            return "pending"
        answers = {report.answer for report in self._of(parts, restarts)}
        # One process may speak for the job. Otherwise it is only as far as its slowest node.
        return next((answer for answer in _PRECEDENCE if answer in answers), "pending")

    def captured_on(self, parts: Parts, restarts: int) -> dict[int, tuple[str, ...]]:
        """The parts of a captured job that have something to flush. A silent node may have."""
        heard = self._by_node(parts, restarts)
        clear = {place for place, report in heard.items() if report.answer != "captured"}
        left = {
            raw: tuple(n for n in nodes if (raw, n) not in clear) for raw, nodes in parts.items()
        }
        return {raw_id: nodes for raw_id, nodes in left.items() if nodes}

    def flushes(self, parts: Parts, restarts: int, notice: int) -> dict[Place, Flush | None]:
        """None where the node says nothing."""
        heard = self._by_node(parts, restarts)
        said = {place: report.flush for place, report in heard.items() if report.notice == notice}
        return {
            (raw_id, n): said.get((raw_id, n)) for raw_id, nodes in parts.items() for n in nodes
        }

    def timing(self, parts: Parts, restarts: int, notice: int) -> Timing:
        """A rehearsal takes as long as on the job's slowest node."""
        reports = self._of(parts, restarts)
        heard = [r.timing if r.timing and r.timing.notice == notice else None for r in reports]
        timings = [
            timing or Timing(notice)
            for report, timing in zip(reports, heard, strict=True)
            if report.ask == "library" or (timing and timing != Timing(notice))
        ]
        return Timing(
            notice,
            captured_s=_slowest([timing.captured_s for timing in timings]),
            durable_s=_slowest([timing.durable_s for timing in timings]),
            broke_off=any(timing.broke_off for timing in timings),
        )

    def _of(self, parts: Parts, restarts: int) -> list[JobReport]:
        return list(self._by_node(parts, restarts).values())

    def _by_node(self, parts: Parts, restarts: int) -> dict[Place, JobReport]:
        stale = time.monotonic() - _TRUST_AFTER_DISCONNECT_S
        with self._lock:
            return {
                (raw_id, name): node.jobs[raw_id, restarts]
                for raw_id, names in parts.items()
                for name in names
                if (node := self._nodes.get(name))
                if (raw_id, restarts) in node.jobs and (node.disconnected_at or stale) >= stale
            }


def _slowest(times: Sequence[float | None]) -> float | None:
    """None unless all are known."""
    return None if None in times else max((each or 0 for each in times), default=None)


def _answers(reports: Iterable[JobReport]) -> set[object]:
    return {
        (r.raw_id, r.notice, r.answer, r.flush, r.timing)
        for r in reports
        if r.notice is not None or r.timing
    }


def _tenancy(gpus: Iterable[GpuReport]) -> set[object]:
    tenants = (tenant for gpu in gpus for tenant in gpu.tenants)
    return {(t.raw_id, t.state == "leaving", t.state == "ending", len(t.speeds)) for t in tenants}
