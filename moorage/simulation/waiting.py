"""The queue, indexed so that finding a job to backfill does not take a walk through all of it."""

from bisect import bisect_left, bisect_right, insort
from heapq import heapify, heappop, heappush

from moorage.policies.backfill import Promise


class _Size:
    """The waiting jobs of one size: for each limit, shortest first, a heap of tickets."""

    __slots__ = ("firsts", "limits_s", "tickets")

    def __init__(self) -> None:
        self.limits_s: list[float] = []
        self.tickets: list[list[int]] = []
        self.firsts: list[int] = []


class Queue:
    """A job is known by its ticket, and the lowest ticket is first."""

    def __init__(self) -> None:
        # A heap whose top is always a waiting job. Others that have left stay until they surface.
        self.tickets: list[int] = []
        self._waiting: set[int] = set()
        # Those that waiting jobs have, smallest first.
        self.sizes: list[int] = []
        self._by_size: dict[int, _Size] = {}

    def add(self, ticket: int, size: int, limit_s: float) -> None:
        heappush(self.tickets, ticket)
        self._waiting.add(ticket)
        if (group := self._by_size.get(size)) is None:
            group = self._by_size[size] = _Size()
            insort(self.sizes, size)
        at = bisect_left(group.limits_s, limit_s)
        if at < len(group.limits_s) and group.limits_s[at] == limit_s:
            heappush(group.tickets[at], ticket)
            group.firsts[at] = group.tickets[at][0]
        else:
            group.limits_s.insert(at, limit_s)
            group.tickets.insert(at, [ticket])
            group.firsts.insert(at, ticket)

    def remove(self, ticket: int, size: int, limit_s: float) -> None:
        self._waiting.remove(ticket)
        while self.tickets and self.tickets[0] not in self._waiting:
            heappop(self.tickets)
        group = self._by_size[size]
        at = bisect_left(group.limits_s, limit_s)
        alike = group.tickets[at]
        if alike[0] == ticket:
            heappop(alike)
        else:
            alike.remove(ticket)
            heapify(alike)
        if alike:
            group.firsts[at] = alike[0]
        elif len(group.firsts) > 1:
            del group.limits_s[at], group.tickets[at], group.firsts[at]
        else:
            del self._by_size[size]
            self.sizes.remove(size)

    def first_to_pass(self, idle: int, promise: Promise, now: float) -> int | None:
        """The first job that fits the idle nodes and keeps the promise."""
        best = None
        for size in self.sizes:
            if size > idle:
                break
            group = self._by_size[size]
            if count := bisect_right(group.limits_s, promise.longest_s(size, now)):
                first = min(group.firsts[:count])
                if best is None or first < best:
                    best = first
        return best
