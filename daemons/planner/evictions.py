"""Sees a marked job through: notice, answer, requeue and release.

Hand-overs and time limits say which attempts they want marked. An eviction that nobody wants any
longer is withdrawn, so two urgent jobs can share a victim.
"""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Sequence

from moorage.daemons import audit
from moorage.daemons.planner import explain, metrics
from moorage.daemons.planner.changes import Changes
from moorage.daemons.planner.decisions import audit_mark
from moorage.daemons.planner.flushes import longest_flush_s
from moorage.daemons.planner.rehearsals import Rehearsals
from moorage.daemons.planner.state import Eviction, Journal, Release
from moorage.daemons.planner.survey import Survey
from moorage.daemons.planner.switchboard import Switchboard
from moorage.daemons.site import Site
from moorage.policies.cluster import Job
from moorage.policies.pricing import Price
from moorage.protocol.cluster import Mark
from moorage.protocol.job import Reason
from moorage.slurm.actions import RELEASE_S
from moorage.slurm.commands import SlurmError

log = logging.getLogger(__name__)

# How long a slow node daemon may hold up a requeue.
_OBEY_S = 0.5
# How long a requeued job is watched for, to be released; Slurm itself holds it for 2 minutes.
_RELEASE_WITHIN_S = 3600
# A released job that has not started by then waits for nodes, and can be looked for slowly.
_RESTARTS_WITHIN_S = 10
# A line sent to a job before its script has begun is dropped.
_LAUNCH_S = 2


def needs_renewal(expires_at: float, lease_s: float, now: float) -> bool:
    return expires_at - now < lease_s * 2 / 3


class Evictions:
    def __init__(
        self,
        journal: Journal,
        changes: Changes,
        switchboard: Switchboard,
        rehearsals: Rehearsals,
        site: Site,
    ) -> None:
        self._journal, self._changes, self._switchboard = journal, changes, switchboard
        self._rehearsals, self._site = rehearsals, site
        self._all = journal.state.evictions
        self._releases = journal.state.releases

    @property
    def _lease_s(self) -> float:
        return self._site.config.preemption.lease

    def open(
        self,
        survey: Survey,
        job: Job,
        reason: Reason,
        cause: str,
        deadline: float,
        *,
        save: bool,
        wait: bool = True,
    ) -> None:
        self._journal.history(job)
        standing = self._all.get(job.id)
        if standing and standing.restarts == job.restarts and standing.reason == reason:
            standing.deadline = min(standing.deadline, deadline)
            if standing.ask or not save:
                return
        reported = survey.reports.checkpointing(job.parts, job.restarts)
        self._all[job.id] = Eviction(
            job=job.id,
            restarts=job.restarts,
            parts=dict(job.parts),
            reason=reason,
            cause=cause,
            notice=time.time_ns() // 1000,
            ask=reported.ask if save else None,
            signal=reported.signal,
            cancel=not (job.requeueable and wait),
            wait=wait,
            asked_at=survey.now,
            deadline=deadline,
            expires_at=survey.now + self._lease_s,
            # A program that saved and exited for an earlier notice has done nothing since.
            answer="stopped" if standing and standing.has_exited and not save else None,
            flush_behind=save and reason == "preemption" and survey.price(job).flushes_behind,
            save_s=reported.save_s,
        )
        audit_mark(survey, job, reason, cause, deadline, save, "done")

    def is_saving(self, job: str) -> bool:
        eviction = self._all.get(job)
        return eviction is not None and eviction.stage == "marked" and eviction.awaits_answer

    def observe(self, survey: Survey) -> None:
        """Take in what has become of each marked job."""
        for eviction in list(self._all.values()):
            job = survey.jobs.get(eviction.job)
            if survey.attempt(eviction.job, eviction.restarts):
                self._hear_answer(survey, eviction)
            elif eviction.stage != "evicted":
                self._settle(survey, eviction, job)
            elif not eviction.flushing and (job is None or job.state != "COMPLETING"):
                self._unmark(eviction, "it has left its nodes")

    def reconcile(self, survey: Survey, wanted: set[str]) -> None:
        """Withdraw the marks that are not `wanted`, and renew and deliver the others."""
        for eviction in list(self._all.values()):
            if eviction.stage != "evicted" and eviction.job not in wanted:
                self._withdraw(eviction, "it is no longer wanted")
            elif needs_renewal(eviction.expires_at, self._lease_s, survey.now):
                eviction.expires_at = survey.now + self._lease_s
        self.publish()
        for eviction in self._all.values():
            self._signal(survey, eviction)

    def publish(self, wait_s: float = 0) -> None:
        self._journal.save()
        marks = defaultdict(list)
        for eviction in self._all.values():
            for raw_id, nodes in eviction.parts.items():
                mark = _mark(eviction, raw_id)
                for node in nodes:
                    marks[node].append(mark)
        for nodes, mark in self._rehearsals.marks():
            for node in nodes:
                marks[node].append(mark)
        self._switchboard.order({node: tuple(each) for node, each in marks.items()}, wait_s)

    def bid_farewell(self, survey: Survey, jobs: Sequence[str]) -> None:
        """Leave each job's last words with its nodes, for its log."""
        for job in jobs:
            eviction = self._all[job]
            if eviction.stage == "marked":
                priced = survey.price(survey.jobs[job])
                eviction.farewell = explain.farewell(eviction, priced, survey.now)
                eviction.stage = "evicting"
                eviction.unsaved_node_s = priced.kill_loss
                eviction.lost_node_s = _lost_node_s(eviction, priced, survey.now)
        self.publish(_OBEY_S)

    def evict(self, survey: Survey, jobs: Sequence[str]) -> None:
        """Stop the attempts that still run. `survey` must be fresh: Slurm knows no attempts."""
        running = [self._all[job] for job in jobs if survey.attempt(job, self._all[job].restarts)]
        connected = survey.reports.connected()
        for eviction in running:
            job = survey.jobs[eviction.job]
            if not job.batch or not job.nodes <= connected:
                with contextlib.suppress(SlurmError):
                    text = f"moorage: {eviction.farewell}"
                    self._changes.tell(job.id, min(job.parts), text, "it is being stopped")
        if requeued := [eviction for eviction in running if not eviction.cancel]:
            self._changes.requeue(requeued)
        if cancelled := [eviction for eviction in running if eviction.cancel]:
            self._changes.cancel(cancelled)

    def release(self, survey: Survey, held: set[str]) -> None:
        """Let requeued jobs run again, except those `held` for a hand-over or a flush.

        None is changed before it has left its nodes: Slurm would account the new start time to the
        run that has ended, and leave that run out of sacct and of its usage until then.
        """
        for job_id, release in list(self._releases.items()):
            job = survey.jobs.get(job_id)
            if job and job.restarts <= release.restarts + 1 and survey.now < release.until:
                leaving = job.restarts == release.restarts or job.state == "COMPLETING"
                if release.note and not leaving:
                    self._journal.record(job_id, release.note)
                    release.note = ""
                if job_id in held and not leaving:
                    self._shorten_hold(job, survey.now)
                if job_id in held or leaving or not self._let_run(job, survey.now):
                    continue
            del self._releases[job_id]

    def _shorten_hold(self, job: Job, now: float) -> None:
        """Slurm's own is two minutes, should the planner not be there to release the job."""
        eviction = self._all.get(job.id)
        is_long = job.state == "PENDING" and (job.eligible_at or 0) > now + self._lease_s + 1
        if is_long and not (eviction and eviction.is_flushing):
            with contextlib.suppress(SlurmError):
                self._changes.hold([job.id], self._lease_s, "until the urgent job has its nodes")

    def _let_run(self, job: Job, now: float) -> bool:
        """Whether that is all that the job needs."""
        if job.state != "PENDING" or job.eligible_at is None:
            return True
        # Only the backfill scheduler starts a heterogeneous job, and it sleeps until something
        # changes. So such a job is updated once more, when its time has come.
        needs_waking = len(job.parts) > 1
        try:
            if job.eligible_at > now + RELEASE_S:
                self._changes.release(job.id, "nothing keeps it waiting")
            elif needs_waking and job.eligible_at < now:
                self._changes.release(job.id, "to wake the backfill scheduler", after_s=0)
                return True
        except SlurmError as error:
            log.warning("job %s stays held a little longer: %s", job.id, error)
            return True
        return not needs_waking

    def remind(self, survey: Survey) -> bool:
        """Repeat the farewell to victims that run again. Says whether one is about to."""
        imminent = False
        for job_id, history in survey.state.jobs.items():
            job = survey.jobs.get(job_id) if history.note else None
            if job and job.state == "PENDING":
                imminent |= abs(survey.now - (job.eligible_at or 0)) < _RESTARTS_WITHIN_S
            elif job and job.state == "RUNNING" and survey.now > (job.started_at or 0) + _LAUNCH_S:
                note, history.note = history.note, ""
                with contextlib.suppress(SlurmError):
                    self._changes.tell(job.id, min(job.parts), note, "it runs again")
            elif job and job.state == "RUNNING":
                imminent = True
        return imminent

    def _hear_answer(self, survey: Survey, eviction: Eviction) -> None:
        if eviction.stage == "marked" and survey.now > eviction.expires_at:
            # The job has gone back to work, so its answer no longer holds.
            self._withdraw(eviction, "its lease ran out")
        elif eviction.stage == "marked" and eviction.ask:
            answer = survey.reports.answer(eviction.parts, eviction.restarts, eviction.notice)
            if answer in ("stopped", "declared") and eviction.answered_at is None:
                eviction.answered_at = survey.now
            eviction.answer, eviction.flushing = answer, {}
            if answer == "captured":
                eviction.captured_at = eviction.captured_at or survey.now
                eviction.flushing = survey.reports.captured_on(eviction.parts, eviction.restarts)

    def _settle(self, survey: Survey, eviction: Eviction, job: Job | None) -> None:
        requeued = job is not None and job.restarts > eviction.restarts
        if not requeued and not (eviction.cancel and eviction.stage == "evicting"):
            self._journal.record(eviction.job, "ended, or was cancelled, while it was marked")
            self._unmark(eviction, "it ended, or was cancelled")
            return
        eviction.stage, eviction.evicted_at = "evicted", survey.now
        story = eviction.farewell or f"requeued from within, after a notice {eviction.cause}"
        self._journal.record(eviction.job, story)
        metrics.EVICTIONS.labels(eviction.reason, eviction.result).inc()
        metrics.WORK_LOST.labels(eviction.reason).inc(eviction.lost_node_s)
        if job is None or not requeued:
            return
        history = self._journal.history(job)
        if eviction.reason == "preemption":
            history.evictions += 1
        else:
            history.continuations += 1
        if eviction.captured_at is not None:
            history.capture_s = eviction.captured_at - eviction.asked_at
        if eviction.answered_at is not None:
            history.save_s = eviction.answered_at - eviction.asked_at
        elif eviction.flushing:
            # A paced flush says nothing of a save's time, so the attempt's own figure is kept.
            history.save_s = eviction.save_s or history.save_s
        if eviction.answered_at is not None or eviction.flushing:
            history.misses = max(0, history.misses - 1)
        elif eviction.answer in ("pending", "failed") and eviction.farewell:
            history.misses += 1
        if eviction.ask is None:
            history.note = f"moorage: restart {job.restarts}; the last attempt was {story}"
        watched_s = _RELEASE_WITHIN_S + (longest_flush_s(survey) if eviction.flushing else 0)
        self._releases[job.id] = Release(eviction.restarts, survey.now + watched_s)

    def _unmark(self, eviction: Eviction, why: str) -> None:
        del self._all[eviction.job]
        audit.record(
            "unmark",
            why,
            job=eviction.job,
            restarts=eviction.restarts,
            uid=self._journal.owner(eviction.job),
            reason=eviction.reason,
        )

    def _withdraw(self, eviction: Eviction, why: str) -> None:
        self._unmark(eviction, why)
        self._journal.record(eviction.job, f"no longer to be stopped {eviction.cause}")
        if eviction.ask in ("signal", "command"):
            # If it exits all the same, its exit guard requeues it.
            until = eviction.deadline + self._lease_s
            note = "requeued, because it exited after it had been asked to save"
            self._releases[eviction.job] = Release(eviction.restarts, until, note)

    def _signal(self, survey: Survey, eviction: Eviction) -> None:
        due = eviction.ask in ("signal", "command") and eviction.stage == "marked"
        if not due or eviction.signalled:
            return
        # Not before the exit guards are armed.
        if not survey.reports.has_arrived(eviction.parts, eviction.restarts, eviction.notice):
            return
        try:
            if eviction.ask == "signal":
                self._changes.signal(eviction)
            eviction.signalled = True
            self._journal.save()
            text = explain.notice(eviction)
            self._changes.tell(eviction.job, min(eviction.parts), text, "it is asked to save")
        except SlurmError as error:
            log.warning("job %s: %s", eviction.job, error)


def _lost_node_s(eviction: Eviction, priced: Price, now: float) -> float:
    if eviction.answer == "declared":
        return priced.nodes * priced.share * max(0, now - (eviction.answered_at or now))
    return 0 if eviction.answer in ("stopped", "captured") else priced.kill_loss


def _mark(eviction: Eviction, raw_id: int) -> Mark:
    return Mark(
        job=eviction.job,
        raw_id=raw_id,
        restarts=eviction.restarts,
        notice=eviction.notice,
        reason=eviction.reason,
        ask=eviction.ask,
        signal=eviction.signal,
        deadline=eviction.deadline,
        expires_at=eviction.expires_at,
        wait=eviction.wait,
        fallback="cancel" if eviction.cancel else "requeue",
        text=explain.notice(eviction),
        finished=eviction.answer == "finished",
        farewell=eviction.farewell and f"moorage: {eviction.farewell}",
        evicted=eviction.stage == "evicted",
        flush_behind=eviction.flush_behind,
    )
