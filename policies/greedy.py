"""The planner's rivals: the best checkpoints for given victims, and a greedy choice of both."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from moorage.policies.preemption import KILL, Candidate, Option, Plan, Victim

# The knapsack counts time in at most this many steps, with each save rounded up.
_MOST_STEPS = 10_000
# What using the whole deadline is charged, as shares of what only killing would lose.
_PRICES = (0, 0.01, 0.1, 0.3, 1)
_FINISHES = 3


def best_saves(victims: Sequence[Candidate], deadline_s: int) -> Plan:
    """Evicts them all, and lets those save that bring the loss lowest within the deadline."""
    offers = [
        [Option(KILL, 0, job.kill_loss), *(o for o in job.options if o.seconds <= deadline_s)]
        for job in victims
    ]
    actions = [min(offered, key=lambda option: option.loss) for offered in offers]
    if sum(action.seconds for action in actions) > deadline_s:
        actions = _knapsack(offers, deadline_s)
    return Plan(
        math.fsum(action.loss for action in actions),
        sum(action.seconds for action in actions),
        tuple(Victim(job.id, action.name) for job, action in zip(victims, actions, strict=True)),
    )


def _knapsack(offers: Sequence[Sequence[Option]], deadline_s: int) -> list[Option]:
    step_s = -(-deadline_s // _MOST_STEPS)
    steps = deadline_s // step_s
    least = np.zeros(steps + 1)
    picks = np.zeros((len(offers), steps + 1), dtype=np.uint8)
    for pick, (kill, *saves) in zip(picks, offers, strict=True):
        before, least = least, least + kill.loss
        for number, save in enumerate(saves, 1):
            takes = -(-save.seconds // step_s)
            saving = before[: steps + 1 - takes] + save.loss
            pick[takes:][saving < least[takes:]] = number
            np.minimum(least[takes:], saving, out=least[takes:])
    actions = []
    for pick, offered in zip(picks[::-1], reversed(offers), strict=True):
        actions.append(offered[pick[steps]])
        steps -= -(-actions[-1].seconds // step_s)
    return actions[::-1]


def greedy_plan(candidates: Sequence[Candidate], need: int, deadline_s: int) -> Plan | None:
    """Takes the jobs that are cheapest for each node, under several prices for time.

    It tries several last victims, drops those that prove needless, and then uses the time best.
    """
    if need <= 0:
        return Plan(0, 0, ())
    jobs = [job for job in candidates if job.nodes > 0]
    if sum(job.nodes for job in jobs) < need:
        return None
    kills = [job.kill_loss for job in jobs]
    teams = list(_teams(jobs, kills, need))
    if any(job.options for job in jobs):
        second = sum(kills[at] for at in teams[0]) / max(1, deadline_s)
        for price in _PRICES:
            costs = [_cost(job, price * second, deadline_s) for job in jobs]
            teams += _teams(jobs, costs, need)
    plans = (best_saves([jobs[at] for at in team], deadline_s) for team in dict.fromkeys(teams))
    return min(plans, key=lambda plan: (plan.loss, len(plan.victims)))


def _cost(job: Candidate, price: float, deadline_s: int) -> float:
    saves = (o.loss + price * o.seconds for o in job.options if o.seconds <= deadline_s)
    return min(job.kill_loss, min(saves, default=math.inf))


def _teams(
    jobs: Sequence[Candidate], costs: Sequence[float], need: int
) -> Iterator[tuple[int, ...]]:
    """The cheapest few sets of victims, cheapest first."""
    taken: list[int] = []
    finishes = []
    held, spent = 0, 0.0
    for at in sorted(range(len(jobs)), key=lambda at: costs[at] / jobs[at].nodes):
        if held + jobs[at].nodes >= need:
            # It would finish the set; but smaller jobs further on may do that for less.
            finishes.append((spent + costs[at], len(taken), at))
        else:
            taken.append(at)
            held, spent = held + jobs[at].nodes, spent + costs[at]
    for _, count, last in sorted(finishes)[:_FINISHES]:
        team = {*taken[:count], last}
        spare = sum(jobs[at].nodes for at in team) - need
        for at in sorted(team, key=lambda at: (-costs[at], at)):
            if jobs[at].nodes <= spare:
                spare -= jobs[at].nodes
                team.remove(at)
        yield tuple(sorted(team))
