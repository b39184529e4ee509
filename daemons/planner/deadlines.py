"""Counts each urgent job's deadline as met or missed, once, with or without a hand-over."""

from moorage.daemons.planner import metrics
from moorage.daemons.planner.state import Journal
from moorage.daemons.planner.survey import Survey
from moorage.policies.cluster import Job
from moorage.slurm.queries import Queries

# A short job can start and end between two looks, and must then be asked for by its id.
_ASKED_PER_STEP = 4


class Deadlines:
    def __init__(self, journal: Journal, queries: Queries) -> None:
        self._journal, self._queries = journal, queries
        self._waiting: set[str] = set()

    def tally(self, survey: Survey) -> None:
        urgent = {job.id: job for job in survey.jobs.values() if job.request.urgent_s is not None}
        gone = sorted(self._waiting - urgent.keys())[:_ASKED_PER_STEP]
        self._waiting = {job.id for job in urgent.values() if job.state == "PENDING"}
        for job in urgent.values():
            self._count(survey, job)
        for ended in filter(None, map(self._queries.job, gone)):
            self._count(survey, ended)

    def _count(self, survey: Survey, job: Job) -> None:
        if job.eligible_at is None:
            return
        history, deadline = self._journal.history(job), survey.deadline_of(job)
        started_at = job.started_at if job.nodes else None
        if started_at is not None and history.timed != job.restarts:
            history.timed = job.restarts
            metrics.URGENT_WAIT.observe(max(0, started_at - job.eligible_at))
        # Slurm's times are whole seconds. A job that its owner holds is not late.
        overdue = job.state == "PENDING" and not job.held and survey.now >= deadline + 1
        if (started_at is not None or overdue) and history.judged != job.restarts:
            history.judged = job.restarts
            outcome = "met" if started_at is not None and started_at <= deadline else "missed"
            metrics.DEADLINES.labels(outcome, survey.config.preemption.mode).inc()
