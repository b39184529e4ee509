"""The jobs on this node, as the SPANK plugin recorded them and the planner marked them."""

import time
from collections.abc import Sequence
from pathlib import Path

from moorage.daemons.node import processes
from moorage.daemons.node.flushers import Flushers
from moorage.daemons.node.folder import Attempt, JobFolder, Step, attempts_in
from moorage.daemons.node.job import LocalJob
from moorage.protocol.cluster import JobReport, Mark
from moorage.protocol.packets import Peer

# A job may start another step on this node, and a guard may still want its mark.
_KEEP_IDLE_S = 120


class Jobs:
    def __init__(self, jobs_dir: Path, slurmd_uid: int, flushers: Flushers) -> None:
        self._flushers = flushers
        self._jobs_dir = jobs_dir
        self._slurmd_uid = slurmd_uid
        self._jobs: dict[Attempt, LocalJob] = {}

    @property
    def marked(self) -> bool:
        return any(job.marked for job in self._jobs.values())

    @property
    def running(self) -> set[Attempt]:
        return {attempt for attempt, job in self._jobs.items() if job.steps}

    @property
    def held(self) -> set[Attempt]:
        return {attempt for attempt, job in self._jobs.items() if job.is_held}

    def is_asked(self, attempt: Attempt) -> bool:
        return attempt in self._jobs and self._jobs[attempt].is_asked

    def refresh(self) -> None:
        now = time.time()
        for attempt in attempts_in(self._jobs_dir):
            self.get(attempt)
        for attempt, job in list(self._jobs.items()):
            job.refresh(now)
            if now - job.active_at > _KEEP_IDLE_S:
                job.folder.sweep()
                del self._jobs[attempt]

    def get(self, attempt: Attempt) -> LocalJob:
        if attempt not in self._jobs:
            self._jobs[attempt] = LocalJob(attempt, JobFolder(self._jobs_dir, attempt), time.time())
        return self._jobs[attempt]

    def identify(self, peer: Peer) -> tuple[LocalJob, Step] | None:
        """The step that a process belongs to, by the word of the kernel and of Slurm alone.

        Each slurmstepd has a session of its own. A process is in the step if it or an ancestor
        is in that session, which no outsider can join.
        """
        self.refresh()
        steps = {
            processes.session_of(step.pid): (job, step)
            for job in self._jobs.values()
            for step in job.steps.values()
            if peer.uid == step.uid or (peer.uid, peer.pid) == (self._slurmd_uid, step.pid)
        }
        sessions = processes.sessions_above(peer.pid) if steps else ()
        return next((steps[session] for session in sessions if session in steps), None)

    def obey(self, marks: Sequence[Mark]) -> None:
        now = time.time()
        marked = {(m.raw_id, m.restarts): m for m in marks if m.reason != "rehearsal"}
        rehearsed = {(m.raw_id, m.restarts): m for m in marks if m.reason == "rehearsal"}
        # Withdrawals go first, since they name no notice.
        for attempt, job in self._jobs.items():
            if attempt not in marked:
                job.withdraw(now)
            job.rehearse(rehearsed.get(attempt), now)
        for attempt, mark in marked.items():
            self.get(attempt).mark(mark, now)

    def reports(self) -> tuple[JobReport, ...]:
        reports = (
            job.report(self._flushers.may_flush_behind(attempt), self._flushers.flush_of(attempt))
            for attempt, job in self._jobs.items()
        )
        return tuple(filter(None, reports))
