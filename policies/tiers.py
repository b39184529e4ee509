"""Sorts a host's NUMA nodes into memory tiers. Having no CPUs does not make a node slow."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Class = Literal["latency", "short", "bandwidth", "capacity"]
Kind = Literal["dram", "high-bandwidth", "slow", "device", "unknown"]
Bus = Literal["cxl", "nvdimm"]

# Firmware's figures for like memory differ a little.
_MARGIN = 1.1
# Slow memories within this factor of latency are not worth moving pages between.
_SAME_TIER = 1.25
# Latency and bandwidth where firmware gives none, against DRAM's: rough figures for a DDR5 socket.
_ASSUMED: dict[Bus | None, tuple[float, float]] = {
    None: (2.5, 0.25),
    "cxl": (2.5, 0.25),
    "nvdimm": (4, 0.1),
}
_DRAM_NS, _DRAM_MB_PER_S = 100, 200_000


@dataclass(frozen=True)
class Memory:
    """One NUMA node."""

    node: int
    size_bytes: int
    cpus: frozenset[int] = frozenset()
    # From the nearest CPUs; 0 where firmware gives none.
    latency_ns: int = 0
    mb_per_s: int = 0
    distances: Mapping[int, int] = field(default_factory=dict)
    kernel_tier: int | None = None
    is_device: bool = False
    bus: Bus | None = None

    def distance_to(self, node: int) -> int:
        return self.distances.get(node, 10 if node == self.node else 255)


@dataclass(frozen=True)
class Tiers:
    """`levels` has each tier's nodes, fastest first. Other nodes are left alone."""

    memories: Mapping[int, Memory]
    levels: tuple[tuple[int, ...], ...]

    def level_of(self, node: int) -> int | None:
        return next((level for level, nodes in enumerate(self.levels) if node in nodes), None)

    def nearest(self, nodes: Iterable[int], to: int) -> tuple[int, ...]:
        far = {node: self.memories[to].distance_to(node) for node in nodes}
        return tuple(node for node in far if far[node] == min(far.values()))

    def ladder(self, cpus: Collection[int], allowed: Collection[int]) -> "Ladder":
        """Of each tier, the allowed nodes that are nearest to any of the CPUs."""
        homes = [node for node, memory in self.memories.items() if memory.cpus & set(cpus)]
        rungs = []
        for nodes in self.levels:
            usable = [node for node in nodes if node in allowed]
            near = {node for home in homes for node in self.nearest(usable, home)}
            rungs.append(tuple(sorted(near or usable)))
        return tuple(rungs)


# For each tier, a process's nodes in it, of which there may be none.
Ladder = tuple[tuple[int, ...], ...]


def kind_of(memory: Memory, memories: Iterable[Memory]) -> Kind:
    if memory.cpus:
        return "dram"
    # Seen from a CPU, a GPU's memory has a slow tier's figures.
    if memory.is_device:
        return "device"
    dram = [each for each in memories if each.cpus]
    mb_per_s = max((each.mb_per_s for each in dram), default=0)
    latency_ns = max((each.latency_ns for each in dram), default=0)
    # HBM's latency is above DRAM's too. Interleaved CXL can have more bandwidth than one DRAM node.
    if memory.mb_per_s > mb_per_s * _MARGIN > 0 and not memory.bus:
        return "high-bandwidth"
    if memory.latency_ns > latency_ns * _MARGIN > 0 or 0 < memory.mb_per_s * _MARGIN < mb_per_s:
        return "slow"
    if memory.latency_ns and latency_ns:
        return "dram"
    return "slow" if memory.bus else "unknown"


def discover(memories: Sequence[Memory]) -> Tiers:
    kinds = {each.node: kind_of(each, memories) for each in memories if each.size_bytes}
    dram = tuple(node for node, kind in kinds.items() if kind == "dram")
    known = _with_figures(memories, dram)
    slow = sorted((n for n in kinds if kinds[n] == "slow"), key=lambda n: known[n].latency_ns)
    levels: list[list[int]] = []
    for node in slow:
        if not levels or known[node].latency_ns > known[levels[-1][0]].latency_ns * _SAME_TIER:
            levels.append([])
        levels[-1].append(node)
    return Tiers(known, tuple(filter(None, (dram, *(tuple(sorted(each)) for each in levels)))))


def as_told(
    memories: Sequence[Memory], levels: Sequence[Sequence[int]], mb_per_s: Sequence[int] = ()
) -> Tiers:
    """The site's own layout, less nodes that have no memory. `mb_per_s` is for each tier."""
    known = _with_figures(memories, levels[0])
    for nodes, speed in zip(levels, mb_per_s, strict=False):
        known |= {node: replace(known[node], mb_per_s=speed) for node in nodes if node in known}
    there = (tuple(n for n in nodes if n in known and known[n].size_bytes) for nodes in levels)
    return Tiers(known, tuple(filter(None, there)))


def _with_figures(memories: Sequence[Memory], fast: Collection[int]) -> dict[int, Memory]:
    dram_ns = max((each.latency_ns for each in memories if each.node in fast), default=0)
    dram_mb = max((each.mb_per_s for each in memories if each.node in fast), default=0)
    known = {}
    for each in memories:
        slower, narrower = (1, 1) if each.node in fast else _ASSUMED[each.bus]
        known[each.node] = replace(
            each,
            latency_ns=each.latency_ns or round((dram_ns or _DRAM_NS) * slower),
            mb_per_s=each.mb_per_s or max(1, round((dram_mb or _DRAM_MB_PER_S) * narrower)),
        )
    return known
