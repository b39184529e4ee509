"""The jobs that wait for a share, in Slurm's order, and what steering has cost each."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from moorage.daemons.planner.gpus import board
from moorage.daemons.planner.gpus.knowledge import kind_of
from moorage.daemons.planner.survey import Survey
from moorage.policies.cluster import Demand, Job, Machine
from moorage.policies.gpus.steering import Waiting
from moorage.policies.usability import why_blocked
from moorage.slurm.commands import SlurmError
from moorage.slurm.queries import Queries

# job_submit.lua holds a new job for 3 s, and the two clocks may differ a little.
SUBMIT_HOLD_S = 5
# Each is three requests to slurmctld, so they are spread over the planner's steps.
_DEMANDS_A_STEP = 16
_MOST_CONSIDERED = 256


def raw_id(job: Job) -> int:
    return min(job.parts)


class Queue:
    def __init__(self, queries: Queries) -> None:
        self._queries = queries
        self._demands: dict[str, Demand] = {}
        self.passes: Counter[str] = Counter()
        # When each was first deferred, and until when it now is.
        self.deferred_at: dict[str, float] = {}
        self.deferred_until: dict[str, float] = {}
        self._heads: dict[str, str] = {}
        # Those that were seen with a start time which is not ours.
        self._begin_later: set[str] = set()
        self.has_more_to_read = False

    def jobs(self, survey: Survey, partitions: Collection[str]) -> list[Job]:
        """Up to the first that steering can say nothing of, so that such a job is never passed.

        `partitions` are all those that have a node with shards.
        """
        for table in (self._demands, self.passes, self.deferred_at, self.deferred_until):
            for gone in [j for j in table if j not in survey.jobs or survey.jobs[j].nodes]:
                del table[gone]
        # The passes of an array are those of its next element.
        heads = {
            j.id: j.next_element for j in survey.jobs.values() if j.next_element and j.request.share
        }
        for array in heads.keys() & self._heads.keys():
            if heads[array] != self._heads[array]:
                del self.passes[array]
        self._heads = heads
        self._begin_later = {
            job.id
            for job in survey.jobs.values()
            if job.state == "PENDING" and job.request.share and job.eligible_at is not None
            if job.id in self._begin_later or job.eligible_at > survey.now
            if not self.is_held_by_us(job, survey.now)
        }
        eligible = [
            job
            for job in survey.jobs.values()
            if job.state == "PENDING" and not job.reservation
            if any(name in partitions for name in job.partitions) and self._is_due(job, survey.now)
        ]
        eligible.sort(key=lambda job: (-job.priority, raw_id(job)))
        found, to_read, self.has_more_to_read = [], _DEMANDS_A_STEP, False
        for job in eligible[: min(survey.config.pairing.max_passes + 1, _MOST_CONSIDERED)]:
            if not job.request.share or len(job.parts) > 1:
                break
            if job.id not in self._demands:
                self.has_more_to_read, to_read = not to_read, to_read - 1
                if self.has_more_to_read:
                    break
                try:
                    self._demands[job.id] = self._queries.demand(job)
                except SlurmError:
                    # It has just started.
                    continue
            demand = self._demands[job.id]
            if demand.nodes > 1 or demand.exclusive or demand.licenses or demand.shares_with:
                break
            found.append(job)
        return found

    def waiting(
        self,
        survey: Survey,
        jobs: list[Job],
        machine: Machine,
        free: Mapping[str, Mapping[str, int]],
    ) -> list[Waiting]:
        hosts: dict[str, frozenset[str]] = {}
        found = []
        for job in jobs:
            demand, share = replace(self._demands[job.id], waiting_since=None), job.request.share
            assert share
            if (alike := repr(demand)) not in hosts:
                hosts[alike] = board.hosts_for(demand, machine, free, survey.now)
            found.append(
                Waiting(
                    *(raw_id(job), kind_of(job), share.infers, share.shards, hosts[alike]),
                    model=share.model,
                    count=job.elements,
                    passes=self.passes[job.id],
                    deferred_s=survey.now - self.deferred_at.get(job.id, survey.now),
                    work_s=job.time_limit_s,
                )
            )
        return found

    def has_seen(self, job: Job) -> bool:
        return job.id in self._demands

    def is_held_by_us(self, job: Job, now: float) -> bool:
        """An evicted job's start time is the hand-over's, and an owner may set a later one."""
        is_new = job.request.share and not job.restarts and job.id not in self._begin_later
        fresh_until = now + SUBMIT_HOLD_S if is_new else 0
        until = max(fresh_until, self.deferred_until.get(job.id, 0) + 2)
        return job.eligible_at is not None and job.eligible_at <= until

    def _is_due(self, job: Job, now: float) -> bool:
        ours = self.is_held_by_us(job, now)
        return why_blocked(replace(job, eligible_at=None) if ours else job, now) is None
