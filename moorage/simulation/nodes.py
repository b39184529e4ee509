"""Which nodes are idle. Slurm's choice of victims depends on where it has put each job."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from moorage.policies.stock import Span, best_fit


class IdleNodes:
    """Only counted, which is quicker, for a policy that does not mind where jobs are."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.spans: list[Span] = []

    def take(self, count: int) -> list[Span]:
        self.count -= count
        return [Span(count, 0)]

    def give_back(self, spans: Iterable[Span]) -> None:
        for nodes, _ in spans:
            self.count += nodes


class NumberedIdleNodes(IdleNodes):
    """Its spans are sorted, as `best_fit` wants them."""

    def __init__(self, count: int) -> None:
        super().__init__(0)
        self._starting_at: dict[int, Span] = {}
        self._ending_before: dict[int, Span] = {}
        self.give_back([Span(count, 0)])

    def take(self, count: int) -> list[Span]:
        taken = best_fit(self.spans, count)
        for nodes, first in taken:
            whole = self._starting_at[first]
            self._drop(whole)
            if whole.nodes > nodes:
                self._add(whole.nodes - nodes, first + nodes)
        self.count -= count
        return taken

    def give_back(self, spans: Iterable[Span]) -> None:
        for nodes, first in spans:
            self.count += nodes
            if after := self._starting_at.get(first + nodes):
                self._drop(after)
                nodes += after.nodes
            if before := self._ending_before.get(first):
                self._drop(before)
                nodes, first = nodes + before.nodes, before.first
            self._add(nodes, first)

    def _add(self, nodes: int, first: int) -> None:
        span = self._starting_at[first] = self._ending_before[first + nodes] = Span(nodes, first)
        insort(self.spans, span)

    def _drop(self, span: Span) -> None:
        nodes, first = span
        del self._starting_at[first], self._ending_before[first + nodes]
        del self.spans[bisect_left(self.spans, span)]
