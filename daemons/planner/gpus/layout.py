"""A node's GPUs one by one, where Slurm only counts their shards."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from moorage.config import Config, GpuModel
from moorage.policies.cluster import Demand, Job, Machine, Node, Resources
from moorage.policies.needs import GPU
from moorage.protocol.cluster import GpuReport

# For each of a node's GPUs, in Slurm's order. None for one of no configured model.
Layout = Sequence[GpuModel | None]

_SHARD = "shard"


def layout_of(node: Node, config: Config) -> Layout:
    gres, models = node.total.gres, {model.type.lower(): model for model in config.gpu_model}
    typed = {name[4:].lower(): count for name, count in gres.items() if name.startswith("gpu:")}
    if typed:
        return [models.get(name) for name, count in typed.items() for _ in range(count)]
    count = gres.get(GPU, 0)
    fitting = (model for model in config.gpu_model if model.shards * count == gres["shard"])
    return [next(fitting, None)] * count


def narrowed(
    machine: Machine,
    demand: Demand,
    jobs: Sequence[Job],
    losses: Mapping[str, float],
    reports: Mapping[str, Sequence[GpuReport]],
    config: Config,
) -> Machine:
    """A job's shards must be on one GPU, so each node is shown with only those of its GPU that is
    cheapest to clear. `losses` are of the jobs that may be victims."""
    need = demand.per_node.gres.get(_SHARD, 0)
    if not need or not config.gpu_model:
        return machine
    types = {n.partition(":")[2].lower() for n in demand.per_node.gres if n.startswith("shard:")}
    by_raw_id = {raw_id: job for job in jobs if job.request.share for raw_id in job.parts}
    holdings = {job: dict(held) for job, held in machine.holdings.items()}
    nodes = {node.name: node for each in machine.partitions.values() for node in each.nodes}
    for name in (name for name, gpus in reports.items() if gpus and name in nodes):
        node, on_gpu = nodes[name], {gpu.index: gpu.tenants for gpu in reports[name]}
        tenants = {
            index: [by_raw_id[t.raw_id] for t in each if t.raw_id in by_raw_id]
            for index, each in on_gpu.items()
        }
        layout = layout_of(node, config) if _has_shards(node) else ()
        # Which GPUs are held whole is not known, only how many.
        idle = [index for index in range(len(layout)) if index not in tenants]
        whole = idle[max(0, node.free.gres.get(GPU, 0) - len(tenants)) :]
        options = [
            (loss, index, model.shards)
            for index, model in enumerate(layout)
            if model and types <= {model.type.lower()} and index not in whole
            if (loss := _loss(need - model.shards, tenants.get(index, []), losses)) is not None
        ]
        if whole and not options:
            continue
        _, chosen, shards = min(options, default=(0, -1, 0))
        for its in (its for its in holdings.values() if name in its):
            gres = {kind: n for kind, n in its[name].gres.items() if not kind.startswith(GPU)}
            its[name] = replace(its[name], gres=gres)
        for index, each in tenants.items():
            for job in each:
                held = holdings.setdefault(job.id, {}).get(name) or _sole_holding(node, jobs)
                if held:
                    count = _shards_of(job) * (index == chosen)
                    holdings[job.id][name] = _with_shards(held, node, count)
        nodes[name] = replace(node, total=_with_shards(node.total, node, shards))
    partitions = {
        name: replace(each, nodes=tuple(nodes[node.name] for node in each.nodes))
        for name, each in machine.partitions.items()
    }
    return replace(machine, partitions=partitions, holdings=holdings)


def _has_shards(node: Node) -> bool:
    return bool(node.total.gres.get(_SHARD))


def _shards_of(job: Job) -> int:
    return job.request.share.shards if job.request.share else 0


def _loss(short: int, tenants: Sequence[Job], losses: Mapping[str, float]) -> float | None:
    """Roughly, of making room on a GPU that is `short` even when empty. None if it cannot be."""
    short, loss = short + sum(map(_shards_of, tenants)), 0.0
    victims = (job for job in tenants if job.id in losses)
    for job in sorted(
        victims, key=lambda job: losses[job.id] / min(_shards_of(job), max(short, 1))
    ):
        if short > 0:
            # Even a victim that has only just started is worse than none.
            short, loss = short - _shards_of(job), loss + losses[job.id] + 1
    return loss if short <= 0 else None


def _sole_holding(node: Node, jobs: Sequence[Job]) -> Resources | None:
    """Holdings are read only where a node has several jobs."""
    if sum(node.name in job.nodes for job in jobs) != 1:
        return None
    return Resources(node.total.cpus - node.free.cpus, node.total.memory_mb - node.free.memory_mb)


def _with_shards(resources: Resources, node: Node, count: int) -> Resources:
    names = (name for name in node.total.gres if name.partition(":")[0] == _SHARD)
    return replace(resources, gres={**resources.gres, **dict.fromkeys(names, count)})
