"""Puts Slurm's nodes and the daemons' reports together into the GPUs that the policy takes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from moorage.config import Config
from moorage.daemons.planner.gpus.knowledge import kind_of
from moorage.daemons.planner.gpus.layout import Layout, layout_of
from moorage.daemons.planner.survey import Survey
from moorage.policies.cluster import Demand, Job, Machine, Node
from moorage.policies.gpus.steering import Gpu, Tenant
from moorage.policies.needs import CPUS, GPU, MEMORY, TASKS, amounts_of, needs_of
from moorage.policies.usability import latest_starts, usable_nodes
from moorage.protocol.cluster import GpuReport


def nodes_of(machine: Machine, config: Config) -> dict[str, Node]:
    sharing = (p for name, p in machine.partitions.items() if name in config.gpus.partitions)
    return {node.name: node for p in sharing for node in p.nodes if node.total.gres.get("shard")}


def leavers(reports: Mapping[str, Sequence[GpuReport]]) -> dict[str, tuple[int, ...]]:
    """By node, the raw ids of the jobs whose exits are being held."""
    found = {
        node: tuple(t.raw_id for gpu in gpus for t in gpu.tenants if t.state == "leaving")
        for node, gpus in reports.items()
    }
    return {node: ids for node, ids in found.items() if ids}


def gpus_of(
    survey: Survey,
    nodes: Mapping[str, Node],
    reports: Mapping[str, Sequence[GpuReport]],
    closed: Collection[str],
) -> list[Gpu]:
    """As they will be once the leavers have gone. A node is left out until its daemon has reported
    each of its tenants, since only that says which GPU each is on."""
    running: dict[str, dict[int, Job]] = defaultdict(dict)
    for job in survey.jobs.values():
        if job.request.share and job.state not in ("PENDING", "COMPLETING"):
            for raw_id, names in job.parts.items():
                for name in names:
                    running[name][raw_id] = job
    found: list[Gpu] = []
    for name, node in nodes.items():
        reported = {t.raw_id for gpu in reports.get(name, ()) for t in gpu.tenants}
        if node.up and name in reports and name not in closed and running[name].keys() <= reported:
            found += _gpus_on(node, layout_of(node, survey.config), reports[name], running[name])
    return found


def _gpus_on(
    node: Node, layout: Layout, reports: Sequence[GpuReport], jobs: Mapping[int, Job]
) -> Iterator[Gpu]:
    by_index = {gpu.index: gpu.tenants for gpu in reports}
    shared = node.total.gres["shard"] - sum(
        model.shards for index, model in enumerate(layout) if model and index in by_index
    )
    # Which idle GPUs have no shards, or are held whole, is not known, so the last are taken to.
    idle = node.free.gres.get(GPU, 0) - len(by_index)
    for index, model in enumerate(layout):
        if model is None:
            continue
        if index not in by_index:
            shared, idle = shared - model.shards, idle - 1
            if shared < 0 or idle < 0:
                continue
        tenants, shard_bytes = [], model.memory / model.shards
        spare = next((g.total_bytes - model.memory for g in reports if g.index == index), 0)
        for each in by_index.get(index, ()):
            if (job := jobs.get(each.raw_id)) and job.request.share and each.state != "leaving":
                share = job.request.share
                borrowed = math.ceil(max(0, each.needs_bytes - max(0, spare)) / shard_bytes)
                tenants.append(
                    Tenant(each.raw_id, kind_of(job), share.infers, share.shards, borrowed)
                )
        free = model.shards - sum(tenant.shards for tenant in tenants)
        yield Gpu(node.name, index, model.type, model.shards, free, tuple(tenants))


def free_amounts(
    survey: Survey, machine: Machine, node: Node, leaving: Collection[int]
) -> Mapping[str, int]:
    """But for GPUs, which the policy counts one by one."""
    free = {**amounts_of(node.free), **{n: c for n, c in node.total.gres.items() if "shard" in n}}
    jobs = (job for job in survey.jobs.values() if job.state == "RUNNING") if leaving else ()
    for job in (job for job in jobs if not job.parts.keys().isdisjoint(leaving)):
        # Holdings are read only where a node has several jobs.
        held = machine.holdings.get(job.id, {}).get(node.name, node.total)
        free[CPUS] += held.cpus
        free[MEMORY] += held.memory_mb
    return free


def hosts_for(
    demand: Demand, machine: Machine, free: Mapping[str, Mapping[str, int]], now: float
) -> frozenset[str]:
    """Those of the nodes in `free` on which a job could start."""
    found = set()
    for partition in filter(None, map(machine.partitions.get, demand.partitions)):
        latest = latest_starts(demand, partition, machine, now)
        for node in usable_nodes(demand, partition):
            is_open = node.name in free and latest.get(node.name, math.inf) > now
            if is_open and demand.required <= {node.name}:
                units = needs_of(demand, node.total).takes(free[node.name])
                if units and units[TASKS] >= demand.tasks:
                    found.add(node.name)
    return frozenset(found)
