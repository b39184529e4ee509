"""What every source of heat does."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from moorage.daemons.node.tiers.pages import BLOCK_BYTES, PAGE_BYTES, Addresses
from moorage.policies.heat import Floats

TRIALS = 32
PAGES_A_BLOCK = BLOCK_BYTES // PAGE_BYTES
# Fewer would say too little of a change, and more would take long to set up.
_LEAST_BLOCKS, _MOST_BLOCKS = 64, 4096
_CROWD, _CROWD_SHARE, _LEAST_LIVE = 10, 0.1, 8


class UnusableError(Exception):
    """The kernel lacks this source, or it is somebody else's."""


@dataclass(frozen=True)
class Probe:
    """Blocks of one process, in order of address."""

    pid: int
    starts: Addresses
    ends: Addresses
    is_huge: bool
    # A range of whole blocks by which to flush the TLB. That spoils the trials within it.
    decoy: tuple[int, int] | None


@dataclass(frozen=True)
class Reading:
    """As in `policies.heat.Look`, out of TRIALS."""

    hits: Floats
    scale: Floats


class Source(Protocol):
    # The shortest and the longest window that it can keep.
    windows_s: tuple[float, float]
    # The CPU time that it has cost outside this process.
    spent_s: float

    def capacity(self, window_s: float) -> int:
        """How many blocks it can try within one window."""

    def read(self, probes: Sequence[Probe], window_s: float) -> list[Reading | None]:
        """None for a process of which it has learnt nothing."""

    def close(self) -> None: ...


def of_live_trials(hits: Floats, scale: Floats) -> Reading:
    """Leaves out the windows that a process has slept through, which would hide saturation.

    Chance spreads the counts. If many stop at one ceiling, it ran in only that many windows.
    """
    live = float(hits.max(initial=0))
    crowd = max(_CROWD, _CROWD_SHARE * len(hits))
    if live < _LEAST_LIVE or np.count_nonzero(hits >= live - 1) < crowd:
        return Reading(hits, scale)
    return Reading(hits * np.float32(TRIALS / live), scale * np.float32(live / TRIALS))


def capacity_at(window_s: float, block_s: float) -> int:
    """A block's window lasts from its turn in one pass to its turn in the next."""
    count = min(max(window_s / 2 / block_s, _LEAST_BLOCKS), _MOST_BLOCKS)
    # One look is then set up like the last.
    return 1 << round(math.log2(count))


def read_in_parts(
    source: Source, probes: Sequence[Probe], window_s: float, parts: int
) -> list[Reading | None]:
    """Of more blocks than the source can try at once."""
    edges = np.cumsum([0, *(len(probe.starts) for probe in probes)]).tolist()
    hits, scale = np.zeros((2, edges[-1]), np.float32)
    size = -(-edges[-1] // parts)
    for first in range(0, edges[-1], size):
        spans, pieces = [], []
        for probe, start, end in zip(probes, edges, edges[1:], strict=False):
            if (low := max(start, first)) < (high := min(end, first + size)):
                own = slice(low - start, high - start)
                pieces.append(replace(probe, starts=probe.starts[own], ends=probe.ends[own]))
                spans.append(slice(low, high))
        for span, reading in zip(spans, source.read(pieces, window_s), strict=True):
            if reading:
                hits[span], scale[span] = reading.hits, reading.scale
    wholes = (slice(start, end) for start, end in itertools.pairwise(edges))
    return [Reading(hits[each], scale[each]) if scale[each].all() else None for each in wholes]
