"""How much each NUMA node can take without waking the kernel's reclaim, which might swap."""

import re
from pathlib import Path

from moorage.daemons.node.tiers.pages import PAGE_BYTES

# Of a node. This much of its file cache is not counted on.
_CACHE_KEPT = 0.1
_ZONE = re.compile(
    r"^Node (\d+), zone.*?^  pages free +(\d+).*?^ +high +(\d+).*?^ +managed +(\d+)"
    r".*?protection: \((?:.*?, )?(\d+)\)",
    re.MULTILINE | re.DOTALL,
)
_FILES = ("nr_inactive_file", "nr_active_file", "nr_mapped", "nr_dirty", "nr_writeback")


def room_by_node(zoneinfo: Path = Path("/proc/zoneinfo")) -> dict[int, int]:
    """Below zero for a node that is short. Clean file cache that nobody maps counts as room."""
    text = zoneinfo.read_text()
    room: dict[int, int] = {}
    sizes: dict[int, int] = {}
    for node, free, high, managed, protected in (map(int, each) for each in _ZONE.findall(text)):
        room[node] = room.get(node, 0) + free - min(managed, high + protected)
        sizes[node] = sizes.get(node, 0) + managed
    for number, counts in re.findall(
        r"^Node (\d+).*\n +per-node stats\n((?: +nr_.*\n| +\w+ +\d+\n)+)", text, re.M
    ):
        pages = dict(re.findall(r"(\w+) +(\d+)", counts))
        inactive, active, *busy = (int(pages.get(name, 0)) for name in _FILES)
        room[int(number)] += max(
            0, inactive + active - sum(busy) - int(_CACHE_KEPT * sizes[int(number)])
        )
    return {node: pages * PAGE_BYTES for node, pages in room.items()}
