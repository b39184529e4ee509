"""Heat from what every kernel has: which pages were written, and how much of a mapping was used.

Reads cannot be told apart within a mapping, and a huge page is either written or not.
"""

import mmap
import re
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moorage.daemons.node.tiers.pages import BLOCK_BYTES, PAGE_BYTES
from moorage.daemons.node.tiers.sources.pagemap import PRESENT, SOFT_DIRTY, entries_of, own_entry
from moorage.daemons.node.tiers.sources.source import (
    PAGES_A_BLOCK,
    TRIALS,
    Probe,
    Reading,
    UnusableError,
)

_CLEAR_ACCESSED, _CLEAR_WRITTEN = "1", "4"
_MAPPING = re.compile(
    rb"^([0-9a-f]+)-[0-9a-f]+ .*?^Rss: +(\d+).*?^Referenced: +(\d+)", re.MULTILINE | re.DOTALL
)
_BLOCKS = 4096
# Clearing holds up the process's page faults. This bounds its share of the time.
_REST = 200
# What the next write to a page costs the job, and the most of a core that those may take.
_FAULT_S, _FAULT_SHARE = 1e-6, 0.05


class Writes:
    windows_s = (0.25, 2.0)
    spent_s = 0.0

    def __init__(self) -> None:
        self._resting_until: dict[int, float] = {}
        with mmap.mmap(-1, PAGE_BYTES) as page:
            if not own_entry(page) & SOFT_DIRTY:
                raise UnusableError("the kernel does not track written pages")

    def capacity(self, window_s: float) -> int:
        return _BLOCKS

    def read(self, probes: Sequence[Probe], window_s: float) -> list[Reading | None]:
        now = time.monotonic()
        self._resting_until = {pid: at for pid, at in self._resting_until.items() if at > now}
        due = {probe.pid for probe in probes} - self._resting_until.keys()
        cleared_at = {pid: self._clear(pid) for pid in due}
        time.sleep(window_s if due else 0)
        return [self._reading(p, at) if (at := cleared_at.get(p.pid)) else None for p in probes]

    def close(self) -> None:
        self._resting_until.clear()

    def _clear(self, pid: int) -> float | None:
        began = time.thread_time()
        try:
            for order in (_CLEAR_ACCESSED, _CLEAR_WRITTEN):
                Path(f"/proc/{pid}/clear_refs").write_text(order)
        except OSError:
            return None
        self._resting_until[pid] = time.monotonic() + _REST * (time.thread_time() - began)
        return time.monotonic()

    def _reading(self, probe: Probe, cleared_at: float) -> Reading | None:
        entries = entries_of(probe)
        window_s = time.monotonic() - cleared_at
        try:
            table = _MAPPING.findall(Path(f"/proc/{probe.pid}/smaps").read_bytes())
        except OSError:
            table = []
        # It has ended, or become another program.
        if not table or int(table[0][0], 16) > probe.starts[0]:
            return None
        starts = np.array([int(start, 16) for start, _, _ in table], np.uint64)
        rss_kb, used_kb = np.array([(int(rss), int(used)) for _, rss, used in table]).T
        mapping = np.searchsorted(starts, probe.starts.astype(np.uint64), side="right") - 1
        written = np.mean(entries & (PRESENT | SOFT_DIRTY) == PRESENT | SOFT_DIRTY, axis=1)
        even = np.bincount(mapping, written)[mapping] / np.bincount(mapping)[mapping]
        # What was used and not written is spread over the whole mapping.
        only_read = np.maximum(0, (used_kb / np.maximum(rss_kb, 1))[mapping] - even)
        faults = (
            written.mean() * rss_kb.sum() * 1024 / (BLOCK_BYTES if probe.is_huge else PAGE_BYTES)
        )
        self._resting_until[probe.pid] += faults * _FAULT_S / _FAULT_SHARE
        hits = (TRIALS * (written + (1 - written) * only_read)).astype(np.float32)
        return Reading(hits, np.full_like(hits, PAGES_A_BLOCK / window_s))
