"""The policies that a replay can run, by name. Their decisions are in `moorage.policies`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from moorage.policies.greedy import best_saves, greedy_plan
from moorage.policies.preemption import KILL, Candidate, Plan, Victim, best_value, plan_curve
from moorage.policies.stock import Placed, Span, stock_victims

NONE, SLURM, YOUNGEST, MOORAGE = "none", "slurm", "youngest", "moorage"
MOORAGE_KILL, SLURM_CKPT = "moorage-kill", "slurm-ckpt"
# The action for a job that is left to reach its limit.
AWAIT = "await"
# Where delay has a price, at most this many lengths of wait are weighed.
_WAITS = 16


class Ending(NamedTuple):
    """A job that its limit will have ended within the time that the urgent job can wait."""

    wait_s: int
    id: str
    nodes: int


@dataclass(frozen=True)
class Situation:
    """An urgent job that does not fit, and the jobs that may be victims, which hold enough."""

    size: int
    need: int
    idle: Sequence[Span]
    placed: Sequence[Placed]
    candidates: Sequence[Candidate]
    # Soonest first.
    ending: Sequence[Ending]
    budget_s: int
    delay_price: float
    # The share of the file system's bandwidth that each candidate's save takes.
    bandwidth: Mapping[str, float]

    def without_checkpoints(self) -> "Situation":
        return replace(self, candidates=[replace(job, options=()) for job in self.candidates])


@dataclass(frozen=True)
class Policy:
    title: str
    choose: Callable[[Situation], Plan] | None
    checkpoints: bool = False
    # Whether it minds which nodes each job has.
    places: bool = False


def _stock(situation: Situation, youngest_first: bool = False) -> Plan:
    victims = stock_victims(situation.placed, situation.idle, situation.size, youngest_first)
    assert victims is not None
    by_id = {job.id: job for job in situation.candidates}
    return _saves_side_by_side([by_id[job] for job in victims], situation)


def _saves_side_by_side(victims: Sequence[Candidate], situation: Situation) -> Plan:
    """Slurm's victims are many and narrow, so to add their times up would kill most for nothing."""
    shared = [
        replace(
            job,
            options=tuple(
                replace(save, seconds=math.ceil(1000 * save.seconds * situation.bandwidth[job.id]))
                for save in job.options
                if save.seconds <= situation.budget_s
            ),
        )
        for job in victims
    ]
    in_ms = best_saves(shared, 1000 * situation.budget_s)
    savers = {victim.id for victim in in_ms.victims if victim.action != KILL}
    alone_s = (job.options[0].seconds for job in victims if job.id in savers)
    return Plan(in_ms.loss, max([math.ceil(in_ms.seconds / 1000), *alone_s]), in_ms.victims)


def _greedy(situation: Situation) -> Plan:
    def plans(candidates: Sequence[Candidate], need: int) -> Sequence[Plan]:
        plan = greedy_plan(candidates, need, situation.budget_s)
        return [plan] if plan else []

    return _with_waiting(situation, plans)


def _moorage(situation: Situation) -> Plan:
    def plans(candidates: Sequence[Candidate], need: int) -> Sequence[Plan]:
        last_only = not situation.delay_price
        return plan_curve(candidates, need, situation.budget_s, last_only=last_only).plans

    return _with_waiting(situation, plans)


def _with_waiting(
    situation: Situation, plans: Callable[[Sequence[Candidate], int], Sequence[Plan]]
) -> Plan:
    """What `clear` does node by node in the daemon, by counts. A test holds the two together."""
    waits_s = sorted({0, *(job.wait_s for job in situation.ending)}, reverse=True)
    # If delay is free, the longest wait can do all that a shorter one can.
    tried_s = {*waits_s[:: -(-len(waits_s) // _WAITS)], 0} if situation.delay_price else waits_s[:1]
    found = []
    for wait_s in sorted(tried_s):
        ended = {job.id: job for job in situation.ending if job.wait_s <= wait_s}
        staying = {job.id: job for job in situation.candidates if job.id not in ended}
        need = situation.need - sum(job.nodes for job in ended.values())
        for plan in plans(list(staying.values()), need):
            spare = sum(staying[victim.id].nodes for victim in plan.victims) - need
            awaited = []
            for job in reversed(ended.values()):
                if job.nodes <= spare:
                    spare -= job.nodes
                else:
                    awaited.append(job)
            seconds = max([plan.seconds, *(job.wait_s for job in awaited)])
            victims = (*plan.victims, *(Victim(job.id, AWAIT) for job in awaited))
            found.append(Plan(plan.loss, seconds, victims))
    return best_value(found, situation.delay_price)


_youngest = partial(_stock, youngest_first=True)

POLICIES = {
    NONE: Policy("No preemption", None),
    SLURM: Policy("Slurm's default order", _stock, places=True),
    YOUNGEST: Policy("Slurm, youngest first", _youngest, places=True),
    MOORAGE_KILL: Policy("Moorage, no checkpoints", _moorage),
    SLURM_CKPT: Policy("Slurm's default, with checkpoints", _stock, checkpoints=True, places=True),
    "youngest-ckpt": Policy(
        "Youngest first, with checkpoints", _youngest, checkpoints=True, places=True
    ),
    "greedy": Policy("Greedy, with checkpoints", _greedy, checkpoints=True),
    MOORAGE: Policy("Moorage", _moorage, checkpoints=True),
}
