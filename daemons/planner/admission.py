"""Decides, for each pending urgent job, whether a hand-over begins, and records why not."""

import contextlib
import math
from collections import Counter
from dataclasses import replace

from moorage.daemons.planner import decisions, explain
from moorage.daemons.planner.changes import Changes
from moorage.daemons.planner.handovers import MAX_FAILED_HANDOVERS, Handovers
from moorage.daemons.planner.setbacks import clear_ahead_of_waiters
from moorage.daemons.planner.state import Journal
from moorage.daemons.planner.survey import Survey
from moorage.policies.clearing import Shortfall
from moorage.policies.cluster import Job
from moorage.policies.usability import why_blocked, why_unplannable
from moorage.slurm.commands import SlurmError
from moorage.slurm.queries import Queries
from moorage.units import format_time

CANNOT = "its deadline cannot be met as things stand"

# Planning a job queries Slurm. So a job that must wait is planned less and less often, and only a
# user's first few are planned at all.
_FIRST_RETRY_S = 2
_PLANNED_PER_USER = 8
# The share of its deadline that may pass before a job is seen to be free to go.
_POLL_SHARE = 0.05


class Admission:
    def __init__(
        self, journal: Journal, queries: Queries, changes: Changes, handovers: Handovers
    ) -> None:
        self._journal, self._queries, self._changes = journal, queries, changes
        self._handovers = handovers
        # For each job, when it is next planned and how long it last waited.
        self._retries: dict[str, tuple[float, float]] = {}
        self.next_look_at: float | None = None

    def due(self, survey: Survey) -> list[Job]:
        """The jobs to plan now, earliest deadline first. The others are told why they wait."""
        waiting = [
            job
            for job in survey.jobs.values()
            if job.request.urgent_s is not None
            and job.state == "PENDING"
            and job.id not in survey.state.handovers
        ]
        earlier, self._retries = self._retries, {}
        planned: Counter[int] = Counter()
        due, looks = [], []
        for job in sorted(waiting, key=survey.deadline_of):
            prompt_s = max(_FIRST_RETRY_S, (job.request.urgent_s or 0) * _POLL_SHARE)
            if verdict := self._why_not_planned(survey, job, planned[job.uid]):
                self._wait(job, verdict)
                begins_later = job.eligible_at is not None and job.eligible_at > survey.now
                looks.append(job.eligible_at if begins_later else survey.now + prompt_s)
                continue
            planned[job.uid] += 1
            at, pause_s = earlier.get(job.id, (0, _FIRST_RETRY_S / 2))
            if at <= survey.now:
                due.append(job)
                pause_s = min(2 * pause_s, survey.config.planner.poll)
                in_time = survey.now < survey.deadline_of(job)
                at = survey.now + (min(pause_s, prompt_s) if in_time else pause_s)
            self._retries[job.id] = (at, pause_s)
            looks.append(at)
        # A hand-over that fails at once must not be begun again at once.
        self._retries |= {job: earlier[job] for job in earlier.keys() & survey.state.handovers}
        self.next_look_at = min(filter(None, looks), default=None)
        return due

    def _why_not_planned(self, survey: Survey, job: Job, ahead: int) -> str | None:
        """The reasons that need no query."""
        history, mode = self._journal.history(job), survey.config.preemption.mode
        if mode == "off":
            return "urgent jobs are switched off at this site"
        if mode == "observe" and history.verdict.startswith("observe"):
            # It is planned once, because the plan drifts as the running jobs age.
            return history.verdict
        if blocked := why_blocked(job, survey.now):
            return f"it cannot start yet, so nobody is evicted: {blocked}"
        if job.reservation:
            return "it is in a reservation, so it is left to Slurm"
        if history.failed_handovers >= MAX_FAILED_HANDOVERS:
            return f"{CANNOT}: evicting did not start it, so it is left to Slurm"
        if refusal := survey.why_not_urgent(job, 1):
            return f"it may not preempt: {refusal}"
        if ahead >= _PLANNED_PER_USER:
            return f"it waits behind {_PLANNED_PER_USER} urgent jobs of the same user"
        return None

    def consider(self, survey: Survey, job: Job) -> bool:
        """Whether a hand-over was begun."""
        demand = self._handovers.demand(job)
        licenses = self._queries.free_licenses() if demand.licenses else {}
        if obstacle := why_unplannable(demand, licenses):
            return self._wait(job, f"{CANNOT}: {obstacle}")
        deadline = survey.deadline_of(job)
        most = min(demand.max_nodes or math.inf, max(1, survey.nodes_allowed(job)))
        machine = self._queries.machine(survey.jobs.values())
        clearing, waiters = clear_ahead_of_waiters(
            survey, replace(demand, max_nodes=int(most)), machine, deadline
        )
        nodes = clearing.need if isinstance(clearing, Shortfall) else len(clearing.nodes)
        if refusal := survey.why_not_urgent(job, nodes):
            return self._wait(job, f"it may not preempt: {refusal}")
        if isinstance(clearing, Shortfall):
            return self._wait(job, f"{CANNOT}: {explain.shortfall(survey, clearing)}")
        if survey.config.preemption.mode == "observe":
            decisions.observe_handover(survey, job, clearing)
            plan = explain.plan(clearing)
            return self._wait(job, f"observe mode, so nothing is done; plan: {plan}")
        if clearing.victims and deadline - survey.now < survey.clearing_s:
            self._wait(
                job,
                f"its deadline cannot be promised: victims may take "
                f"{format_time(survey.clearing_s)} to clear, so they get no time to save",
            )
        self._journal.history(job).verdict = ""
        for waiter in waiters:
            self._handovers.give_way(waiter)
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
                    text = f"moorage: job {job.id}: {verdict}"
                    self._changes.tell(job.id, min(job.parts), text, "it must wait")
        return False
