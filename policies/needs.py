"""What a pending job needs of each node that it is given, and how much of it a node can take.

Tasks need not be spread evenly. A job has totals (its tasks, and what `--gpus` asks for), each node
takes as many units of each as its resources allow, and together they must reach the totals.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from moorage.policies.cluster import Demand, Resources

TASKS, CPUS, MEMORY, GPU = "tasks", "CPUs", "memory", "gpu"
# What MaxCPUsPerNode leaves for the jobs of one partition.
PARTITION_CPUS = "partition's CPUs"
# Ways to hold a part of a GPU.
GPU_PARTS = ("shard", "mps")

Amounts = Mapping[str, int]


@dataclass(frozen=True)
class Rate:
    """Each unit takes `each` of a resource that is given out in multiples of `grain`."""

    resource: str
    each: int
    grain: int = 1

    def units(self, amount: int) -> int:
        return (amount - amount % self.grain) // self.each

    def amount(self, units: int) -> int:
        return -(-units * self.each // self.grain) * self.grain


@dataclass(frozen=True)
class Needs:
    """Of one kind of node."""

    # Without these amounts the node is of no use.
    floor: Amounts
    # By total.
    rates: Mapping[str, tuple[Rate, ...]]
    most: Amounts

    def takes(self, free: Amounts) -> Amounts | None:
        """The units of each total that fit, or None if the node cannot be used."""
        if any(free.get(name, 0) < amount for name, amount in self.floor.items()):
            return None
        return {
            total: min([self.most[total], *(r.units(free.get(r.resource, 0)) for r in rates)])
            for total, rates in self.rates.items()
        }

    def amounts(self, units: Amounts) -> Amounts:
        """What it takes to use the node for so many units."""
        wanted = dict(self.floor)
        for total, count in units.items():
            for rate in self.rates[total]:
                amount = rate.amount(min(count, self.most[total]))
                wanted[rate.resource] = max(wanted.get(rate.resource, 0), amount)
        return wanted

    def with_partition_cpus(self) -> "Needs":
        """Each CPU that it takes also counts against its partition's."""
        rates = {
            total: (
                *each,
                *(replace(r, resource=PARTITION_CPUS) for r in each if r.resource == CPUS),
            )
            for total, each in self.rates.items()
        }
        return Needs({**self.floor, PARTITION_CPUS: self.floor[CPUS]}, rates, self.most)


def amounts_of(resources: Resources) -> Amounts:
    return {CPUS: resources.cpus, MEMORY: resources.memory_mb, **resources.gres}


def totals_of(demand: Demand) -> Amounts:
    return {TASKS: demand.tasks, **demand.gres_in_all}


def needs_of(
    demand: Demand, node: Resources, least: Amounts | None = None, least_cpus: int = 0
) -> Needs:
    """`least` are the units that the node must take, since the others cannot take them all."""
    sockets, cores, threads = node.layout
    threads = threads or 1
    # Slurm gives out whole cores, and charges memory for the threads that the job may use.
    used = min(demand.per_node.layout[2] or threads, threads)
    task_threads = demand.cpus_per_task
    if demand.max_tasks_per_core == 1:
        task_threads = math.ceil(task_threads / used) * used
    elif demand.max_tasks_per_core:
        task_threads = max(task_threads, math.ceil(used / demand.max_tasks_per_core))

    def of_threads(count: int) -> list[Rate]:
        per_cpu_mb = demand.memory_per_cpu_mb
        cpus = [Rate(CPUS, math.ceil(count * threads / used), threads)] * bool(count)
        return cpus + [Rate(MEMORY, count * per_cpu_mb, used * per_cpu_mb)] * bool(
            count * per_cpu_mb
        )

    def of_gres(gres: Amounts) -> list[Rate]:
        gpus = gres.get(GPU, 0)
        memory = [Rate(MEMORY, gpus * demand.memory_per_gpu_mb)]
        rates = [Rate(name, count) for name, count in gres.items() if count]
        return rates + of_threads(gpus * demand.cpus_per_gpu) + [r for r in memory if r.each]

    rates = {
        TASKS: (
            *of_threads(0 if demand.overcommits else task_threads),
            *of_gres(demand.gres_per_task),
        )
    }
    rates |= {name: tuple(of_gres({name: 1})) for name in demand.gres_in_all}
    most = dict(totals_of(demand))
    most[TASKS] = min(
        demand.max_tasks_per_node or demand.tasks,
        (demand.max_tasks_per_socket or 0) * sockets or demand.tasks,
        (demand.max_tasks_per_core or 0) * sockets * cores or demand.tasks,
        demand.tasks,
    )

    floor: dict[str, int] = defaultdict(int)
    floor[CPUS] = least_cpus
    if demand.overcommits and demand.cpus_per_task > 1:
        # Slurm then still passes over nodes with too few CPUs for --ntasks-per-node.
        floor[CPUS] = max(least_cpus, (demand.max_tasks_per_node or 1) * demand.cpus_per_task)
    names_memory = demand.memory_per_cpu_mb or demand.memory_per_gpu_mb
    floor[MEMORY] = demand.per_node.memory_mb or (0 if names_memory else node.memory_mb)
    for rate in (*of_threads(demand.per_node.cpus), *of_gres(demand.per_node.gres)):
        floor[rate.resource] = max(floor[rate.resource], rate.amount(1))
    units = {total: (least or {}).get(total, 1) for total in rates}
    # Slurm passes over a node that has no room for all of --ntasks-per-node.
    units[TASKS] = max(units[TASKS], min(demand.max_tasks_per_node or 1, demand.tasks))
    return Needs(Needs(floor, rates, most).amounts(units), rates, most)
