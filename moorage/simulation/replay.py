"""Replays a workload under one policy: first come, first served, with EASY backfill."""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, islice

from moorage.policies.backfill import Promise, promise
from moorage.policies.stock import Span
from moorage.simulation.evictions import ENDED, Attempt, Eviction, Evictor, Handover
from moorage.simulation.nodes import IdleNodes, NumberedIdleNodes
from moorage.simulation.rivals import POLICIES, SLURM, Policy
from moorage.simulation.scenario import Scenario
from moorage.simulation.waiting import Queue
from moorage.simulation.workload import Workload

# Events of one moment come in this order.
_END, _HANDED_OVER, _WAKE = range(3)
# Urgent jobs' places in the queue count from here, ahead of all others.
_URGENT_PLACES = -(1 << 40)
# As many of one user's waiting urgent jobs as the daemon plans for.
_PLANNED = 8
_JOBS_A_REPORT = 1024


@dataclass(frozen=True)
class History:
    """What happened to each job of the workload."""

    first_start: list[float]
    last_start: list[float]
    end: list[float]
    wait_s: list[float]
    handovers: list[Handover]
    # Node-seconds in which no job could start on a node, counted apart from all the above.
    taken: float


def replay(
    workload: Workload,
    scenario: Scenario,
    policy: Policy,
    *,
    beside_slurm: bool = False,
    progress: Callable[[float], None] | None = None,
) -> History:
    """`beside_slurm` records at each hand-over whom Slurm's default order would have evicted."""
    return _Replay(workload, scenario, policy, beside_slurm, progress).run()


class _Replay:
    def __init__(
        self,
        workload: Workload,
        scenario: Scenario,
        policy: Policy,
        beside_slurm: bool,
        progress: Callable[[float], None] | None,
    ) -> None:
        self._workload, self._scenario, self._policy = workload, scenario, policy
        self._beside_slurm, self._progress = beside_slurm, progress
        self._evictor = Evictor(workload, scenario)
        # Lists, since numpy is slow at one value at a time.
        self._size: list[int] = workload.size.tolist()
        self._run_s: list[float] = workload.run_s.tolist()
        self._limit_s: list[float] = workload.limit_s.tolist()
        self._urgent: list[bool] = workload.urgent.tolist()
        self._preemptible: list[bool] = workload.preemptible.tolist()
        self._jobs = jobs = len(self._size)

        numbered = policy.places or beside_slurm
        self._idle = (NumberedIdleNodes if numbered else IdleNodes)(workload.capacity)
        self._queue = Queue()
        # A ticket is a place in the queue times the number of jobs, plus the job.
        self._places = count()
        self._ticket = [0] * jobs
        self._urgent_waiting: dict[int, None] = {}
        self._running: dict[int, Attempt] = {}
        self._due: list[tuple[float, int]] = []
        self._events: list[tuple[float, int, int]] = []
        # The first waiting job's ticket and promise, while nothing has changed that promise.
        self._promised: tuple[int, Promise] | None = None
        # An upper bound on what victims could free, which spares most hopeless plans.
        self._evictable = 0
        self._evicted: Counter[int] = Counter()
        self._kept_s: dict[int, float] = {}
        self._last_eviction: dict[int, Eviction] = {}
        self._under_way: dict[int, tuple[Handover, list[Span]]] = {}
        self._wakes_at = -math.inf

        self._queued_at: list[float] = workload.submit.tolist()
        self._first_start, self._last_start = [math.nan] * jobs, [math.nan] * jobs
        self._end, self._wait_s = [math.nan] * jobs, [0.0] * jobs
        self._handovers: list[Handover] = []
        self._started = 0

    def run(self) -> History:
        submit = [*self._workload.submit.tolist(), math.inf]
        events, running, idle = self._events, self._running, self._idle
        capacity, tickets = self._workload.capacity, self._queue.tickets
        arrived, taken, now = 0, 0.0, submit[0]
        while arrived < self._jobs or events:
            before, now = now, submit[arrived]
            if events and events[0][0] < now:
                now = events[0][0]
            taken += (capacity - idle.count) * (now - before)
            while events and events[0][0] == now:
                _, kind, job = heappop(events)
                # An evicted attempt's end is still among the events.
                if kind == _END and job in running and running[job].ends_at == now:
                    idle.give_back(self._stop(job).spans)
                    self._end[job] = now
                elif kind == _HANDED_OVER:
                    self._finish_handover(job, now)
            while submit[arrived] == now:
                job, arrived = arrived, arrived + 1
                # With nobody ahead of it or beside it, a job that fits need not join the queue.
                if tickets or submit[arrived] == now or self._size[job] > idle.count:
                    self._enqueue(job, new_place=True)
                else:
                    self._ticket[job] = self._new_ticket(job)
                    self._start(job, now)
            if tickets:
                self._schedule(now)
        return History(
            self._first_start, self._last_start, self._end, self._wait_s, self._handovers, taken
        )

    def _new_ticket(self, job: int) -> int:
        return (next(self._places) + _URGENT_PLACES * self._urgent[job]) * self._jobs + job

    def _enqueue(self, job: int, new_place: bool) -> None:
        if new_place:
            self._ticket[job] = self._new_ticket(job)
        self._queue.add(self._ticket[job], self._size[job], self._limit_s[job])
        if self._urgent[job]:
            self._urgent_waiting[job] = None

    def _dequeue(self, job: int) -> None:
        self._queue.remove(self._ticket[job], self._size[job], self._limit_s[job])
        self._urgent_waiting.pop(job, None)

    def _schedule(self, now: float) -> None:
        queue, idle, size, jobs = self._queue, self._idle, self._size, self._jobs
        tickets = queue.tickets
        while tickets:
            job = tickets[0] % jobs
            if size[job] <= idle.count:
                self._dequeue(job)
                self._start(job, now)
                self._promised = None
            elif not (tickets[0] < 0 and self._policy.choose and self._serve_an_urgent_job(now)):
                break
        while tickets and queue.sizes[0] <= idle.count:
            if self._promised is None or self._promised[0] != tickets[0]:
                self._promised = tickets[0], promise(size[tickets[0] % jobs], idle.count, self._due)
            kept = self._promised[1]
            if (ticket := queue.first_to_pass(idle.count, kept, now)) is None:
                break
            job = ticket % jobs
            self._dequeue(job)
            self._start(job, now)
            if self._limit_s[job] > kept.at - now:
                self._promised = tickets[0], Promise(kept.at, kept.spare - size[job])

    def _start(self, job: int, now: float) -> None:
        size, kept_s, read_s = self._size[job], 0.0, 0.0
        if job in self._last_eviction:
            self._last_eviction[job].resumed_at = now
            if kept_s := self._kept_s[job]:
                read_s = float(self._workload.write_s[job])
        else:
            self._first_start[job] = now
            self._started += 1
            if self._progress and not self._started % _JOBS_A_REPORT:
                self._progress(self._started / self._jobs)
        ends_at = now + max(0.0, read_s + self._run_s[job] - kept_s)
        due_at = max(ends_at, now + self._limit_s[job])
        self._running[job] = Attempt(now, ends_at, due_at, self._idle.take(size), kept_s, read_s)
        self._last_start[job] = now
        self._wait_s[job] += now - self._queued_at[job]
        if self._preemptible[job]:
            self._evictable += size
        insort(self._due, (due_at, size))
        heappush(self._events, (ends_at, _END, job))

    def _stop(self, job: int) -> Attempt:
        attempt, size = self._running.pop(job), self._size[job]
        del self._due[bisect_left(self._due, (attempt.due_at, size))]
        if self._preemptible[job]:
            self._evictable -= size
        if self._promised and attempt.due_at >= self._promised[1].at:
            self._promised = None
        return attempt

    def _serve_an_urgent_job(self, now: float) -> bool:
        """Starts the first that fits, or for which room can be made."""
        for job in list(islice(self._urgent_waiting, _PLANNED)):
            if self._size[job] > self._idle.count + self._evictable:
                continue
            if self._size[job] <= self._idle.count:
                self._dequeue(job)
                self._start(job, now)
            elif not self._begin_handover(job, now):
                continue
            self._promised = None
            return True
        return False

    def _begin_handover(self, urgent: int, now: float) -> bool:
        evictor, running, idle = self._evictor, self._running, self._idle
        situation = evictor.situation(urgent, running, self._evicted, idle, now)
        if situation is None:
            self._wake_when_a_job_may_be_evicted(now)
            return False
        saved_at, evictions = evictor.evict(self._policy, situation, running, now)
        instead: list[Eviction] = []
        if self._beside_slurm:
            _, instead = evictor.evict(POLICIES[SLURM], situation, running, now)
        starts_at = saved_at + self._scenario.clearing_s
        handover = Handover(urgent, now, saved_at, starts_at, idle.count, evictions, instead)
        self._handovers.append(handover)
        self._dequeue(urgent)
        # A reservation keeps the idle nodes, and then the victims', from backfill.
        reserved = idle.take(idle.count) if idle.count else []
        for eviction in evictions:
            reserved += self._stop(eviction.job).spans
        self._under_way[urgent] = handover, reserved
        for due in self._due_from(handover):
            insort(self._due, due)
        heappush(self._events, (starts_at, _HANDED_OVER, urgent))
        if self._progress:
            self._progress(self._started / self._jobs)
        return True

    def _due_from(self, handover: Handover) -> list[tuple[float, int]]:
        """When the reserved nodes come free: those to spare, and the urgent job's."""
        size = self._size[handover.urgent]
        spare = handover.idle + sum(self._size[each.job] for each in handover.evictions) - size
        ends_at = handover.starts_at + self._limit_s[handover.urgent]
        return [(handover.starts_at, spare), (ends_at, size)]

    def _finish_handover(self, urgent: int, now: float) -> None:
        handover, reserved = self._under_way.pop(urgent)
        for due in self._due_from(handover):
            del self._due[bisect_left(self._due, due)]
        self._idle.give_back(reserved)
        self._start(urgent, now)
        self._promised = None
        for eviction in handover.evictions:
            job = eviction.job
            if eviction.action == ENDED:
                self._end[job] = eviction.left_at
                continue
            self._evicted[job] += 1
            self._preemptible[job] = self._evicted[job] < self._evictor.rule.max_evictions
            self._kept_s[job] = eviction.attempt.kept_s + eviction.kept_s
            self._last_eviction[job] = eviction
            self._queued_at[job] = eviction.left_at
            self._enqueue(job, new_place=self._scenario.requeue_last)

    def _wake_when_a_job_may_be_evicted(self, now: float) -> None:
        # A moment late, so that rounding cannot leave the job protected.
        ripe = (
            each.started_at + self._scenario.min_run_s + 1e-3 for each in self._running.values()
        )
        at = min((at for at in ripe if at > now), default=None)
        if at is not None and at != self._wakes_at and self._scenario.min_run_s:
            self._wakes_at = at
            heappush(self._events, (at, _WAKE, 0))
