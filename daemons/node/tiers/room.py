"""How much each NUMA node can take without waking the kernel's reclaim, which might swap."""

import contextlib
import ctypes
import mmap
import re
from pathlib import Path

import numpy as np

from moorage.daemons.node.tiers import pages
from moorage.daemons.node.tiers.pages import BLOCK_BYTES, PAGE_BYTES
from moorage.policies.tiers import Tiers

# Of a node. This much of its file cache is not counted on.
_CACHE_KEPT = 0.1
# The room is looked at again after this much, since a job may be taking it.
_SLICE_BYTES = 16 << 20
# With less free, the kernel reclaims before it compacts a huge page.
_COMPACTION_BYTES = 2 * BLOCK_BYTES
_ZONE = re.compile(
    r"^Node (\d+), zone.*?^  pages free +(\d+).*?^ +high +(\d+).*?^ +managed +(\d+)"
    r".*?protection: \((?:.*?, )?(\d+)\)",
    re.MULTILINE | re.DOTALL,
)
_FILES = ("nr_inactive_file", "nr_active_file", "nr_mapped", "nr_dirty", "nr_writeback")


def clear_cache(tiers: Tiers, headroom: float, most_bytes: int) -> None:
    """Turns headroom that is file cache into free pages. A new page would sooner go down a tier.

    Pages of our own are moved in and let go. Unlike a bound allocation, that can start no OOM kill.
    They take what is free before any cache goes, so it is done only once half is missing.
    """
    free = room_by_node(with_cache=False)
    for node in tiers.levels[0]:
        kept = min(int(headroom * tiers.memories[node].size_bytes), most_bytes)
        if free[node] >= kept / 2 or room_by_node()[node] < free[node] + BLOCK_BYTES:
            continue
        with contextlib.suppress(OSError), contextlib.ExitStack() as ours:
            while (size := min(kept, room_by_node()[node], _SLICE_BYTES)) >= BLOCK_BYTES:
                part = ours.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
                start = ctypes.addressof(ctypes.c_char.from_buffer(part))
                pages.move(0, np.arange(start, start + size, PAGE_BYTES), node, shared=False)
                kept -= size


def room_by_node(with_cache: bool = True) -> dict[int, int]:
    """Below zero for a node that is short. The cache is what is clean, and mapped by nobody."""
    text = Path("/proc/zoneinfo").read_text()
    room: dict[int, int] = {}
    sizes: dict[int, int] = {}
    for node, free, high, managed, protected in (map(int, each) for each in _ZONE.findall(text)):
        room[node] = room.get(node, 0) + free - min(managed, high + protected)
        sizes[node] = sizes.get(node, 0) + managed
    for number, counts in re.findall(
        r"^Node (\d+).*\n +per-node stats\n((?: +nr_.*\n| +\w+ +\d+\n)+)", text, re.M
    ):
        stats = dict(re.findall(r"(\w+) +(\d+)", counts))
        inactive, active, *busy = (int(stats.get(name, 0)) for name in _FILES)
        room[int(number)] += with_cache * max(
            0, inactive + active - sum(busy) - int(_CACHE_KEPT * sizes[int(number)])
        )
    return {node: count * PAGE_BYTES - _COMPACTION_BYTES for node, count in room.items()}
