"""The ways to spread a job evenly over nodes: few large ones, or more small ones."""

import math
from dataclasses import replace

from moorage.policies.cluster import Demand, Partition, Resources


def shapes(demand: Demand, partition: Partition) -> list[Demand]:
    """One for each node count that a kind of node calls for, with all it needs in `per_node`."""
    demand = replace(demand, nodes=max(demand.nodes, partition.min_nodes))
    most = min(demand.max_nodes or math.inf, partition.max_nodes or math.inf)
    counts = {_nodes_needed(demand, node.total) for node in partition.nodes}
    # If none fits, the shape asked for shows what is lacking.
    fitting = sorted(count for count in counts if count and count <= most) or [demand.nodes]
    return [_spread(demand, count) for count in fitting if count <= most]


def _nodes_needed(demand: Demand, node: Resources) -> int | None:
    sockets, cores, threads = node.layout
    wanted_threads = demand.per_node.layout[2]
    cpus = node.cpus * wanted_threads // threads if 0 < wanted_threads < threads else node.cpus
    if demand.memory_per_cpu_mb:
        cpus = min(cpus, node.memory_mb // demand.memory_per_cpu_mb)
    tasks = min(
        cpus // demand.cpus_per_task,
        demand.max_tasks_per_node or demand.tasks,
        (demand.max_tasks_per_socket or 0) * sockets or demand.tasks,
        (demand.max_tasks_per_core or 0) * sockets * cores or demand.tasks,
        *(node.gres.get(name, 0) // count for name, count in demand.gres_per_task.items()),
    )
    if tasks == 0 or not all(node.gres.get(name) for name in demand.gres_in_all):
        return None
    return max(
        demand.nodes,
        len(demand.required),
        math.ceil(demand.tasks / tasks),
        *(math.ceil(count / node.gres[name]) for name, count in demand.gres_in_all.items()),
    )


def _spread(demand: Demand, nodes: int) -> Demand:
    tasks = math.ceil(demand.tasks / nodes)
    cpus = max(demand.per_node.cpus, tasks * demand.cpus_per_task)
    gres = dict(demand.per_node.gres)
    for name, count in demand.gres_per_task.items():
        gres[name] = max(gres.get(name, 0), count * tasks)
    for name, count in demand.gres_in_all.items():
        gres[name] = max(gres.get(name, 0), math.ceil(count / nodes))
    memory_mb = demand.memory_per_cpu_mb * cpus or demand.per_node.memory_mb
    per_node = replace(demand.per_node, cpus=cpus, memory_mb=memory_mb, gres=gres)
    return replace(demand, nodes=nodes, per_node=per_node)
