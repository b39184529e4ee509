"""The latest report of every node, and what the reports of one job's nodes add up to."""

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

from moorage.protocol.cluster import Answer, Ask, JobReport, Report

# A node daemon that restarts is back well within this, and its jobs can still save.
_TRUST_AFTER_DISCONNECT_S = 10

Parts = Mapping[int, tuple[str, ...]]


@dataclass(frozen=True)
class Checkpointing:
    ask: Ask | None = None
    signal: str = ""
    durable_at: float | None = None
    save_s: float | None = None


@dataclass
class _Node:
    jobs: dict[tuple[int, int], JobReport]
    disconnected_at: float | None = None


class Reports:
    """Written by the network thread, and read by the others."""

    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._lock = threading.Lock()

    def receive(self, node: str, report: Report) -> bool:
        """Whether a job's answer to a notice has changed."""
        shift = time.time() - report.sent_at
        jobs = {
            (job.raw_id, job.restarts): msgspec.structs.replace(
                job, durable_at=job.durable_at and job.durable_at + shift
            )
            for job in report.jobs
        }
        with self._lock:
            before, self._nodes[node] = self._nodes.get(node, _Node({})), _Node(jobs)
        return _answers(jobs.values()) != _answers(before.jobs.values())

    def disconnect(self, node: str) -> None:
        with self._lock:
            if node in self._nodes:
                self._nodes[node].disconnected_at = time.monotonic()

    def connected(self) -> set[str]:
        with self._lock:
            return {name for name, node in self._nodes.items() if node.disconnected_at is None}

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
        )

    def has_arrived(self, parts: Parts, restarts: int, notice: int) -> bool:
        reports = self._of(parts, restarts)
        return bool(reports) and all(report.notice == notice for report in reports)

    def answer(self, parts: Parts, restarts: int, notice: int) -> Answer:
        if not self.has_arrived(parts, restarts, notice):
            return "pending"
        answers = {report.answer for report in self._of(parts, restarts)}
        # One process may speak for the job. Otherwise it is only as far as its slowest node.
        order: tuple[Answer, ...] = ("declared", "pending", "failed", "finished", "stopped")
        return next((answer for answer in order if answer in answers), "pending")

    def _of(self, parts: Parts, restarts: int) -> list[JobReport]:
        stale = time.monotonic() - _TRUST_AFTER_DISCONNECT_S
        with self._lock:
            return [
                node.jobs[raw_id, restarts]
                for raw_id, names in parts.items()
                for node in filter(None, map(self._nodes.get, names))
                if (raw_id, restarts) in node.jobs and (node.disconnected_at or stale) >= stale
            ]


def _answers(reports: Iterable[JobReport]) -> set[tuple[int, int, Answer | None]]:
    return {(r.raw_id, r.notice, r.answer) for r in reports if r.notice is not None}
