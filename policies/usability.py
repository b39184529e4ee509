"""Whether a pending job could start, and on which nodes."""

import math
import re
from collections.abc import Iterator, Mapping

from moorage.policies.cluster import Demand, Job, Machine, Node, Partition

# Slurm's reasons that only mean "no nodes for it yet". Any other is one that eviction cannot cure.
_WAITS_FOR_NODES = (
    "None",
    "Priority",
    "Resources",
    "ReqNodeNotAvail",
    "Nodes required for job are",
    "SchedDefer",
    "WaitingForScheduling",
    "Cleaning",
    "BeginTime",
)


def why_blocked(job: Job, now: float) -> str | None:
    """What keeps a pending job from starting even on an empty machine."""
    if job.held:
        return "it is held"
    if job.dependency:
        return "it waits for a dependency"
    if job.eligible_at is not None and job.eligible_at > now:
        return "its begin time has not come"
    if not job.reason.startswith(_WAITS_FOR_NODES):
        return f"Slurm keeps it pending for {job.reason}"
    return None


def why_unplannable(demand: Demand, free_licenses: Mapping[str, int]) -> str | None:
    if demand.contiguous:
        return "Moorage cannot plan for --contiguous"
    if re.search(r"[\[*]", demand.constraint):
        return "Moorage cannot plan for a --constraint with brackets or counts"
    for name, count in demand.licenses.items():
        if free_licenses.get(name, 0) < count:
            return f"it needs {count} of licence {name}, and {free_licenses.get(name, 0)} are free"
    return None


def usable_nodes(demand: Demand, partition: Partition, machine: Machine, now: float) -> list[Node]:
    """The partition's nodes on which the job could run to its end, were they empty."""
    limit_s = demand.time_limit_s or partition.max_time_s or math.inf
    if not partition.up or limit_s > (partition.max_time_s or math.inf):
        return []
    barred = demand.excluded.union(
        *(r.nodes for r in machine.reservations if r.starts_at < now + limit_s and r.ends_at >= now)
    )
    return [
        node
        for node in partition.nodes
        if node.up
        and (demand.waits_for_boot or not node.asleep)
        and node.name not in barred
        and node.total.covers(demand.per_node)
        and satisfies(node.features, demand.constraint)
    ]


def fits_beside_others(demand: Demand, partition: Partition, node: Node) -> bool:
    if demand.exclusive or partition.exclusive:
        return False
    if demand.per_node.memory_mb == 0 and node.free.memory_mb < node.total.memory_mb:
        return False
    return node.free.covers(demand.per_node)


def satisfies(features: frozenset[str], constraint: str) -> bool:
    """As in Slurm, `&` and `|` bind equally, from the left."""

    def evaluate(tokens: Iterator[str]) -> bool:
        result, operator = True, "&"
        for token in tokens:
            if token == ")":
                break
            if token in ("&", ",", "|"):
                operator = token
                continue
            value = evaluate(tokens) if token == "(" else token in features
            result = (result or value) if operator == "|" else (result and value)
        return result

    return evaluate(iter(re.findall(r"[&,|()]|[^&,|()\s]+", constraint)))
