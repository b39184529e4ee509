"""EASY backfill: the first waiting job has a reservation, and any job may pass it that keeps it."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Promise(NamedTuple):
    """When the first waiting job will start at the latest, and the nodes that it will leave."""

    at: float
    spare: int

    def longest_s(self, nodes: int, now: float) -> float:
        """How long a job of that many nodes may run, if it starts now."""
        return math.inf if nodes <= self.spare else self.at - now


def promise(need: int, idle: int, ends: Iterable[tuple[float, int]]) -> Promise:
    """`ends` has the time by which each running job ends, and its nodes, soonest first."""
    spare, at = idle - need, -math.inf
    for ends_at, nodes in ends:
        if spare >= 0 and ends_at > at:
            break
        spare, at = spare + nodes, ends_at
    return Promise(at, spare)
