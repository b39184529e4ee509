"""Which nodes to give an urgent job, which victims that takes, and which jobs to wait for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moorage.policies.cluster import Demand, Job, Machine
from moorage.policies.obstacles import Obstacles, Shortfall, occupants_of
from moorage.policies.pricing import Price
from moorage.policies.room import SAVE, Cost, Terms, TimeLeft
from moorage.policies.time_limit import stopped_by
from moorage.policies.usability import constraints, latest_starts, usable_nodes
from moorage.policies.waiting import Outcome, best_wait, neaten

__all__ = ["SAVE", "Clearing", "Shortfall", "clear", "is_room", "loss_of"]

# A save this short is worth the wait even where a kill would lose less: the job was promised
# a notice.
_SHORT_SAVE_S = 10
# A smaller gap is the solvers' rounding.
_LEAST_GAP = 1e-6
# Each set of nodes takes a while, however little time it is given. This late, the rest are left.
_OVERRUN_S = 1


@dataclass(frozen=True)
class Clearing:
    nodes: tuple[str, ...]
    # Job id to KILL or SAVE.
    victims: Mapping[str, str]
    loss: float
    # Until the victims have saved and the awaited jobs have been stopped, which go on side by side.
    seconds: int
    saving_s: int = 0
    # The jobs that are left to end by themselves, each with the latest moment at which it will.
    awaited: Mapping[str, float] = field(default_factory=dict)
    # The time allowed, less where a later reservation of these nodes leaves less.
    budget_s: int = 0
    # The share of its cost that a better plan might avoid; zero if it is the best.
    gap: float = 0
    switches: int = 0
    # The least loss for each time allowed, wherever it drops.
    curve: tuple[tuple[int, float], ...] = ()
    # Jobs that were in the way on usable nodes and may be victims, but were not chosen.
    spared: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Place:
    """Nodes from which the job's may be drawn, if it is ready within a time."""

    obstacles: Obstacles
    budget_s: int
    # For the nodes that are reserved later.
    budgets_s: Mapping[str, float]


def clear(
    demand: Demand,
    machine: Machine,
    jobs: Sequence[Job],
    prices: Mapping[str, Price],
    budget_s: int,
    now: float,
    *,
    clearing_s: float = 0,
    delay_price: float = 0,
    whole_curve: bool = False,
    left_s: TimeLeft = lambda: 60,
) -> Clearing | Shortfall:
    """The cheapest way to make room. `jobs` hold nodes; those in `prices` may be victims.

    The job starts up to `clearing_s` after the plan's seconds, which are at most `budget_s`.
    """
    costs = {job: _cost(price) for job, price in prices.items()}
    ends = {job.id: at for job in jobs if (at := stopped_by(job, machine)) and now < at < math.inf}
    waits_s = {job: math.floor(at - now) for job, at in ends.items()}
    places = list(_places(demand, machine, jobs, budget_s, now, clearing_s))
    cut_short = False
    outcomes: list[tuple[Outcome, _Place]] = []
    shortfalls = [] if places else [Shortfall(demand.nodes, 0, 0, ())]
    for number, place in enumerate(places):
        if cut_short := bool(outcomes) and left_s() < -_OVERRUN_S:
            break
        kept_s = left_s() * (1 - 1 / (len(places) - number))

        def own_s(kept_s: float = kept_s) -> float:
            return left_s() - kept_s

        terms = Terms(costs, place.budget_s, delay_price)
        outcome = best_wait(place.obstacles, terms, waits_s, own_s, whole_curve)
        if isinstance(outcome, Shortfall):
            shortfalls.append(outcome)
        else:
            outcomes.append((outcome, place))
    if not outcomes:
        return max(shortfalls, key=lambda lack: (lack.obtainable, lack.usable))

    first = min(outcome.rank[:2] for outcome, _ in outcomes)
    tied = [(neaten(o, left_s), place) for o, place in outcomes if o.rank[:2] == first]
    best, place = min(tied, key=lambda pair: pair[0].rank)
    nodes = tuple(host.name for host in best.way.hosts)
    bound = 0 if cut_short else min(outcome.bound for outcome, _ in outcomes)
    gap = 1 - bound / best.cost if best.cost else 0
    rivals = {job for host in best.room.hosts if not host.required for job in host.jobs}
    if len(demand.required) >= best.room.most_nodes:
        rivals = set()
    rivals |= {job for host in best.way.hosts for job in host.holders}
    clearing = Clearing(
        nodes=nodes,
        victims=best.way.victims,
        loss=best.way.loss,
        seconds=best.seconds,
        saving_s=best.way.seconds,
        awaited={job: ends[job] for job in best.awaited},
        budget_s=math.floor(min(budget_s, *(place.budgets_s.get(n, budget_s) for n in nodes))),
        gap=gap if gap > _LEAST_GAP else 0,
        switches=len({host.switch for host in best.way.hosts} - {""}),
        curve=_lower_edge([point for outcome, _ in outcomes for point in outcome.points]),
        spared=tuple(sorted(rivals - best.way.victims.keys())),
    )
    # Where delay has a price, the plan has bought all the time that is worth it.
    spare_s = clearing.seconds if delay_price else clearing.budget_s
    return _ask_where_time_is_left(clearing, prices, spare_s)


def is_room(demand: Demand, machine: Machine, staying: Sequence[Job], now: float) -> bool:
    """Whether the job could start now, were these the only jobs."""
    rooms = (place.obstacles.room(()) for place in _places(demand, machine, staying, 0, now, 0))
    return any(not isinstance(room, Shortfall) for room in rooms)


def _places(
    demand: Demand,
    machine: Machine,
    jobs: Sequence[Job],
    budget_s: int,
    now: float,
    clearing_s: float,
) -> Iterator[_Place]:
    occupants = occupants_of(jobs)
    for partition in filter(None, map(machine.partitions.get, demand.partitions)):
        latest = latest_starts(demand, partition, machine, now)
        budgets_s = {node: at - now - clearing_s for node, at in latest.items()}
        for constraint in constraints(demand.constraint):
            nodes = usable_nodes(replace(demand, constraint=constraint), partition)
            # A quicker plan can have nodes that a slower one would hold into a reservation.
            limits_s = [min(budgets_s.get(node.name, budget_s), budget_s) for node in nodes]
            steps_s = {budget_s, *(math.floor(s) for s in limits_s if s >= 0)}
            for limit_s in sorted(steps_s, reverse=True):
                in_time = [node for node, s in zip(nodes, limits_s, strict=True) if s >= limit_s]
                obstacles = Obstacles(
                    _asked_of(demand, partition.name), partition, in_time, machine, occupants
                )
                yield _Place(obstacles, limit_s, budgets_s)


def _asked_of(demand: Demand, partition: str) -> Demand:
    if partition not in demand.memory_mb_in:
        return demand
    per_cpu_mb, per_node_mb = demand.memory_mb_in[partition]
    per_node = replace(demand.per_node, memory_mb=per_node_mb)
    return replace(demand, memory_per_cpu_mb=per_cpu_mb, per_node=per_node)


def _cost(price: Price) -> Cost:
    if price.save_s is None or not _saving_pays(price):
        return Cost(price.kill_loss)
    return Cost(price.kill_loss, price.save_loss, price.save_s)


def loss_of(price: Price, action: str) -> float:
    if action == SAVE and price.save_loss is not None:
        return min(price.save_loss, price.kill_loss)
    return price.kill_loss


def _saving_pays(price: Price) -> bool:
    return loss_of(price, SAVE) < price.kill_loss


def _lower_edge(points: Sequence[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    edge: list[tuple[int, float]] = []
    for seconds, loss in sorted(points):
        if not edge or loss < edge[-1][1]:
            edge.append((seconds, loss))
    return tuple(edge)


def _ask_where_time_is_left(
    clearing: Clearing, prices: Mapping[str, Price], budget_s: int
) -> Clearing:
    """Let victims save that the plan would kill. The plan's loss does not count on it."""
    victims, spare_s = dict(clearing.victims), budget_s - clearing.saving_s
    for job, action in clearing.victims.items():
        price = prices[job]
        if action == SAVE or price.save_s is None:
            continue
        if price.flushes_behind and price.measured:
            # A capture needs no file system, so it has the whole time, beside all other saves.
            if price.save_s <= budget_s and (price.save_s <= _SHORT_SAVE_S or _saving_pays(price)):
                victims[job] = SAVE
        elif not price.measured and spare_s > 0:
            # Its time is the site's guess, and the cutoff bounds the wait.
            victims[job] = SAVE
        elif price.save_s <= spare_s and (price.save_s <= _SHORT_SAVE_S or not price.requeueable):
            victims[job] = SAVE
            spare_s -= price.save_s
    return replace(clearing, victims=victims)
