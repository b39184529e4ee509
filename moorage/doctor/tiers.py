"""Reports the node's kinds of memory. Having no CPUs does not make a NUMA node slow."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from moorage.doctor import files
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.units import format_size

TIERS = Topic("tiers")
_DRAM, _FAST, _SLOW = "DRAM", "high-bandwidth memory", "slower memory"
_DEVICE, _UNKNOWN = "a GPU's or another device's memory", "memory of unknown speed"
# Firmware's figures for like memory differ a little.
_MARGIN = 1.1


@dataclass(frozen=True)
class _Node:
    number: int
    size_bytes: int
    has_cpus: bool
    # From HMAT; 0 where firmware gives none.
    latency_ns: int
    bandwidth_mb: int


def check(host: Host) -> Iterator[Finding]:
    system = host.root / "sys/devices/system/node"
    nodes = sorted(map(_read, system.glob("node[0-9]*")), key=lambda node: node.number)
    nodes = [node for node in nodes if node.size_bytes]
    if not nodes:
        yield TIERS.note("the kernel shows no NUMA nodes")
        return
    devices = _listed(system / "has_generic_initiator") | _of_gpus(host.root)
    dram = [node for node in nodes if node.has_cpus]
    kinds = defaultdict(list)
    for node in nodes:
        kinds[_kind(node, dram, devices)].append(node)
    folders = (host.root / "sys/devices/virtual/memory_tiering").glob("memory_tier[0-9]*")
    tier_of = {
        number: int(folder.name.removeprefix("memory_tier"))
        for folder in folders
        for number in _listed(folder / "nodelist")
    }
    dram_tier = max((tier_of.get(node.number, 0) for node in dram), default=0)
    for kind, members in kinds.items():
        first, size = members[0], format_size(sum(node.size_bytes for node in members))
        numbers = ", ".join(str(node.number) for node in members)
        text = f"NUMA node{'s' * (len(members) > 1)} {numbers}: {size} of {kind}"
        if first.latency_ns and first.bandwidth_mb:
            text += f" ({first.latency_ns} ns, {first.bandwidth_mb / 1000:.0f} GB/s)"
        tiers = {tier_of[node.number] for node in members if node.number in tier_of}
        if kind == _UNKNOWN:
            fix = "turn on HMAT in the firmware, and use a kernel with CONFIG_ACPI_HMAT"
            yield TIERS.note(f"{text}, without CPUs; it is not taken for a slow tier", fix)
        elif kind == _SLOW and tiers and min(tiers) <= dram_tier:
            fix = "use a newer kernel, such as 6.12, which orders its tiers by HMAT"
            yield TIERS.note(f"{text}, which the kernel puts in DRAM's tier", fix)
        elif kind in (_FAST, _DEVICE) and tiers and max(tiers) > dram_tier:
            fix = "keep /sys/kernel/mm/numa/demotion_enabled false, or cold pages will fill it"
            yield TIERS.note(f"{text}, which the kernel ranks below DRAM", fix)
        else:
            yield TIERS.ok(text)


def _kind(node: _Node, dram: list[_Node], devices: set[int]) -> str:
    if node.has_cpus:
        return _DRAM
    # Seen from a CPU, a GPU's memory has a slow tier's figures.
    if node.number in devices:
        return _DEVICE
    bandwidth_mb = max((each.bandwidth_mb for each in dram), default=0)
    latency_ns = max((each.latency_ns for each in dram), default=0)
    # Bandwidth comes first, since HBM's latency is above DRAM's too.
    if node.bandwidth_mb > bandwidth_mb * _MARGIN > 0:
        return _FAST
    if node.latency_ns > latency_ns * _MARGIN > 0 or 0 < node.bandwidth_mb * _MARGIN < bandwidth_mb:
        return _SLOW
    return _DRAM if node.latency_ns and latency_ns else _UNKNOWN


def _read(folder: Path) -> _Node:
    def figure(name: str) -> int:
        # Class 1 is from the nearest CPUs, and class 0 from any initiator.
        texts = (files.value(folder / f"access{each}/initiators/{name}") for each in (1, 0))
        return next((int(text) for text in texts if text.isdecimal() and int(text)), 0)

    total = re.search(r"MemTotal:\s*(\d+)", files.value(folder / "meminfo"))
    return _Node(
        int(folder.name.removeprefix("node")),
        int(total[1]) << 10 if total else 0,
        bool(files.value(folder / "cpulist")),
        figure("read_latency"),
        figure("read_bandwidth"),
    )


def _listed(path: Path) -> set[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", files.value(path))
    return {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}


def _of_gpus(root: Path) -> set[int]:
    texts = map(files.value, root.glob("proc/driver/nvidia/gpus/*/numa_status"))
    return {int(number) for text in texts for number in re.findall(r"Node:\s*(\d+)", text)}
