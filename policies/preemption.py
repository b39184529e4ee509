"""Which jobs to kill or checkpoint to free enough nodes, with the least loss, for every deadline.

An exact dynamic program, after CoSim. Each job is left, killed or given one checkpoint option; the
options share a file system, so their seconds add up. Jobs are taken one at a time, and only the
partial plans that can still lead to a best plan are kept, so the cost follows their number rather
than the size of the deadline or of the machine.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from moorage.errors import MoorageError
from moorage.policies.frontier import Ints, Losses, Mask, undominated
from moorage.policies.loss_bound import LossBound

KILL = "kill"

# These keep memory under 1 GB and time to a minute or so: the partial plans weighed for one
# job and for all jobs, and the victims of all the plans returned.
_MOST_AT_ONCE = 2_000_000
_MOST_IN_ALL = 40_000_000
_MOST_VICTIMS = 10_000_000
# Sums of losses, and seconds times a count of partial plans, must fit in 64 bits.
_MOST_LOSS = 2**62
_MOST_COUNT = 2**40
# Up to this many partial plans, bounds cost more than they save.
_FEW = 2000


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


_Choice = tuple[_Job, int]  # a job and the number of one of its actions


@dataclass(frozen=True)
class _Found:
    """Finished plans, quickest first, and the way back to their choices."""

    seconds: Ints
    loss: Losses
    # For each job: how many partial plans came in, and the row and column of each that went on.
    trail: Sequence[tuple[int, NDArray[np.int32]]]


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
    # Largest first: few node counts are reachable early on, and bounds on small jobs are tight.
    jobs.sort(key=lambda job: (-job.nodes, job.actions[0].loss))

    plans: list[Plan] = []
    for chosen in _best_choices(jobs, need, deadline_s):
        plan = _plan(chosen, need)
        if not plans or _is_less(plan.loss, plans[-1].loss):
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


def _best_choices(jobs: Sequence[_Job], need: int, deadline_s: int) -> list[list[_Choice]]:
    """The choices in each best plan, quickest plan first."""
    bound: LossBound | None = None

    def promising(done: int, short: Ints, seconds: Ints, loss: Losses) -> Mask | None:
        nonlocal bound
        if len(short) <= _FEW:
            return None
        if bound is None:
            actions = [[(a.seconds, a.loss) for a in job.actions] for job in jobs]
            bound = LossBound([job.nodes for job in jobs], actions, need, deadline_s)
        return bound.promising(done, short, seconds, loss)

    # The first search is exact if its partial plans stay few. If not, it is a rough one, and the
    # second keeps every partial plan that may match what the first found.
    found = _search(jobs, need, deadline_s, promising)
    if bound is not None:
        hopeful = partial(bound.hopeful, bound.ceilings(found.seconds, found.loss))
        found = _search(jobs, need, deadline_s, hopeful)

    at = np.arange(len(found.loss))[::-1]
    chosen: list[list[_Choice]] = [[] for _ in at]
    victims = 0
    for job, (before, origin) in zip(reversed(jobs), reversed(found.trail), strict=True):
        row, at = np.divmod(origin[at], before)
        taken = np.flatnonzero(row)
        victims += len(taken)
        if victims > _MOST_VICTIMS:
            raise _too_large(jobs, need, deadline_s)
        choices = [(job, action) for action in range(len(job.actions))]
        for plan, number in zip(taken.tolist(), row[taken].tolist(), strict=True):
            chosen[plan].append(choices[number - 1])
    return chosen


def _search(
    jobs: Sequence[_Job],
    need: int,
    deadline_s: int,
    select: Callable[[int, Ints, Ints, Losses], Mask | None],
) -> _Found:
    """Decide the jobs in turn, keeping the undominated partial plans that `select` lets by."""
    whole = all(float(action.loss).is_integer() for job in jobs for action in job.actions)
    loss_type = np.int64 if whole else np.float64
    short: Ints = np.array([need], dtype=np.int64)  # nodes still to free
    seconds: Ints = np.zeros(1, dtype=np.int64)
    loss: Losses = np.zeros(1, dtype=loss_type)
    undecided_nodes = sum(job.nodes for job in jobs)
    trail = []
    weighed = 0
    for index, job in enumerate(jobs):
        before = len(short)
        at_once = before * (len(job.actions) + 1)
        weighed += at_once
        if at_once > _MOST_AT_ONCE or weighed > _MOST_IN_ALL:
            raise _too_large(jobs, need, deadline_s)
        undecided_nodes -= job.nodes

        # Row 0 leaves the job alone, and each further row takes one action.
        short = np.concatenate([short, *[np.maximum(short - job.nodes, 0)] * len(job.actions)])
        seconds = np.concatenate([seconds, *(seconds + a.seconds for a in job.actions)])
        loss = np.concatenate([loss, *(loss + loss_type(a.loss) for a in job.actions)])

        kept = np.flatnonzero((seconds <= deadline_s) & (short <= undecided_nodes))
        if (selected := select(index, short[kept], seconds[kept], loss[kept])) is not None:
            kept = kept[selected]
        kept = kept[undominated(short[kept], seconds[kept], loss[kept])]
        short, seconds, loss = short[kept], seconds[kept], loss[kept]
        trail.append((before, kept.astype(np.int32)))
    return _Found(seconds[::-1], loss[::-1], trail)


def _plan(chosen: Sequence[_Choice], need: int) -> Plan:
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


def _is_less(loss: float, than: float) -> bool:
    """By more than rounding: 0.3 is no drop from 0.1 + 0.2, and not worth waiting for."""
    exact = isinstance(loss, int) and isinstance(than, int)
    return loss < than and (exact or not math.isclose(loss, than, rel_tol=1e-12))


def _too_large(jobs: Sequence[_Job], need: int, deadline_s: int) -> MoorageError:
    return MoorageError(
        f"too many ways to free {need:,} nodes from {len(jobs):,} jobs within {deadline_s:,} s "
        "to weigh them all; try a shorter deadline or fewer jobs"
    )
