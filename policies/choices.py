"""A planning problem as flat arrays, with one entry for each thing that can be done to a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Losses = NDArray[Any]  # int64 where every loss is whole, so that sums are exact; else float64

# Every pair of entries is compared.
_MOST_COMPARED = 3000


@dataclass(frozen=True)
class Choices:
    """A job's entries are: leave it, its action of no seconds, then ever slower, cheaper saves."""

    need: int
    deadline_s: int
    # For each job, its first entry; and then the count of entries.
    starts: Ints
    job: Ints
    nodes: Ints
    seconds: Ints
    loss: Losses

    @classmethod
    def of(
        cls, rows: Sequence[tuple[int, int, int]], loss: Sequence[float], need: int, deadline_s: int
    ) -> "Choices":
        """Each row is a job's number, the nodes freed and the seconds taken."""
        job, nodes, seconds = np.array(rows, dtype=np.int64).T.copy()
        whole = all(type(each) is int or float(each).is_integer() for each in loss)
        losses = np.array([*map(int, loss)] if whole else loss, np.int64 if whole else np.float64)
        starts = np.append(np.flatnonzero(nodes == 0), len(nodes))
        return cls(need, deadline_s, starts, job, nodes, seconds, losses)

    @property
    def kills(self) -> Ints:
        return self.starts[:-1] + 1

    def useful(self) -> Mask:
        """Without the entries that other jobs, holding `need` nodes together, match or beat.

        A plan with such an entry leaves one of those jobs alone, and could take it instead.
        """
        useful = np.ones(len(self.job), dtype=np.bool_)
        if len(useful) > _MOST_COMPARED:
            return useful
        place = np.lexsort((-self.nodes, self.seconds, self.loss)).argsort()
        beats = (place < place[:, None]) & (self.job != self.job[:, None])
        beats &= (self.nodes >= self.nodes[:, None]) & (self.seconds <= self.seconds[:, None])
        held = np.logical_or.reduceat(beats, self.starts[:-1], axis=1) @ self.nodes[self.kills]
        return np.asarray((held < self.need) | (self.nodes == 0))


@dataclass(frozen=True)
class Found:
    """A whole plan."""

    seconds: int
    loss: float
    # Its victims' entries, in order.
    taken: Ints


def lower_edge(plans: Sequence[Found]) -> list[Found]:
    """Quickest first, those that lose less than any quicker one. Fewer victims break a tie."""
    edge: list[Found] = []
    for plan in sorted(plans, key=lambda plan: (plan.seconds, plan.loss, len(plan.taken))):
        if not edge or plan.loss < edge[-1].loss:
            edge.append(plan)
    return edge
