"""One process's memory as blocks: where each lies, how hot it is, and whether it may move now."""

import math
import re
import time
from bisect import bisect
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from moorage.daemons.node import processes
from moorage.daemons.node.tiers import pages
from moorage.daemons.node.tiers.mappings import Mapping, Mappings
from moorage.daemons.node.tiers.orders import Holder, Step
from moorage.daemons.node.tiers.pages import BLOCK_BYTES, PAGE_BYTES
from moorage.policies.claims import Occupant
from moorage.policies.heat import Bounds, Heat, Indices, Mask, bounds
from moorage.policies.tiers import Tiers

# Pages of each block whose node is asked for. Small pages of one block may lie on several.
_SAMPLES = 8
# A reservation that is mostly empty gets larger blocks, so that it cannot fill this process.
_LEAST_BLOCKS, _SPARSEST = 8192, 8
_MOST_LOCATED = 16384
# The kernel moves pages too, so every block is looked for again within this.
_RELOCATE_S = 60
# Of its size a second, and the least time over which that is judged.
_GROWING, _GROWTH_S = 0.02, 0.4
# A `short` step is not measured until it has lasted this long.
_SHORT_S = 300
# Each move of a block doubles the wait before its next, until it has rested.
_COOL_DOWN_S, _RESTED_S, _MOST_STRIKES = 1, 300, 9
_RETRY_S = 60


class Space:
    def __init__(self, pid: int, owner: Step | Holder) -> None:
        self.pid, self.owner = pid, owner
        self.started = processes.started(pid)
        self._mappings = Mappings(pid, isinstance(owner, Holder), owner.kind)
        self._holders: Counter[bytes] = Counter()
        self._layout: tuple[list[int], list[Mapping]] = ([], [])
        self._refreshed_at, self._measured_from = time.monotonic(), _measured_from(owner)
        self._rss_bytes = self._located_rss_bytes = self._cursor = 0
        self._weighed = (self._refreshed_at, 0)
        self._heat_bounds: tuple[Heat, Bounds] | None = None
        self.growing, self.swapped_bytes = True, 0
        self.starts = self.ends = np.empty(0, np.int64)
        self.heat = Heat.unknown(0)
        self.is_private = self.is_huge = np.empty(0, bool)
        self._where = np.empty((0, _SAMPLES), np.int16)
        self._still_until, self._strikes = np.empty(0), np.empty(0, np.int8)

    @property
    def is_measured(self) -> bool:
        return time.time() > self._measured_from

    @property
    def present(self) -> Mask:
        return np.asarray(self._where.max(axis=1, initial=-1) >= 0)

    @property
    def is_fast(self) -> Mask:
        """Whether most of each block lies in the fast tier that is nearest to the process."""
        return np.asarray(np.isin(self._where, self._ladder[0]).mean(axis=1) > 0.5)

    def refresh(self, status: dict[bytes, list[bytes]], tiers: Tiers, held: Counter[bytes]) -> None:
        """`held` counts each file's holders, and gains this one. The first of them places it."""
        now = time.monotonic()
        elapsed_s, self._refreshed_at = now - self._refreshed_at, now
        self.weigh(status)
        cpus, allowed = processes.confines(status)
        self.cpus = cpus | processes.cpus_of_threads(self.pid)
        self._ladder = tiers.ladder(self.cpus, allowed)
        self._allowed = frozenset(node for node in tiers.memories if node in allowed)
        mappings = self._mappings.ours()
        if isinstance(self.owner, Holder):
            files, self._holders = [each.file for each in mappings], held
            mappings = [each for each in mappings if each.file not in held]
            held.update(files)
        self._lay_out(mappings)
        self._locate_some(elapsed_s)

    def weigh(self, status: dict[bytes, list[bytes]]) -> None:
        now, rss_bytes = time.monotonic(), int(status[b"VmRSS"][0]) << 10
        self._rss_bytes, self.swapped_bytes = rss_bytes, int(status[b"VmSwap"][0]) << 10
        at, before = self._weighed
        if now > at + _GROWTH_S:
            self.growing = rss_bytes - before > _GROWING * rss_bytes * (now - at)
            self._weighed = (now, rss_bytes)

    def locate(self, blocks: Indices) -> None:
        count = (self.ends[blocks] - self.starts[blocks])[:, None] // PAGE_BYTES
        # Off any regular grid, which an interleave could fall in step with.
        jitter = (
            self.starts[blocks, None] // BLOCK_BYTES * 0.618034 + np.arange(_SAMPLES) * 0.414214
        ) % 1
        offsets = ((np.arange(_SAMPLES) + jitter) / _SAMPLES * count).astype(np.int64)
        addresses = self.starts[blocks, None] + offsets * PAGE_BYTES
        self._where[blocks] = pages.nodes_of(self.pid, addresses.ravel()).reshape(-1, _SAMPLES)

    def moved(self, blocks: Indices, failed: Mask) -> None:
        now = time.monotonic()
        rested = now > self._still_until[blocks] + _RESTED_S
        strikes = np.where(rested, 0, np.minimum(self._strikes[blocks] + 1, _MOST_STRIKES))
        self._strikes[blocks] = strikes
        wait_s = _COOL_DOWN_S * 2.0**strikes
        self._still_until[blocks] = now + np.where(failed, np.maximum(wait_s, _RETRY_S), wait_s)
        self.locate(blocks)

    def is_only_held(self, block: int) -> bool:
        """Whether nobody but its holders has mapped this block's file."""
        mappings = self._layout[1]
        mapping = mappings[bisect(mappings, self.starts[block], key=lambda each: each.start) - 1]
        return self._mappings.sharers.get(mapping.start, math.inf) <= self._holders[mapping.file]

    def has_ended(self) -> None:
        self._where[:] = -1

    def bytes_by_node(self) -> Counter[int]:
        _, nodes, sizes = self._pieces()
        held = Counter(dict(enumerate(np.bincount(nodes, sizes).astype(np.int64).tolist())))
        return held + self._mappings.other_bytes

    def occupant(self) -> Occupant:
        block, node, size_bytes = self._pieces()
        if not self.is_measured:
            heat = Bounds.even(len(self.starts), is_hot=isinstance(self.owner, Step))
        elif self._heat_bounds and self._heat_bounds[0] is self.heat:
            heat = self._heat_bounds[1]
        else:
            self._heat_bounds = (self.heat, heat := bounds(self.heat))
        movable = self._still_until[block] <= time.monotonic()
        place = (self._ladder, self._allowed, self.growing)
        return Occupant(
            self.owner.uid, self.owner.kind, *place, block, node, size_bytes, movable, heat
        )

    def _pieces(self) -> tuple[Indices, Indices, pages.Addresses]:
        blocks, nodes, sizes = (
            [np.empty(0, np.intp)],
            [np.empty(0, np.intp)],
            [np.empty(0, np.int64)],
        )
        for node in np.flatnonzero(np.bincount(self._where[self._where >= 0])):
            counts = np.count_nonzero(self._where == node, axis=1)
            blocks.append(there := np.flatnonzero(counts))
            nodes.append(np.full(len(there), node))
            sizes.append((self.ends[there] - self.starts[there]) * counts[there] // _SAMPLES)
        return np.concatenate(blocks), np.concatenate(nodes), np.concatenate(sizes)

    def _lay_out(self, mappings: list[Mapping]) -> None:
        sizes = _block_sizes(
            mappings, max(_LEAST_BLOCKS, _SPARSEST * self._rss_bytes // BLOCK_BYTES)
        )
        if (sizes, mappings) == self._layout:
            return
        self._layout = (sizes, mappings)
        grids = [
            np.arange(m.start // s * s, m.end, s) for m, s in zip(mappings, sizes, strict=True)
        ]
        grid, counts = np.concatenate([np.empty(0, np.int64), *grids]), list(map(len, grids))
        starts = np.maximum(grid, np.repeat([each.start for each in mappings], counts))
        ends = np.minimum(
            grid + np.repeat(sizes, counts), np.repeat([each.end for each in mappings], counts)
        )
        _, old, new = np.intersect1d(self.starts, starts, assume_unique=True, return_indices=True)
        same = self.ends[old] == ends[new]
        old, new = old[same], new[same]
        for name, blank in (
            ("_where", -1),
            ("is_huge", 0),
            ("_still_until", -np.inf),
            ("_strikes", 0),
        ):
            before = getattr(self, name)
            setattr(
                self, name, after := np.full((len(grid), *before.shape[1:]), blank, before.dtype)
            )
            after[new] = before[old]
        self.heat = self.heat.rearranged(old, new, len(grid))
        self.starts, self.ends = starts.astype(np.int64), ends.astype(np.int64)
        self.is_private = np.repeat([not each.file for each in mappings], counts).astype(bool)
        self._located_rss_bytes = 0

    def _locate_some(self, elapsed_s: float) -> None:
        if not (count := len(self.starts)):
            return
        turn = min(count, _MOST_LOCATED, 1 + int(count * elapsed_s / _RELOCATE_S))
        due = (self._cursor + np.arange(turn)) % count
        self._cursor = int(due[-1]) + 1
        if abs(self._rss_bytes - self._located_rss_bytes) >= BLOCK_BYTES:
            unfilled = np.flatnonzero(self._where.min(axis=1) < 0)
            if len(unfilled) <= _MOST_LOCATED:
                self._located_rss_bytes = self._rss_bytes
            due = np.concatenate([due, np.random.permutation(unfilled)[:_MOST_LOCATED]])
        self.locate(due := np.unique(due))
        if self.owner.kind != "capacity":
            due = due[self._where[due].max(axis=1) >= 0]
            huge = pages.are_huge(self.pid, self.starts[due])
            self.is_huge[due] = self._is_mostly_huge() if huge is None else huge

    def _is_mostly_huge(self) -> bool:
        """All that an older kernel tells cheaply is how much of the whole machine's memory is."""
        text = Path("/proc/meminfo").read_text()
        sizes = dict(re.findall(r"^(AnonPages|AnonHugePages): +(\d+)", text, re.MULTILINE))
        return 2 * int(sizes.get("AnonHugePages", 0)) > int(sizes["AnonPages"])


def _block_sizes(mappings: list[Mapping], most: int) -> list[int]:
    """Those with the most blocks get larger ones, until all together have few enough."""
    spans = np.array([each.end - each.start for each in mappings], np.int64)
    sizes = np.full_like(spans, BLOCK_BYTES)
    while (counts := spans // sizes).sum() > most and counts.max() > 1:
        sizes[counts > counts.max() // 2] *= 2
    return list(map(int, sizes))


def _measured_from(owner: Step | Holder) -> float:
    if isinstance(owner, Holder) or owner.kind not in ("latency", "short"):
        return math.inf
    try:
        return psutil.Process(owner.stepd).create_time() + _SHORT_S if owner.kind == "short" else 0
    except psutil.Error:
        return math.inf
