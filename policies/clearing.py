"""Which nodes to give an urgent job, and which victims that takes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moorage.policies.cluster import Demand, Job, Machine, Partition
from moorage.policies.preemption import KILL, Candidate, Option, Plan, cheapest_plans
from moorage.policies.pricing import Price
from moorage.policies.shapes import shapes
from moorage.policies.usability import fits_beside_others, usable_nodes

SAVE = "save"

# A save this short is worth the wait even where a kill would lose less: the job was promised
# a notice.
_SHORT_SAVE_S = 10
# Jobs times node counts times seconds: a few seconds of planning at worst.
_MAX_TABLE_CELLS = 100_000_000


@dataclass(frozen=True)
class Clearing:
    nodes: tuple[str, ...]
    # Job id to KILL or SAVE.
    victims: Mapping[str, str]
    loss: float
    seconds: int
    # The least loss for each time allowed for saving, wherever it drops.
    curve: tuple[tuple[int, float], ...] = ()
    # Jobs that were in the way on usable nodes and may be victims, but were not chosen.
    spared: tuple[str, ...] = ()


@dataclass(frozen=True)
class Shortfall:
    """Why no eviction would make room."""

    need: int
    usable: int
    obtainable: int
    # The jobs on usable nodes that may not be victims.
    protected: tuple[str, ...]


def clear(
    demand: Demand,
    machine: Machine,
    jobs: Sequence[Job],
    prices: Mapping[str, Price],
    budget_s: int,
    now: float,
) -> Clearing | Shortfall:
    """The cheapest way to free the nodes. `jobs` hold nodes; those in `prices` may be victims."""
    occupants: dict[str, list[str]] = defaultdict(list)
    for job in jobs:
        for node in job.nodes:
            occupants[node].append(job.id)
    outcomes = [
        _clear_in(shape, partition, machine, occupants, prices, budget_s, now)
        for partition in filter(None, map(machine.partitions.get, demand.partitions))
        for shape in shapes(demand, partition)
    ]
    if clearings := [outcome for outcome in outcomes if isinstance(outcome, Clearing)]:
        best = min(clearings, key=lambda c: (c.loss, len(c.victims), c.seconds, len(c.nodes)))
        curve = _lower_edge([point for clearing in clearings for point in clearing.curve])
        return _ask_where_time_is_left(replace(best, curve=curve), prices, budget_s)
    shortfalls = [outcome for outcome in outcomes if isinstance(outcome, Shortfall)]
    return max(shortfalls, key=lambda s: s.obtainable, default=Shortfall(demand.nodes, 0, 0, ()))


def _clear_in(
    demand: Demand,
    partition: Partition,
    machine: Machine,
    occupants: Mapping[str, list[str]],
    prices: Mapping[str, Price],
    budget_s: int,
    now: float,
) -> Clearing | Shortfall:
    usable = usable_nodes(demand, partition, machine, now)
    # A block is the nodes that one set of jobs occupies: with whole-node jobs, one job's nodes.
    blocks: dict[tuple[str, ...], list[str]] = defaultdict(list)
    protected: set[str] = set()
    for node in usable:
        in_the_way = sorted(occupants.get(node.name, ()))
        if fits_beside_others(demand, partition, node):
            in_the_way = []
        if barring := {job for job in in_the_way if job not in prices}:
            protected |= barring
        else:
            blocks[tuple(in_the_way)].append(node.name)

    # A required node outweighs all others together, so no plan can do without it.
    def weight(nodes: Sequence[str]) -> int:
        return len(nodes) + len(usable) * len(demand.required.intersection(nodes))

    obtainable = {node for nodes in blocks.values() for node in nodes}
    if len(obtainable) < demand.nodes or not demand.required <= obtainable:
        return Shortfall(demand.nodes, len(usable), len(obtainable), tuple(sorted(protected)))
    free = blocks.pop((), [])
    need = demand.nodes + len(usable) * len(demand.required) - weight(free)
    members = list(blocks)
    asleep = {node.name for node in usable if node.asleep}
    candidates = [
        _candidate(str(index), weight(blocks[jobs]), [prices[job] for job in jobs])
        for index, jobs in enumerate(members)
    ]

    def carry_out(plan: Plan) -> Clearing:
        freed = [node for victim in plan.victims for node in blocks[members[int(victim.id)]]]
        by_merit = sorted(free + freed, key=lambda n: (n not in demand.required, n in asleep))
        nodes = by_merit[: demand.nodes]
        victims: dict[str, str] = {}
        for victim in plan.victims:
            for job in members[int(victim.id)]:
                saves = victim.action == SAVE and _saving_pays(prices[job])
                victims[job] = SAVE if saves else victims.get(job, KILL)
        # A job in several chosen blocks was priced in each, but is evicted once.
        loss = sum(loss_of(prices[job], action) for job, action in victims.items())
        seconds = sum(prices[job].save_s or 0 for job in victims if victims[job] == SAVE)
        return Clearing(tuple(nodes), victims, loss, seconds)

    node_counts = 1 + demand.nodes - len(demand.required)
    clearings = [carry_out(plan) for plan in _plans(candidates, need, node_counts, budget_s)]
    best = min(clearings, key=lambda c: (c.loss, c.seconds))
    rivals = members if len(demand.required) < demand.nodes else []
    spared = {job for jobs in rivals for job in jobs} - best.victims.keys()
    curve = tuple((clearing.seconds, clearing.loss) for clearing in clearings)
    return replace(best, curve=curve, spared=tuple(sorted(spared)))


def _plans(
    candidates: Sequence[Candidate], need: int, node_counts: int, budget_s: int
) -> Sequence[Plan]:
    """Exact, unless that would take longer than an urgent job can wait.

    Then time is counted in coarser units, with each save rounded up, so the plans still fit.
    """
    budget_s = min(budget_s, sum(o.seconds for c in candidates for o in c.options))
    node_counts = min(node_counts, 2 ** min(len(candidates), 30))
    unit_s = max(1, math.ceil(len(candidates) * node_counts * budget_s / _MAX_TABLE_CELLS))
    coarse = [
        replace(c, options=tuple(replace(o, seconds=-(-o.seconds // unit_s)) for o in c.options))
        for c in candidates
    ]
    return cheapest_plans(coarse, need, budget_s // unit_s)


def loss_of(price: Price, action: str) -> float:
    if action == SAVE and price.save_loss is not None:
        return min(price.save_loss, price.kill_loss)
    return price.kill_loss


def _saving_pays(price: Price) -> bool:
    return loss_of(price, SAVE) < price.kill_loss


def _candidate(name: str, nodes: int, prices: Sequence[Price]) -> Candidate:
    savers = [price for price in prices if _saving_pays(price)]
    seconds = sum(price.save_s or 0 for price in savers)
    save = Option(SAVE, seconds, sum(loss_of(price, SAVE) for price in prices))
    kill_loss = sum(price.kill_loss for price in prices)
    return Candidate(name, nodes, kill_loss, (save,) if savers else ())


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
    victims, spare_s = dict(clearing.victims), budget_s - clearing.seconds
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
