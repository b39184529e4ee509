"""Tells checkpointing jobs of their time limit, and carries across it those that asked."""

from collections.abc import Callable

from moorage.daemons.planner import decisions
from moorage.daemons.planner.evictions import Evictions
from moorage.daemons.planner.state import Eviction, Journal
from moorage.daemons.planner.survey import Survey
from moorage.policies.cluster import Job
from moorage.policies.pricing import time_to_save_s
from moorage.policies.time_limit import REQUEUE_S, notice_at
from moorage.units import format_clock


class Limits:
    def __init__(self, journal: Journal, evictions: Evictions, look: Callable[[], Survey]) -> None:
        self._journal, self._evictions, self._look = journal, evictions, look
        self.next_notice_at: float | None = None

    def wanted(self, survey: Survey) -> set[str]:
        """The jobs whose notice stands; it falls if their limit is raised, or notices stop."""
        return {
            eviction.job
            for eviction in survey.state.evictions.values()
            if eviction.reason == "time-limit"
            and survey.config.time_limit.mode == "enforce"
            and (job := survey.attempt(eviction.job, eviction.restarts))
            and self._journal.history(job).warned == (job.restarts, job.ends_at)
        }

    def forget_warnings(self) -> None:
        """For a change of mode: a notice that was withdrawn, or only observed, is still owed."""
        for history in self._journal.state.jobs.values():
            history.warned = None
        self.next_notice_at = None

    def warn(self, survey: Survey) -> None:
        site = survey.config.time_limit
        coming = []
        for job in survey.jobs.values():
            if site.mode == "off" or job.state != "RUNNING" or job.id in survey.state.evictions:
                continue
            standing = survey.standing(job)
            if not standing.askable and not job.request.continuations:
                continue
            due_at = notice_at(
                job, time_to_save_s(standing, survey.config.saves.terms()), site.lead
            )
            if due_at is not None and due_at > survey.now:
                coming.append(due_at)
            elif due_at is not None:
                self._warn(survey, job, standing.askable)
        self.next_notice_at = min(coming, default=None)

    def carry_over(self, survey: Survey, victims: set[str]) -> None:
        wanted = self.wanted(survey)
        ready = [
            eviction.job
            for eviction in survey.state.evictions.values()
            if eviction.job in (victims if eviction.reason == "preemption" else wanted)
            if self._is_ready(survey, eviction)
        ]
        if ready:
            self._evictions.bid_farewell(survey, ready)
            self._evictions.evict(self._look(), ready)
            self._evictions.observe(self._look())

    def _is_ready(self, survey: Survey, eviction: Eviction) -> bool:
        job = survey.attempt(eviction.job, eviction.restarts)
        # Starting over would only repeat what a job has finished.
        if job is None or eviction.cancel or eviction.answer == "finished":
            return False
        if eviction.reason == "preemption":
            # A victim must not time out while its hand-over waits for others.
            return job.ends_at is not None and survey.now >= job.ends_at - REQUEUE_S
        answered = eviction.ask is not None and not self._evictions.is_saving(job.id)
        return answered or survey.now >= eviction.deadline

    def _warn(self, survey: Survey, job: Job, askable: bool) -> None:
        assert job.ends_at is not None
        site, history = survey.config.time_limit, self._journal.history(job)
        allowed = min(job.request.continuations, site.max_continue)
        continues = job.requeueable and history.continuations < allowed
        told = history.warned == (job.restarts, job.ends_at)
        # A notice that lapsed is given again only if something still hangs on the answer.
        if (told and not (continues and site.mode == "enforce")) or not (askable or continues):
            return
        history.warned = (job.restarts, job.ends_at)
        cause = f"as its time ends at {format_clock(job.ends_at)}"
        if continues:
            cause += f" (continuation {history.continuations + 1} of {allowed})"
        deadline = job.ends_at - (REQUEUE_S if continues else 0)
        if site.mode == "observe":
            self._journal.record(job.id, f"observe mode; would be asked to save {cause}")
            decisions.audit_mark(survey, job, "time-limit", cause, deadline, True, "observed")
            if continues:
                decisions.observe_stop(job, "time-limit", cause)
            return
        self._evictions.open(survey, job, "time-limit", cause, deadline, save=True, wait=continues)
        self._journal.record(job.id, f"{'asked to save' if askable else 'marked'} {cause}")
