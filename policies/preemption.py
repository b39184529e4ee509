"""Which jobs to kill or checkpoint to free enough nodes, with the least loss, for every deadline.

An exact dynamic program, after CoSim. Each job is left, killed or given one checkpoint option; the
options share a file system, so their seconds add up. Jobs are taken one at a time, and only the
partial plans that can still lead to a best plan are kept, so the cost follows their number rather
than the size of the deadline or of the machine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moorage.errors import MoorageError
from moorage.policies.frontier import Ints, Losses, undominated

KILL = "kill"

# Partial plans weighed for one job (about 150 bytes each while they are sorted), and for all jobs
# (4 bytes each at most, and the time): together under 1 GB.
_MOST_AT_ONCE = 3_000_000
_MOST_IN_ALL = 100_000_000
# Sums of losses, and seconds times a count of partial plans, must fit in 64 bits.
_MOST_LOSS = 2**62
_MOST_COUNT = 2**40
# The lower bound is computed in floating point; shaving it keeps rounding from cutting a best plan.
_BOUND_SHARE = 1 - 1e-9


@dataclass(frozen=True)
class Option:
    """One way to checkpoint a job: how long it takes, and the work that is lost all the same."""

    name: str
    seconds: int
    loss: float


@dataclass(frozen=True)
class Candidate:
    """A running job that may be preempted. No number is negative."""

    id: str
    nodes: int
    kill_loss: float
    options: tuple[Option, ...] = ()


@dataclass(frozen=True)
class Victim:
    id: str
    action: str  # KILL or an option's name


@dataclass(frozen=True)
class Plan:
    loss: float
    seconds: int
    victims: tuple[Victim, ...]


@dataclass(frozen=True)
class _Job:
    """A candidate with the actions worth taking, quickest first, so that the last is cheapest."""

    position: int
    nodes: int
    actions: tuple[Option, ...]
    victims: tuple[Victim, ...]  # one for each action


def cheapest_plans(candidates: Sequence[Candidate], need: int, deadline_s: int) -> Sequence[Plan]:
    """One plan wherever the least loss drops as the deadline grows from 0 to `deadline_s`.

    They come quickest first, so the last is the answer for `deadline_s`; there are none if `need`
    nodes cannot be freed. No plan has a victim that it could do without, and victims are in the
    candidates' order. Raises MoorageError for a problem too large for bounded memory.
    """
    if need <= 0:
        return (Plan(0, 0, ()),)
    jobs = [
        _job(position, candidate, need, deadline_s)
        for position, candidate in enumerate(candidates)
        if candidate.nodes > 0
    ]
    if deadline_s < 0 or sum(job.nodes for job in jobs) < need:
        return ()
    deadline_s = min(deadline_s, sum(job.actions[-1].seconds for job in jobs))
    if max(need, deadline_s) > _MOST_COUNT or sum(job.actions[0].loss for job in jobs) > _MOST_LOSS:
        raise MoorageError("the nodes, seconds or losses are too large to add up; use larger units")
    # Cheap nodes first: good plans then turn up early, and bound all the rest.
    jobs.sort(key=lambda job: (job.actions[0].loss / job.nodes, -job.nodes))

    plans: list[Plan] = []
    for chosen in _search(jobs, need, deadline_s):
        plan = _plan(chosen, need)
        # Fractions added in another order can differ in the last place; that is no drop.
        if not plans or plan.loss < plans[-1].loss:
            plans.append(plan)
    return tuple(plans)


def _job(position: int, candidate: Candidate, need: int, deadline_s: int) -> _Job:
    # Kill comes last, so that a checkpoint which is as quick and as cheap is preferred.
    offered = (*candidate.options, Option(KILL, 0, candidate.kill_loss))
    actions: list[Option] = []
    for action in sorted(offered, key=lambda action: (action.seconds, action.loss)):
        if not actions or (action.seconds <= deadline_s and action.loss < actions[-1].loss):
            actions.append(action)
    victims = tuple(Victim(candidate.id, action.name) for action in actions)
    return _Job(position, min(candidate.nodes, need), tuple(actions), victims)


def _search(jobs: Sequence[_Job], need: int, deadline_s: int) -> list[list[tuple[_Job, int]]]:
    """The jobs and the numbers of their actions in each best plan, quickest plan first."""
    whole = all(float(action.loss).is_integer() for job in jobs for action in job.actions)
    loss_type = np.int64 if whole else np.float64
    floor = _Floor(jobs)
    short: Ints = np.array([need], dtype=np.int64)  # nodes still to free
    seconds: Ints = np.zeros(1, dtype=np.int64)
    loss: Losses = np.zeros(1, dtype=loss_type)
    trail = []
    weighed = 0
    for index, job in enumerate(jobs):
        before = len(short)
        at_once = before * (len(job.actions) + 1)
        weighed += at_once
        if at_once > _MOST_AT_ONCE or weighed > _MOST_IN_ALL:
            raise MoorageError(
                f"too many ways to free {need:,} nodes from {len(jobs):,} jobs within "
                f"{deadline_s:,} s to weigh them all; try a shorter deadline or fewer jobs"
            )
        finished = short == 0
        best_seconds, best_loss = seconds[finished][::-1], loss[finished][::-1]

        # Row 0 leaves the job alone, and each further row takes one action.
        short = np.concatenate([short, *[np.maximum(short - job.nodes, 0)] * len(job.actions)])
        seconds = np.concatenate([seconds, *(seconds + a.seconds for a in job.actions)])
        loss = np.concatenate([loss, *(loss + loss_type(a.loss) for a in job.actions)])

        at_least = loss + floor.after(index, short)
        hopeful = (seconds <= deadline_s) & np.isfinite(at_least)
        if len(best_loss):
            to_beat = np.concatenate([[np.inf], best_loss])
            hopeful &= (
                at_least * _BOUND_SHARE <= to_beat[best_seconds.searchsorted(seconds, "right")]
            )
        kept = np.flatnonzero(hopeful)
        kept = kept[undominated(short[kept], seconds[kept], loss[kept])]
        short, seconds, loss = short[kept], seconds[kept], loss[kept]
        trail.append((job, before, kept.astype(np.int32)))

    at = np.flatnonzero(short == 0)[::-1]
    chosen: list[list[tuple[_Job, int]]] = [[] for _ in at]
    for job, before, origin in reversed(trail):
        row, at = np.divmod(origin[at], before)
        taken = np.flatnonzero(row)
        for plan, action in zip(taken.tolist(), row[taken].tolist(), strict=True):
            chosen[plan].append((job, action - 1))
    return chosen


class _Floor:
    """A lower bound on the loss of freeing more nodes: as if time were free and jobs divisible."""

    def __init__(self, jobs: Sequence[_Job]) -> None:
        nodes = np.array([job.nodes for job in jobs], dtype=np.float64)
        loss = np.array([job.actions[-1].loss for job in jobs], dtype=np.float64)
        self._index = np.argsort(loss / nodes, kind="stable")
        self._nodes, self._loss = nodes[self._index], loss[self._index]

    def after(self, index: int, short: Ints) -> Losses:
        """Using only the jobs after `index`; infinite where they hold too few nodes."""
        later = self._index > index
        nodes = np.concatenate([[0], self._nodes[later].cumsum()])
        loss = np.concatenate([[0], self._loss[later].cumsum()])
        return np.asarray(np.interp(short, nodes, loss, right=np.inf))


def _plan(chosen: Sequence[tuple[_Job, int]], need: int) -> Plan:
    # A victim that costs nothing can be in a best plan without being needed.
    spare = sum(job.nodes for job, _ in chosen) - need
    needed = []
    for job, action in chosen:
        if job.nodes <= spare:
            spare -= job.nodes
        else:
            needed.append((job, action))
    needed.sort(key=lambda pair: pair[0].position)
    actions = [job.actions[action] for job, action in needed]
    whole = all(float(action.loss).is_integer() for action in actions)
    return Plan(
        loss=sum(int(a.loss) for a in actions) if whole else math.fsum(a.loss for a in actions),
        seconds=sum(action.seconds for action in actions),
        victims=tuple(job.victims[action] for job, action in needed),
    )
