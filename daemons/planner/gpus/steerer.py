"""Learns from the nodes' measurements, and carries the steering policy out on Slurm.

A job is placed by reserving a node for it for a moment, and deferred by its start time. Both expire
by themselves, so nothing here needs to outlive the planner.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moorage.daemons import audit
from moorage.daemons.planner.changes import Changes
from moorage.daemons.planner.gpus import board, explain
from moorage.daemons.planner.gpus.knowledge import Knowledge, Meeting, kind_of
from moorage.daemons.planner.gpus.layout import layout_of
from moorage.daemons.planner.gpus.queue import Queue
from moorage.daemons.planner.state import History, Journal
from moorage.daemons.planner.survey import Survey
from moorage.policies.cluster import Job, Machine, Node
from moorage.policies.gpus.steering import Deferral, Placement, Steering, Terms, steer
from moorage.policies.usability import why_blocked
from moorage.protocol.cluster import GpuReport
from moorage.slurm.actions import PLACEMENT_PREFIX
from moorage.slurm.commands import SlurmError
from moorage.slurm.queries import Queries

# Slurm schedules at least every 3 s once it has been told of a change.
_PLACEMENT_S = 15
# How long a placement waits for the last tenant's epilog.
_LONGEST_PLACEMENT_S = 120
_PLACEMENT_POLL_S = 0.5
# A job that did not start where it was placed is left to Slurm, and so are those behind it.
_SETBACK_S = 600
_MACHINE_S = 300
_RELEASES_A_STEP = 32

Reports = Mapping[str, Sequence[GpuReport]]


@dataclass
class _Placed:
    # The job or its array, as it waited.
    source: str
    node: str
    began_at: float
    until: float


class Steerer:
    def __init__(self, journal: Journal, queries: Queries, changes: Changes, folder: Path) -> None:
        self._journal, self._queries, self._changes = journal, queries, changes
        self._knowledge, self._queue = Knowledge(folder), Queue(queries)
        self._placed: dict[str, _Placed] = {}
        self._setbacks: dict[str, float] = {}
        self._released: set[str] = set()
        self._nodes: Mapping[str, Node] = {}
        self._partitions: set[str] = set()
        self._machine_at = -math.inf
        self._has_looked_for_strays = False
        self.next_look_at: float | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._placed)

    def step(self, survey: Survey, reports: Reports) -> None:
        self.next_look_at = None
        shares = [job for job in survey.jobs.values() if job.request.share]
        if not shares and not self._placed:
            return
        if survey.now > self._machine_at + _MACHINE_S:
            self._read_machine(survey)
        mode = survey.config.pairing.mode
        # A hand-over cannot reserve a node that a placement has.
        stands_aside = mode != "enforce" or any(map(self._is_urgent_here, survey.jobs.values()))
        self._settle(survey, reports, stands_aside)
        steering = Steering()
        if mode != "off":
            runs = {raw: job for job in shares for raw in job.parts}
            self._knowledge.add(self._measurements(runs, survey, reports), runs)
            jobs = self._queue.jobs(survey, self._partitions)
            steering = self._decide(survey, reports, jobs)
        if mode == "observe":
            self._observe(survey, steering)
        elif mode == "enforce":
            self._act(survey, Steering() if stands_aside else steering)
        if self._placed or (mode != "off" and self._queue.has_more_to_read):
            self.next_look_at = time.time() + _PLACEMENT_POLL_S

    def _is_urgent_here(self, job: Job) -> bool:
        is_urgent = job.request.urgent_s is not None and job.state == "PENDING"
        is_here = not self._partitions.isdisjoint(job.partitions)
        return is_urgent and is_here and why_blocked(job, time.time()) is None

    def _read_machine(self, survey: Survey, leaving: Sequence[Job] = ()) -> Machine:
        # Only the leavers' holdings are wanted, and those are read where a node has several jobs.
        nodes = {node for job in leaving for node in job.nodes}
        machine = self._queries.machine([j for j in survey.jobs.values() if j.nodes & nodes])
        self._nodes, self._machine_at = board.nodes_of(machine, survey.config), survey.now
        self._partitions = {
            name
            for name, partition in machine.partitions.items()
            if any(node.name in self._nodes for node in partition.nodes)
        }
        if not self._has_looked_for_strays:
            self._has_looked_for_strays = True
            for name in (each.name for each in machine.reservations):
                if name.startswith(PLACEMENT_PREFIX):
                    self._placed[name.removeprefix(PLACEMENT_PREFIX)] = _Placed("", "", 0, 0)
        return machine

    def _measurements(
        self, jobs: Mapping[int, Job], survey: Survey, reports: Reports
    ) -> Iterator[tuple[Meeting, str, str, str, float]]:
        for name in reports.keys() & self._nodes.keys():
            layout = dict(enumerate(layout_of(self._nodes[name], survey.config)))
            for gpu in (gpu for gpu in reports[name] if layout.get(gpu.index)):
                model = layout[gpu.index]
                assert model
                for tenant in (each for each in gpu.tenants if each.raw_id in jobs):
                    for other, speed in tenant.speeds:
                        if other in jobs:
                            kinds = kind_of(jobs[tenant.raw_id]), kind_of(jobs[other])
                            yield (tenant.raw_id, tenant.restarts, other), model.type, *kinds, speed

    def _settle(self, survey: Survey, reports: Reports, closes_all: bool) -> None:
        leaving = board.leavers(reports).keys() | {
            node for job in survey.jobs.values() if job.state == "COMPLETING" for node in job.nodes
        }
        self._setbacks = {job: at for job, at in self._setbacks.items() if at > survey.now}
        for name, placed in list(self._placed.items()):
            # squeue folds a waiting element back into its array's row.
            job = survey.jobs.get(name) or self._queries.job(name)
            waits = job is not None and job.state == "PENDING"
            if waits and not closes_all and survey.now < placed.began_at + _LONGEST_PLACEMENT_S:
                if placed.node in leaving and survey.now > placed.until - _PLACEMENT_S * 2 / 3:
                    self._changes.renew_placement(name, _PLACEMENT_S)
                    placed.until = survey.now + _PLACEMENT_S
                if survey.now < placed.until:
                    continue
            if waits and not closes_all and placed.source:
                self._journal.record(name, f"it did not start on {placed.node}, so Slurm places it")
                self._setbacks |= dict.fromkeys((name, placed.source), survey.now + _SETBACK_S)
            self._close(
                name, attached=job is not None and job.reservation.startswith(PLACEMENT_PREFIX)
            )

    def _close(self, job: str, attached: bool) -> None:
        try:
            self._changes.end_placement(job, attached)
        except SlurmError:
            # It is tried again until the reservation has expired.
            if time.time() < self._placed[job].until:
                return
        del self._placed[job]

    def _decide(self, survey: Survey, reports: Reports, jobs: list[Job]) -> Steering:
        jobs = jobs[: next((i for i, j in enumerate(jobs) if j.id in self._setbacks), len(jobs))]
        closed = {placed.node for placed in self._placed.values()}
        least = min((job.request.share.shards for job in jobs if job.request.share), default=0)
        if not jobs or all(
            gpu.free_shards < least for gpu in board.gpus_of(survey, self._nodes, reports, closed)
        ):
            return Steering()
        leavers = board.leavers(reports)
        leaving = {raw for ids in leavers.values() for raw in ids}
        machine = self._read_machine(
            survey, [j for j in survey.jobs.values() if leaving & {*j.parts}]
        )
        gpus = board.gpus_of(survey, self._nodes, reports, closed)
        free = {
            name: board.free_amounts(survey, machine, self._nodes[name], leavers.get(name, ()))
            for name in {gpu.node for gpu in gpus if gpu.free_shards >= least}
        }
        site = survey.config.pairing
        terms = Terms(site.max_passes, site.max_wait, site.slowdown, survey.settings.spreads_shards)
        waiting = self._queue.waiting(survey, jobs, machine, free)
        return steer(gpus, waiting, self._knowledge.models, terms)

    def _observe(self, survey: Survey, steering: Steering) -> None:
        ids = _ids(survey)
        sayings: list[tuple[audit.PlannerAction, int, str]] = [
            *(("place", p.job, explain.placement(p, ids)) for p in steering.placements),
            *(("defer", d.job, explain.deferral(d, ids)) for d in steering.deferrals),
        ]
        for action, raw, text in sayings:
            job = survey.jobs[ids[raw]]
            self._journal.history(job)
            self._journal.record(job.id, f"observe mode, so nothing is done; it would be {text}")
            audit.record(action, text, outcome="observed", fold=True, job=job.id, uid=job.uid)

    def _act(self, survey: Survey, steering: Steering) -> None:
        ids, queue = _ids(survey), self._queue
        for deferral in steering.deferrals:
            with contextlib.suppress(SlurmError):
                self._defer(survey, survey.jobs[ids[deferral.job]], deferral, ids)
        for placement in steering.placements:
            self._place(survey, survey.jobs[ids[placement.job]], placement, ids)
        # Slurm would notice that a start time has come only at its next full pass.
        deferred = {ids[each.job] for each in steering.deferrals}
        self._released &= survey.jobs.keys()
        due = [
            job.id
            for job in survey.jobs.values()
            if job.state == "PENDING" and job.request.share and job.id not in deferred
            if queue.is_held_by_us(job, survey.now) and (job.eligible_at or 0) > survey.now - 30
            if job.id in queue.deferred_until or job.id not in self._released
            # Those that the policy has not seen yet keep their few seconds.
            if not queue.has_more_to_read or queue.has_seen(job)
        ]
        for name in due[:_RELEASES_A_STEP]:
            with contextlib.suppress(SlurmError):
                self._changes.release(name, "steering has no more to say of it", after_s=0)
            self._released.add(name)
            queue.deferred_until.pop(name, None)

    def _defer(self, survey: Survey, job: Job, deferral: Deferral, ids: explain.Ids) -> None:
        queue, poll_s = self._queue, survey.config.planner.poll
        queue.deferred_at.setdefault(job.id, survey.now)
        text = explain.deferral(deferral, ids)
        self._journal.history(job)
        self._journal.record(job.id, text)
        until = survey.now + min(3 * poll_s + 5, deferral.left_s)
        if queue.deferred_until.get(job.id, 0) < min(survey.now + 2 * poll_s, until - 1):
            self._changes.defer(job.id, until - survey.now, text)
            queue.deferred_until[job.id] = until

    def _place(self, survey: Survey, job: Job, placement: Placement, ids: explain.Ids) -> None:
        name, text = job.next_element or job.id, explain.placement(placement, ids)
        if name in self._placed:
            return
        self._journal.state.jobs.setdefault(name, History(job.uid))
        self._placed[name] = _Placed(job.id, placement.node, survey.now, survey.now + _PLACEMENT_S)
        try:
            self._changes.place(name, job.uid, placement.node, _PLACEMENT_S, text)
            if (job.eligible_at or 0) > survey.now:
                self._changes.release(name, "it has been placed", after_s=0)
                self._released.add(name)
                self._queue.deferred_until.pop(name, None)
        except SlurmError:
            # Slurm has just started it, or the node has just been reserved.
            self._placed[name].until = 0
            self._close(name, attached=True)
            return
        self._journal.record(name, text)
        self._queue.passes.update(ids[passed] for passed in placement.passes)


def _ids(survey: Survey) -> dict[int, str]:
    return {raw: job.id for job in survey.jobs.values() if job.request.share for raw in job.parts}
