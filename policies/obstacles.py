"""Works out, from a demand and the running jobs, the room that there is for it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from moorage.policies.cluster import Demand, Job, Machine, Node, Partition, Resources
from moorage.policies.needs import (
    CPUS,
    GPU,
    GPU_PARTS,
    PARTITION_CPUS,
    Amounts,
    Needs,
    amounts_of,
    needs_of,
    totals_of,
)
from moorage.policies.room import Host, Room


@dataclass(frozen=True)
class Shortfall:
    """Why no eviction would make room."""

    need: int
    usable: int
    obtainable: int
    # The jobs on usable nodes that may not be victims.
    protected: tuple[str, ...]
    # With enough nodes: the total that they cannot reach, such as `tasks` or `gpu`.
    lacking: str = ""


def occupants_of(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    occupants = defaultdict(list)
    for job in jobs:
        for node in job.nodes:
            occupants[node].append(job)
    return occupants


def takes_whole_nodes(demand: Demand, partition: Partition) -> bool:
    """Or might: which of a node's cores are free is not modelled."""
    sockets, cores, _ = demand.per_node.layout
    placed = sockets > 1 or cores > 1 or demand.max_tasks_per_socket or demand.bound_to_gres
    return bool(demand.exclusive or partition.exclusive or placed or demand.overcommits)


class Obstacles:
    """For one demand, on those nodes of one partition that it may use."""

    def __init__(
        self,
        demand: Demand,
        partition: Partition,
        nodes: Sequence[Node],
        machine: Machine,
        occupants: Mapping[str, Sequence[Job]],
    ) -> None:
        self._demand, self._machine, self._occupants = demand, machine, occupants
        self._whole = takes_whole_nodes(demand, partition)
        self._partition = partition
        self._totals = totals_of(demand)
        self._most = min(demand.max_nodes or math.inf, partition.max_nodes or math.inf)
        self._least = max(demand.nodes, partition.min_nodes, len(demand.required))

        kinds = {_kind(node.total): node.total for node in nodes}
        empty = [self._needs(total).takes(self._amounts(total)) for total in kinds.values()]
        self._least_units = dict.fromkeys(self._totals, 1)
        for name, total in self._totals.items():
            if largest := max((units[name] for units in empty if units), default=0):
                self._least = max(self._least, math.ceil(total / largest))
                if self._least <= self._most < math.inf:
                    self._least_units[name] = max(1, total - (int(self._most) - 1) * largest)
        # Slurm counts on each further node to bring a core as wide as those of the one at hand.
        threads = max((total.layout[2] for total in kinds.values()), default=0)
        least_cpus = threads if 1 < demand.nodes < demand.tasks else 0
        needs = {
            kind: self._needs(total, self._least_units, least_cpus) for kind, total in kinds.items()
        }
        fits = {kind for kind in kinds if needs[kind].takes(self._amounts(kinds[kind])) is not None}
        self._nodes = {n.name: (n, needs[kind]) for n in nodes if (kind := _kind(n.total)) in fits}
        self.jobs = {job.id for name in self._nodes for job in occupants.get(name, ())}

    def shortfall(self, obtainable: int, leaving: Collection[str], total: str = "") -> Shortfall:
        usable = len(self._nodes) if self._least <= self._most else 0
        protected = sorted(job for job in self.jobs if job not in leaving)
        return Shortfall(self._least, usable, obtainable, tuple(protected), total)

    def room_on(self, names: Sequence[str], evictable: Collection[str]) -> Room:
        """Just these nodes, which are known to be enough."""
        hosts = tuple(filter(None, (self._host(name, evictable, ()) for name in names)))
        return Room(hosts, len(names), len(names), self._totals)

    def room(self, evictable: Collection[str], gone: Collection[str] = ()) -> Room | Shortfall:
        """Jobs that are `gone` will have ended by themselves."""
        hosts = [host for name in self._nodes if (host := self._host(name, evictable, gone))]

        def lack(total: str = "") -> Shortfall:
            return self.shortfall(len(hosts), {*evictable, *gone}, total)

        most = int(min(self._most, len(hosts)))
        if most < self._least or sum(h.required for h in hosts) < len(self._demand.required):
            return lack()
        least, totals = self._least, {}
        for name, total in self._totals.items():
            if least * self._least_units[name] >= total:
                continue
            best = sorted(hosts, key=lambda host: (not host.required, -host.takes_at_most[name]))
            short, count = total, 0
            while short > 0 and count < most:
                short, count = short - best[count].takes_at_most[name], count + 1
            if short > 0:
                return lack(name)
            least = max(least, count)
            if least * min(_sure_units(host, name) for host in hosts) < total:
                totals[name] = total
        if not totals:
            hosts = [_without_needless_holders(host) for host in hosts]
        return Room(tuple(hosts), least, most if totals else least, totals)

    def _needs(self, total: Resources, least: Amounts | None = None, least_cpus: int = 0) -> Needs:
        needs = needs_of(self._demand, total, least, least_cpus)
        return needs.with_partition_cpus() if self._partition.max_cpus_per_node else needs

    def _amounts(self, total: Resources) -> dict[str, int]:
        amounts = dict(amounts_of(total))
        if self._partition.max_cpus_per_node:
            amounts[PARTITION_CPUS] = self._partition.max_cpus_per_node
        return amounts

    def _host(
        self, node_name: str, evictable: Collection[str], gone: Collection[str]
    ) -> Host | None:
        node, needs = self._nodes[node_name]
        jobs = [job for job in self._occupants.get(node_name, ()) if job.id not in gone]
        free, blockers, holders = self._amounts(node.total), [], {}
        for job in jobs:
            held = None if self._whole or self._kept_apart(job) else self._held(job, node)
            if held is None:
                if job.id not in evictable:
                    return None
                blockers.append(job.id)
                continue
            for name, amount in held.items():
                free[name] = free.get(name, 0) - amount
            if job.id in evictable:
                holders[job.id] = held

        if jobs and not self._whole:
            cleared = _plus(free, holders.values())
            if (units := needs.takes(cleared)) is None:
                return None
            scarce = [name for name, n in needs.amounts(units).items() if free.get(name, 0) < n]
            for job_id, held in list(holders.items()):
                if any(cleared.get(r, 0) - held.get(r, 0) < n for r, n in needs.floor.items()):
                    blockers.append(job_id)
                    free = _plus(free, [holders.pop(job_id)])
                elif not any(held.get(name) for name in scarce):
                    del holders[job_id]
        return Host(
            *(node.name, needs, tuple(sorted(blockers)), free, holders),
            *(node.switch, node.asleep, node.name in self._demand.required),
        )

    def _kept_apart(self, job: Job) -> bool:
        """By `--exclusive=user` or `=mcs`, on either side."""
        by_partition = "user" if self._partition.exclusive_user else ""
        asked = (job.shares_with, self._demand.shares_with, by_partition)
        return ("user" in asked and job.uid != self._demand.uid) or (
            "mcs" in asked and job.mcs_label != self._demand.mcs_label
        )

    def _held(self, job: Job, node: Node) -> Amounts | None:
        """None if that is not known."""
        total = amounts_of(node.total)
        if (holding := self._machine.holdings.get(job.id, {}).get(node.name)) is not None:
            held = dict(amounts_of(holding))
        elif len(self._occupants[node.name]) == 1 and node.free != node.total:
            free = amounts_of(node.free)
            held = {name: amount - free.get(name, 0) for name, amount in total.items()}
        else:
            return None
        if self._partition.max_cpus_per_node and self._partition.name in job.partitions:
            held[PARTITION_CPUS] = held[CPUS]
        # A GPU is either held whole or in parts. Parts are taken to be on a GPU of their own.
        gpus, parts = held.get(GPU, 0), [name for name in GPU_PARTS if total.get(name)]
        if total.get(GPU) and any(held.get(name) for name in parts):
            held |= {name: held.get(name, 0) + 1 for name in total if name.split(":")[0] == GPU}
        for name in parts if gpus else ():
            held[name] = held.get(name, 0) + gpus * total[name] // total[GPU]
        return held


def _kind(total: Resources) -> tuple[object, ...]:
    return total.cpus, total.memory_mb, total.layout, *total.gres.items()


def _plus(free: Amounts, helds: Iterable[Amounts]) -> dict[str, int]:
    more = dict(free)
    for held in helds:
        for name, amount in held.items():
            more[name] = more.get(name, 0) + amount
    return more


def _sure_units(host: Host, total: str) -> int:
    """What it takes once it is usable at all."""
    sure = {name: max(host.free.get(name, 0), n) for name, n in host.needs.floor.items()}
    return (host.needs.takes(sure) or {})[total]


def _without_needless_holders(host: Host) -> Host:
    """Where only the floor counts."""
    if not host.holders:
        return host
    scarce = [name for name, n in host.needs.floor.items() if host.free.get(name, 0) < n]
    holders = {job: held for job, held in host.holders.items() if any(map(held.get, scarce))}
    return replace(host, holders=holders)
