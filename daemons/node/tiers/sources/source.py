"""What every source of heat does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from moorage.daemons.node.tiers.pages import BLOCK_BYTES, PAGE_BYTES, Addresses
from moorage.policies.heat import Floats

TRIALS = 32
PAGES_A_BLOCK = BLOCK_BYTES // PAGE_BYTES
# Fewer would say too little of a change, and more would take long to set up.
_LEAST_BLOCKS, _MOST_BLOCKS = 64, 4096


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
    decoy: tuple[int, int]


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


def capacity_at(window_s: float, block_s: float) -> int:
    """A block's window lasts from its turn in one pass to its turn in the next."""
    count = min(max(window_s / 2 / block_s, _LEAST_BLOCKS), _MOST_BLOCKS)
    # One look is then set up like the last.
    return 1 << round(math.log2(count))
