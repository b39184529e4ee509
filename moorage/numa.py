"""Reads a host's NUMA nodes from sysfs, and sorts them into tiers or takes the site's word."""

import re
from pathlib import Path

from moorage.config import Config
from moorage.policies.tiers import Bus, Memory, Tiers, as_told, discover
from moorage.units import parse_numbers

WEIGHTS = "sys/kernel/mm/mempolicy/weighted_interleave"
_NODES = "sys/devices/system/node"
# The ACPI devices under which the kernel finds each.
_BUSES: dict[str, Bus] = {"ACPI0012": "nvdimm", "ndbus": "nvdimm", "ACPI0017": "cxl"}


def tiers_of(site: Config, host: str, root: Path = Path("/")) -> Tiers:
    found = memories(root)
    layout = site.tier_layout_of(host)
    if layout is None:
        return discover(found)
    levels = [sorted(parse_numbers(nodes)) for nodes in layout.nodes]
    return as_told(found, levels, [max(1, rate >> 20) for rate in layout.bandwidth])


def memories(root: Path = Path("/")) -> list[Memory]:
    """Also the nodes that have only CPUs."""
    folders = {int(path.name[4:]): path for path in (root / _NODES).glob("node[0-9]*")}
    devices = _listed(root / _NODES / "has_generic_initiator")
    for status in root.glob("proc/driver/nvidia/gpus/*/numa_status"):
        devices |= set(map(int, re.findall(r"Node:\s*(\d+)", _text(status))))
    kernel_tiers = {
        node: int(folder.name.removeprefix("memory_tier"))
        for folder in root.glob("sys/devices/virtual/memory_tiering/memory_tier[0-9]*")
        for node in _listed(folder / "nodelist")
    }
    buses = {
        node: bus
        for device in root.glob("sys/bus/dax/devices/*")
        for name, bus in _BUSES.items()
        if name in str(device.resolve())
        for node in _listed(device / "target_node")
    }
    found = []
    for node, folder in sorted(folders.items()):
        total = re.search(r"MemTotal:\s*(\d+)", _text(folder / "meminfo"))
        distances = map(int, re.findall(r"\d+", _text(folder / "distance")))
        found.append(
            Memory(
                node,
                size_bytes=int(total[1]) << 10 if total else 0,
                cpus=_listed(folder / "cpulist"),
                latency_ns=_figure(folder, "read_latency"),
                mb_per_s=_figure(folder, "read_bandwidth"),
                distances=dict(zip(sorted(folders), distances, strict=False)),
                kernel_tier=kernel_tiers.get(node),
                is_device=node in devices,
                bus=buses.get(node),
            )
        )
    return found


def weights(root: Path = Path("/")) -> dict[int, int]:
    """Of the kernel's weighted interleave, which came with Linux 6.9."""
    texts = {int(path.name[4:]): _text(path) for path in (root / WEIGHTS).glob("node[0-9]*")}
    return {node: max(1, int(text)) for node, text in texts.items() if text.isdecimal()}


def _figure(folder: Path, name: str) -> int:
    # Class 1 is from the nearest CPUs, and class 0 from any initiator.
    texts = (_text(folder / f"access{each}/initiators/{name}") for each in (1, 0))
    return next((int(text) for text in texts if text.isdecimal() and int(text)), 0)


def _listed(path: Path) -> frozenset[int]:
    try:
        return parse_numbers(_text(path))
    except ValueError:
        return frozenset()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
