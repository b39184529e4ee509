"""Spread pages over paths in proportion to their rates, after MLP-Offload."""

import heapq
import math
from collections.abc import Sequence

# A rate that has moved by more than this has changed, and is not noise.
_NOISE = 1.3


def next_path(given: Sequence[int], rates: Sequence[float], allowed: Sequence[int]) -> int:
    """The one that would be done soonest. So any stretch of pages is in proportion too."""
    return min(allowed, key=lambda path: (given[path] + 1) / rates[path])


def allot(pages: int, rates: Sequence[float], limits: Sequence[float]) -> list[int]:
    """What `next_path` gives each path in all. Fewer than `pages` if the limits are too low."""
    total = sum(rates)
    given = [int(min(pages * r / total, limit)) for r, limit in zip(rates, limits, strict=True)]
    waiting = [((n + 1) / rates[path], path) for path, n in enumerate(given) if n < limits[path]]
    heapq.heapify(waiting)
    for _ in range(pages - sum(given)):
        if not waiting:
            break
        _, path = heapq.heappop(waiting)
        given[path] += 1
        if given[path] < limits[path]:
            heapq.heappush(waiting, ((given[path] + 1) / rates[path], path))
    return given


def revised(known: float, measured: float) -> float:
    """Follows a change at once, and averages noise."""
    return (
        measured if abs(math.log(measured / known)) > math.log(_NOISE) else (known + measured) / 2
    )
