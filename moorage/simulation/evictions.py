"""Who is evicted for an urgent job and what that costs, priced and protected as by the daemon."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moorage.policies.clearing import SAVE
from moorage.policies.cluster import Job, Machine
from moorage.policies.preemption import KILL, Candidate, Option
from moorage.policies.pricing import SaveTerms, Standing, price
from moorage.policies.rights import ANY, VictimRule, why_protected
from moorage.policies.stock import Placed, Span
from moorage.policies.time_limit import stopped_by
from moorage.simulation.nodes import IdleNodes
from moorage.simulation.rivals import AWAIT, Ending, Policy, Situation
from moorage.simulation.scenario import Scenario
from moorage.simulation.workload import Workload

# What becomes of a job that reaches its end during the hand-over.
ENDED = "ended"
# A price is for each node alike, so one node stands for all of a job's.
_ONE_NODE = {0: ("node",)}
# With no OverTimeLimit.
_MACHINE = Machine({})
# The daemon's allowance for planning again after it has waited.
_REPLANNING_S = 5


class Attempt(NamedTuple):
    started_at: float
    ends_at: float
    # When its limit runs out.
    due_at: float
    spans: Sequence[Span]
    # The job's work that earlier attempts left in a checkpoint, and the time to read that.
    kept_s: float
    read_s: float


@dataclass
class Eviction:
    """Its three lengths of time add up to the attempt's."""

    job: int
    action: str
    attempt: Attempt
    # When it stopped working, and when it left its nodes.
    stopped_at: float
    left_at: float
    # The work that it added to its checkpoint, and the work that it must do again.
    kept_s: float
    redone_s: float
    # Reading its last checkpoint, writing this one, and waiting for other victims' writes.
    checkpoint_s: float
    resumed_at: float | None = None


@dataclass(frozen=True)
class Handover:
    urgent: int
    at: float
    # When the victims have left, and when the urgent job starts.
    saved_at: float
    starts_at: float
    idle: int
    evictions: Sequence[Eviction]
    # What Slurm's default order would have done at that moment, if that was asked for.
    instead: Sequence[Eviction] = ()


class Evictor:
    def __init__(self, workload: Workload, scenario: Scenario) -> None:
        self._workload, self._scenario = workload, scenario
        # The daemon's cap on a save's time bounds users' claims, and here the times are known.
        self._terms = SaveTerms(margin=scenario.margin, max_s=math.inf)
        most = sys.maxsize if scenario.max_evictions is None else scenario.max_evictions
        self.rule = VictimRule((ANY,), min_run_s=scenario.min_run_s, max_evictions=most)

    def situation(
        self,
        urgent: int,
        running: Mapping[int, Attempt],
        evicted: Mapping[int, int],
        idle: IdleNodes,
        now: float,
    ) -> Situation | None:
        """None if the jobs that may be victims hold too little."""
        workload, scenario = self._workload, self._scenario
        since = float(workload.submit[urgent])
        jobs = sorted(running)
        columns = (workload.preemptible, workload.size, workload.write_s, workload.has_limit)
        # As in the daemon, a job that started ahead of a waiting urgent job has no minimum run.
        for_latecomers = replace(self.rule, min_run_s=0)
        budget_s = max(0, math.floor(since + scenario.deadline_s - scenario.clearing_s - now))
        placed, candidates, ending = [], [], []
        for job, preemptible, size, write_s, has_limit in zip(
            jobs, *(column[jobs].tolist() for column in columns), strict=True
        ):
            attempt = running[job]
            # The policies read a start at 0 as none, so the clock is moved on.
            seen = Job(
                str(job),
                parts=_ONE_NODE,
                started_at=attempt.started_at + 1,
                ends_at=attempt.due_at + 1,
                time_limit_s=attempt.due_at - attempt.started_at if has_limit else None,
            )
            gone_at = stopped_by(seen, _MACHINE)
            if gone_at and (wait_s := math.floor(gone_at - now - 1)) <= budget_s:
                ending.append(Ending(wait_s, seen.id, size))
            rule = for_latecomers if attempt.started_at > since else self.rule
            if not preemptible or why_protected(seen, evicted.get(job, 0), rule, now + 1):
                continue
            kept_s = self._saved_unasked_s(attempt, write_s, now)
            durable_at = attempt.started_at + attempt.read_s + kept_s + 1 if kept_s else None
            standing = Standing(write_s > 0, durable_at, write_s or None)
            each = price(seen, standing, self._terms, now + 1)
            options: tuple[Option, ...] = ()
            if each.save_s is not None and each.save_loss is not None:
                options = (Option(SAVE, each.save_s, size * each.save_loss),)
            candidates.append(Candidate(seen.id, size, size * each.kill_loss, options))
            placed.append(Placed(seen.id, attempt.started_at, attempt.spans))
        size = int(workload.size[urgent])
        if sum(job.nodes for job in candidates) < size - idle.count:
            return None
        costs = scenario.costs
        each_takes = costs.node_gb_per_s / workload.per_node / costs.total_gb_per_s
        return Situation(
            size=size,
            need=size - idle.count,
            idle=tuple(idle.spans),
            placed=placed,
            candidates=candidates,
            ending=sorted(ending),
            budget_s=budget_s,
            delay_price=scenario.delay_price * workload.per_node,
            bandwidth={job.id: min(1, job.nodes * each_takes) for job in candidates},
        )

    def evict(
        self, policy: Policy, situation: Situation, running: Mapping[int, Attempt], now: float
    ) -> tuple[float, list[Eviction]]:
        """When the victims have left, and what becomes of each.

        All are told once the awaited jobs have ended, or when they need the time that is left.
        Those that save stop working, and the rest work on in vain: they are requeued together.
        """
        assert policy.choose is not None
        plan = policy.choose(situation if policy.checkpoints else situation.without_checkpoints())
        awaited = (running[int(v.id)].ends_at for v in plan.victims if v.action == AWAIT)
        ended_at = max(awaited, default=now)
        savers = {victim.id for victim in plan.victims if victim.action == SAVE}
        allowed_s = sum(job.options[0].seconds for job in situation.candidates if job.id in savers)
        told_at = min(ended_at, now + max(0, plan.seconds - allowed_s - _REPLANNING_S))
        writers = [job for job in map(int, savers) if running[job].ends_at > told_at]
        left_at = max(ended_at, told_at + self._saving_s(sorted(writers)))
        evictions = []
        for victim in plan.victims:
            job = int(victim.id)
            attempt, action = running[job], victim.action
            stops_at = min(told_at if action == SAVE else left_at, attempt.ends_at)
            read_s = min(attempt.read_s, stops_at - attempt.started_at)
            kept_s = worked_s = stops_at - attempt.started_at - read_s
            if stops_at == attempt.ends_at:
                action = ENDED
            elif action == KILL:
                kept_s = self._saved_unasked_s(attempt, self._workload.write_s[job], left_at)
            ends_at = stops_at if action == ENDED else left_at
            checkpoint_s = read_s + ends_at - stops_at
            evictions.append(
                Eviction(
                    job, action, attempt, stops_at, ends_at, kept_s, worked_s - kept_s, checkpoint_s
                )
            )
        return left_at, evictions

    def _saving_s(self, savers: list[int]) -> float:
        """Plans add the saves' times up. In fact they overlap, as far as the file system allows."""
        together_s = (
            self._workload.checkpoint_gb[savers].sum() / self._scenario.costs.total_gb_per_s
        )
        return float(max(math.ceil(together_s), self._workload.write_s[savers].max(initial=0)))

    def _saved_unasked_s(self, attempt: Attempt, write_s: float, now: float) -> float:
        """The work in the attempt's last periodic checkpoint, whose cost is in the run time."""
        every_s = self._scenario.saves_every_s
        if not every_s or not write_s:
            return 0
        return max(0, now - attempt.started_at - attempt.read_s) // every_s * every_s
