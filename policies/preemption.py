"""Which jobs to kill or checkpoint to free enough nodes, with the least loss, for every deadline.

An exact dynamic program, after CoSim. Each job is left, killed or given one checkpoint option; the
options share a file system, so their seconds add up. Only the partial plans that can still lead to
a best plan are kept, so the cost follows their number rather than the size of the machine.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moorage.errors import MoorageError
from moorage.policies.choices import Choices
from moorage.policies.curve import best_plans

KILL = "kill"

# Sums of losses, and seconds times a count of partial plans, must fit in 64 bits.
_MOST_LOSS = 2**62
_MOST_COUNT = 2**40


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
class Curve:
    """Plans, quickest first, each losing less than the last. None if the nodes cannot be freed."""

    plans: tuple[Plan, ...]
    # For each plan: no plan loses less than this before the next one's time, or by the deadline.
    bounds: tuple[float, ...]
    exact: bool = True

    @property
    def gap(self) -> float:
        """The share of the last plan's loss that a better plan might avoid."""
        loss = self.plans[-1].loss if self.plans else 0
        return max(0.0, 1 - self.bounds[-1] / loss) if loss else 0.0

    def joined(self, other: "Curve") -> "Curve":
        """The better plans of two curves for one problem. Only the last bound is kept."""
        plans: list[Plan] = []
        for plan in sorted(
            self.plans + other.plans, key=lambda p: (p.seconds, p.loss, len(p.victims))
        ):
            if not plans or _is_less(plan.loss, plans[-1].loss):
                plans.append(plan)
        return Curve(tuple(plans), (max(self.bounds[-1], other.bounds[-1]),) * len(plans), False)


def cheapest_plans(candidates: Sequence[Candidate], need: int, deadline_s: int) -> Sequence[Plan]:
    """One plan wherever the least loss drops as the deadline grows from 0 to `deadline_s`.

    They come quickest first, so the last is the answer for `deadline_s`; there are none if `need`
    nodes cannot be freed. Each has the fewest victims for its loss and time, in the candidates'
    order. Raises MoorageError for a problem too large for bounded memory; `plan_curve` does not.
    """
    curve = plan_curve(candidates, need, deadline_s)
    if not curve.exact:
        raise MoorageError(
            f"too many ways to free {need:,} nodes from {len(candidates):,} jobs within "
            f"{deadline_s:,} s to weigh them all; try a shorter deadline or fewer jobs"
        )
    return curve.plans


def plan_curve(
    candidates: Sequence[Candidate],
    need: int,
    deadline_s: int,
    *,
    last_only: bool = False,
    in_time: Callable[[], bool] = lambda: True,
) -> Curve:
    """As `cheapest_plans`, but past the bounds on memory, or once not `in_time`, the best found.

    With `last_only`, which is much quicker on a large problem, the earlier plans may be rough.
    """
    if need <= 0:
        return Curve((Plan(0, 0, ()),), (0,))
    problem = _problem(candidates, need, deadline_s)
    if problem is None:
        return Curve((), ())
    choices, names = problem
    found, least, exact = best_plans(choices, choices.deadline_s if last_only else 0, in_time)

    victims = _Victims(names)
    plans: list[Plan] = []
    bounds: list[float] = []
    for each, bound in zip(found, least.tolist(), strict=True):
        loss = each.loss
        if isinstance(loss, float):
            loss = math.fsum(choices.loss[each.taken].tolist())
            loss = int(loss) if loss.is_integer() else loss
        bound = loss if bound >= float(each.loss) else bound
        if not plans or _is_less(loss, plans[-1].loss):
            taken = tuple(map(victims.__getitem__, each.taken.tolist()))
            plans.append(Plan(loss, each.seconds, taken))
            bounds.append(bound)
        elif bound < loss:
            bounds[-1] = bound
    return Curve(tuple(plans), tuple(bounds), exact)


def best_value(plans: Sequence[Plan], delay_price: float) -> Plan:
    """The plan to take where each second of delay is as bad as losing `delay_price`."""
    return min(plans, key=lambda plan: (plan.loss + delay_price * plan.seconds, plan.seconds))


class _Victims(dict[int, Victim]):
    """By entry, made when first asked for: most jobs are in no plan."""

    def __init__(self, names: Sequence[tuple[str, str]]) -> None:
        self._names = names

    def __missing__(self, entry: int) -> Victim:
        victim = self[entry] = Victim(*self._names[entry])
        return victim


def _problem(
    candidates: Sequence[Candidate], need: int, deadline_s: int
) -> tuple[Choices, list[tuple[str, str]]] | None:
    """The choices worth making, with each one's job and action; None if there is no plan."""
    rows: list[tuple[int, int, int]] = []
    losses: list[float] = []
    names: list[tuple[str, str]] = []
    held: Counter[object] = Counter()
    jobs = longest_s = 0
    dearest: float = 0
    for candidate in candidates:
        nodes = min(candidate.nodes, need)
        # Of jobs that are all alike, as an array's are, no plan takes more than hold `need`.
        kind = (nodes, candidate.kill_loss, candidate.options)
        if nodes <= 0 or (so_far := held.get(kind, 0)) >= need:
            continue
        held[kind] = so_far + nodes
        # Kill comes last, so that a checkpoint which is as quick and as cheap is preferred.
        offered = [
            (o.seconds, o.loss, number, o.name) for number, o in enumerate(candidate.options)
        ]
        offered.append((0, candidate.kill_loss, len(offered), KILL))
        offered.sort()
        rows.append((jobs, 0, 0))
        losses.append(0)
        names.append((candidate.id, ""))
        cheapest = math.inf
        for seconds, loss, _, name in offered:
            if seconds <= deadline_s and loss < cheapest:
                cheapest = loss
                rows.append((jobs, nodes, seconds))
                losses.append(loss)
                names.append((candidate.id, name))
        jobs += 1
        longest_s += rows[-1][2]
        dearest += offered[0][1]
    if deadline_s < 0 or held.total() < need:
        return None
    deadline_s = min(deadline_s, longest_s)
    if max(need, deadline_s) > _MOST_COUNT or dearest > _MOST_LOSS:
        raise MoorageError("the nodes, seconds or losses are too large to add up; use larger units")
    return Choices.of(rows, losses, need, deadline_s), names


def _is_less(loss: float, than: float) -> bool:
    """By more than rounding: 0.3 is no drop from 0.1 + 0.2, and not worth waiting for."""
    exact = isinstance(loss, int) and isinstance(than, int)
    return loss < than and (exact or not math.isclose(loss, than, rel_tol=1e-12))
