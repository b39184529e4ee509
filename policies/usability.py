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
    if "*" in demand.constraint or len(re.findall(r"\[", demand.constraint)) > 1:
        return "Moorage cannot plan for a --constraint with counts, or with several brackets"
    for name, count in demand.licenses.items():
        if free_licenses.get(name, 0) < count:
            return f"it needs {count} of licence {name}, and {free_licenses.get(name, 0)} are free"
    return None


def constraints(constraint: str) -> list[str]:
    """`[a|b]` asks for one feature on all nodes, so each is a constraint of its own."""
    if not (match := re.search(r"\[([^][]*)\]", constraint)):
        return [constraint]
    options = re.split(r"\|(?![^(]*\))", match[1])
    return [f"{constraint[: match.start()]}({each}){constraint[match.end() :]}" for each in options]


def usable_nodes(demand: Demand, partition: Partition) -> list[Node]:
    """The partition's nodes that are up and of a kind that the job asks for."""
    if not partition.up or _limit_s(demand, partition) > (partition.max_time_s or math.inf):
        return []
    wanted = demand.per_node
    suited = {f: satisfies(f, demand.constraint) for f in {n.features for n in partition.nodes}}
    return [
        node
        for node in partition.nodes
        if node.up
        and (demand.waits_for_boot or not node.asleep)
        and node.name not in demand.excluded
        and suited[node.features]
        and node.total.disk_mb >= wanted.disk_mb
        and all(have >= want for have, want in zip(node.total.layout, wanted.layout, strict=True))
    ]


def latest_starts(
    demand: Demand, partition: Partition, machine: Machine, now: float
) -> dict[str, float]:
    """For each node that is or will be reserved: until when the job could start and end in time."""
    latest: dict[str, float] = {}
    limit_s = _limit_s(demand, partition)
    for reservation in machine.reservations:
        for node in reservation.nodes if reservation.ends_at >= now else ():
            latest[node] = min(latest.get(node, math.inf), reservation.starts_at - limit_s)
    return latest


def _limit_s(demand: Demand, partition: Partition) -> float:
    return demand.time_limit_s or partition.max_time_s or math.inf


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
