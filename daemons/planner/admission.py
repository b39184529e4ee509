"""Decides, for each pending urgent job, whether a hand-over begins, and records why not."""

import contextlib

from moorage.daemons.planner import explain
from moorage.daemons.planner.handovers import MAX_FAILED_HANDOVERS, Handovers
from moorage.daemons.planner.state import Journal
from moorage.daemons.planner.survey import Survey
from moorage.policies.clearing import Shortfall
from moorage.policies.cluster import Job
from moorage.policies.usability import why_blocked, why_unplannable
from moorage.slurm.actions import Actions
from moorage.slurm.commands import SlurmError
from moorage.slurm.queries import Queries
from moorage.units import format_time

RETRY_S = 2
CANNOT = "its deadline cannot be met as things stand"


class Admission:
    def __init__(
        self, journal: Journal, queries: Queries, actions: Actions, handovers: Handovers
    ) -> None:
        self._journal, self._queries, self._actions = journal, queries, actions
        self._handovers = handovers
        self._retry_at: dict[str, float] = {}

    def waiting(self, survey: Survey) -> list[Job]:
        """The urgent jobs without a hand-over, earliest deadline first."""
        jobs = [
            job
            for job in survey.jobs.values()
            if job.request.urgent_s is not None
            and job.state == "PENDING"
            and job.id not in survey.state.handovers
        ]
        return sorted(jobs, key=survey.deadline_of)

    def due(self, survey: Survey) -> list[Job]:
        self._retry_at = {job: at for job, at in self._retry_at.items() if at > survey.now}
        return [job for job in self.waiting(survey) if job.id not in self._retry_at]

    def consider(self, survey: Survey, job: Job) -> bool:
        """Whether a hand-over was begun."""
        self._retry_at[job.id] = survey.now + RETRY_S
        history = self._journal.history(job)
        mode = survey.config.preemption.mode
        if mode == "off":
            return self._wait(job, "urgent jobs are switched off at this site")
        if blocked := why_blocked(job, survey.now):
            return self._wait(job, f"it cannot start yet, so nobody is evicted: {blocked}")
        if job.reservation:
            return self._wait(job, "it is in a reservation, so it is left to Slurm")
        if history.failed_handovers >= MAX_FAILED_HANDOVERS:
            return self._wait(job, f"{CANNOT}: evicting did not start it, so it is left to Slurm")
        demand = self._queries.demand(job)
        if refusal := survey.why_not_urgent(job, demand.nodes):
            return self._wait(job, f"it may not preempt: {refusal}")
        licenses = self._queries.free_licenses() if demand.licenses else {}
        if obstacle := why_unplannable(demand, licenses):
            return self._wait(job, f"{CANNOT}: {obstacle}")
        deadline = survey.deadline_of(job)
        clearing = survey.clear(demand, self._queries.machine(), deadline)
        if isinstance(clearing, Shortfall):
            return self._wait(job, f"{CANNOT}: {explain.shortfall(survey, clearing)}")
        if mode == "observe":
            # Once, because the plan drifts as the running jobs age.
            if not history.verdict.startswith("observe"):
                self._wait(job, f"observe mode, so nothing is done; plan: {explain.plan(clearing)}")
            return False
        if clearing.victims and deadline - survey.now < survey.clearing_s:
            self._wait(
                job,
                f"its deadline cannot be promised: victims may take "
                f"{format_time(survey.clearing_s)} to clear, so they get no time to save",
            )
        history.verdict = ""
        self._handovers.begin(survey, job, demand, clearing)
        return True

    def _wait(self, job: Job, verdict: str) -> bool:
        history = self._journal.history(job)
        if verdict != history.verdict:
            history.verdict = verdict
            self._journal.record(job.id, verdict)
            if not job.batch:
                # Someone is waiting at a terminal.
                with contextlib.suppress(SlurmError):
                    self._actions.tell(min(job.parts), f"moorage: job {job.id}: {verdict}")
        return False
