"""Holds a victim that left its nodes captured, until its checkpoint is durable or cannot be."""

import logging
from collections.abc import Collection

from moorage.daemons.planner import metrics
from moorage.daemons.planner.changes import Changes
from moorage.daemons.planner.state import Eviction, Journal
from moorage.daemons.planner.survey import Survey
from moorage.daemons.site import SWITCHED_OFF
from moorage.policies.cluster import Job
from moorage.policies.pricing import time_to_save_s
from moorage.protocol.cluster import OUTLIVE_JOB_S
from moorage.slurm.commands import SlurmError
from moorage.slurm.values import hostlist
from moorage.units import format_clock, format_time

log = logging.getLogger(__name__)

_RESUMES = "it resumes from its newest durable checkpoint"


def longest_flush_s(survey: Survey) -> float:
    """What any flusher is given, and all that the site's rate can add to that."""
    return OUTLIVE_JOB_S + survey.config.node.pool / survey.config.flush_behind.rate


class Flushes:
    def __init__(self, journal: Journal, changes: Changes) -> None:
        self._journal, self._changes = journal, changes
        # For each job, since when a node that flushes for it has not been heard from.
        self._silent_since: dict[str, float] = {}

    def held(self) -> set[str]:
        return {job for job, each in self._journal.state.evictions.items() if each.is_flushing}

    def watch(self, survey: Survey) -> None:
        held = self.held()
        self._silent_since = {job: at for job, at in self._silent_since.items() if job in held}
        for job_id in held:
            eviction, job = survey.state.evictions[job_id], survey.jobs.get(job_id)
            if outcome := self._outcome(survey, eviction, job):
                _count(survey, eviction)
                eviction.flushing = {}
                self._journal.record(job_id, outcome)
                if job:
                    note = f"moorage: restart {eviction.restarts + 1}; {outcome}"
                    self._journal.history(job).note = note
            elif job:
                self._hold(survey, job)

    def _outcome(self, survey: Survey, eviction: Eviction, job: Job | None) -> str | None:
        """None while there is reason to wait."""
        flushes = survey.reports.flushes(eviction.flushing, eviction.restarts, eviction.notice)

        def where(*states: str | None) -> Collection[str]:
            return {node for (_, node), flush in flushes.items() if flush in states}

        if not where("flushing", "failed", "unknown", None):
            after = format_time(survey.now - eviction.evicted_at)
            return (
                f"its checkpoint was durable by {format_clock(survey.now)}, {after} after it was "
                "requeued; it lost no work"
            )
        if not where("flushing", None):
            if failed := where("failed"):
                if job:
                    self._journal.history(job).misses += 1
                return (
                    f"the flush of its captured checkpoint failed on {hostlist(failed)}; {_RESUMES}"
                )
            return (
                f"the flush on {hostlist(where('unknown'))} is over, but the node or its daemon "
                f"restarted, so it is not known whether the checkpoint is durable; {_RESUMES}"
            )
        if not survey.config.cluster.enabled:
            return (
                f"it is released before its captured checkpoint is durable, as {SWITCHED_OFF}; "
                "the flush goes on unbounded, and restore waits a while for it"
            )
        if job is None:
            return "it left the queue before its captured checkpoint was known to be durable"
        if job.state not in ("PENDING", "COMPLETING"):
            return (
                "it started again before its captured checkpoint was known to be durable; "
                "restore waits a while for the flush"
            )
        if survey.now > eviction.evicted_at + longest_flush_s(survey):
            late = hostlist(where("flushing", None))
            return f"the flush of its captured checkpoint on {late} did not end in time; {_RESUMES}"
        if not where(None):
            self._silent_since.pop(job.id, None)
            return None
        silent_s = survey.now - self._silent_since.setdefault(job.id, survey.now)
        if silent_s > self._hold_s(survey, job) and not where("flushing"):
            return (
                f"no word from {hostlist(where(None))}, so it is not known whether its captured "
                f"checkpoint is durable; {_RESUMES}"
            )
        return None

    def _hold_s(self, survey: Survey, job: Job) -> float:
        """Without the planner the rate is bounded for a lease more, and a save's time then does."""
        save_s = time_to_save_s(survey.standing(job), survey.config.saves.terms())
        return survey.config.preemption.lease + save_s

    def _hold(self, survey: Survey, job: Job) -> None:
        hold_s, lease_s = self._hold_s(survey, job), survey.config.preemption.lease
        left_s = (job.eligible_at or 0) - survey.now
        # One that someone has held has no eligible time. For one that is still on its nodes, see
        # Evictions.release.
        if job.held or job.state != "PENDING" or hold_s - lease_s / 3 < left_s <= hold_s + 1:
            return
        try:
            self._changes.hold([job.id], hold_s, "until its checkpoint is durable", renewed=True)
        except SlurmError as error:
            log.warning("job %s may start before it is durable: %s", job.id, error)


def _count(survey: Survey, eviction: Eviction) -> None:
    ends = {*survey.reports.flushes(eviction.flushing, eviction.restarts, eviction.notice).values()}
    outcome = "failed" if "failed" in ends else "durable" if ends == {"written"} else "unknown"
    metrics.FLUSHES.labels(outcome).inc()
    if outcome == "failed":
        metrics.WORK_LOST.labels(eviction.reason).inc(eviction.unsaved_node_s)
