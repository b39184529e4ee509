"""The memory policy with which a task of each class starts.

None of these binds or wakes the kernel's reclaim: when a node is full, the next one is used. The
kernel's "preferred" policies are of no use here. One falls back to small pages once its node is
full, and the other starts swapping. An interleave over a single node does neither.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from moorage.policies.tiers import Class, Ladder, Tiers

# The kernel's weights are runs of pages, so long ones would spread a small buffer badly.
_MAX_WEIGHT = 32
# Of a job's bytes. With weights that misplace more, plain interleaving is tried too.
_WEIGHTS_ERROR = 0.05


@dataclass(frozen=True)
class Allocation:
    mode: Literal["local", "interleave", "weighted"]
    nodes: tuple[int, ...] = ()


def allocation(
    kind: Class, tiers: Tiers, ladder: Ladder, weights: Mapping[int, int]
) -> Allocation | None:
    """`weights` are the kernel's, and empty if it has none. None where there is no choice."""
    rungs = [nodes for nodes in ladder if nodes]
    if len(rungs) < 2:
        return None
    if kind == "capacity":
        return Allocation("interleave", rungs[-1])
    if kind == "bandwidth":
        return _spread(tiers, rungs, weights)
    # Threads on several sockets each want their own.
    if sum(bool(tiers.memories[node].cpus) for node in rungs[0]) > 1:
        return Allocation("local")
    return Allocation("interleave", rungs[0])


def weights_for(tiers: Tiers) -> dict[int, int]:
    """The smallest weights that are in proportion to the nodes' bandwidth."""
    speeds = {node: tiers.memories[node].mb_per_s for nodes in tiers.levels for node in nodes}
    fastest = max(speeds.values())
    tries = [
        {node: max(1, round(most * speed / fastest)) for node, speed in speeds.items()}
        for most in range(1, _MAX_WEIGHT + 1)
    ]
    return min(tries, key=lambda weights: max(_misplaced(weights, speeds), _WEIGHTS_ERROR / 5))


def _spread(tiers: Tiers, rungs: list[tuple[int, ...]], weights: Mapping[int, int]) -> Allocation:
    """The start that leaves the fewest bytes to be moved into proportion."""
    speeds = {node: tiers.memories[node].mb_per_s for nodes in rungs for node in nodes}
    choices = {}
    if weights:
        error = _misplaced({node: weights.get(node, 1) for node in speeds}, speeds)
        choices[Allocation("weighted", tuple(sorted(speeds)))] = error - _WEIGHTS_ERROR
    for count in range(1, len(rungs) + 1):
        nodes = tuple(sorted(node for rung in rungs[:count] for node in rung))
        choices[Allocation("interleave", nodes)] = _misplaced(dict.fromkeys(nodes, 1), speeds)
    return min(choices, key=choices.__getitem__)


def _misplaced(weights: Mapping[int, int], speeds: Mapping[int, int]) -> float:
    all_weights, all_speeds = sum(weights.values()), sum(speeds.values())
    return sum(max(0, weights[n] / all_weights - speeds[n] / all_speeds) for n in weights)
