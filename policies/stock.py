"""The victims that Slurm's own preemption picks, where jobs have whole nodes that are all alike.

This is the behaviour of select/cons_tres in 22.05, within one priority tier and without a topology.
Which nodes a job has matters, so nodes are numbered.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The first try, and two more at the default preempt_reorder_count.
_PASSES = 3


class Span(NamedTuple):
    """Neighbouring nodes. Spans sort by their length."""

    nodes: int
    first: int


class Placed(NamedTuple):
    id: str
    started_at: float
    spans: Sequence[Span]


def best_fit(idle: Sequence[Span], need: int) -> list[Span]:
    """The nodes that Slurm gives a job: the tightest span that is enough, after the longest ones.

    `idle` is sorted, holds `need` nodes, and has no two spans that touch.
    """
    taken: list[Span] = []
    left = idle
    while (at := bisect_left(left, (need, -1))) == len(left):
        at = bisect_left(left, (left[-1].nodes, -1))
        taken.append(left[at])
        need -= left[at].nodes
        left = [*left[:at], *left[at + 1 :]]
    return [*taken, Span(need, left[at].first)]


def stock_victims(
    jobs: Sequence[Placed], idle: Sequence[Span], need: int, youngest_first: bool = False
) -> list[str] | None:
    """For an urgent job of `need` nodes; None if it cannot fit. Ties go by the order of `jobs`."""
    sizes = {job.id: sum(span.nodes for span in job.spans) for job in jobs}
    short = need - sum(span.nodes for span in idle)
    if short <= 0:
        return []
    if sum(sizes.values()) < short:
        return None
    order = sorted(jobs, key=lambda job: -job.started_at if youngest_first else sizes[job.id])
    for _ in range(min(_PASSES, len(jobs))):
        freed = count = 0
        while freed < short:
            freed += sizes[order[count].id]
            count += 1
        removed = order[:count]
        overlap = _overlaps(removed, idle, need)
        # The job that made it fit goes first, in the hope that others can then stay.
        *earlier, last = removed
        order[:count] = [last, *sorted(earlier, key=lambda job: -overlap[job.id])]
    return [job.id for job in removed if overlap[job.id]]


def _overlaps(removed: Sequence[Placed], idle: Sequence[Span], need: int) -> dict[str, int]:
    """How many of each job's nodes the urgent job would be given."""
    runs = _merged([*idle, *(span for job in removed for span in job.spans)])
    chosen = {span.first: span.first + span.nodes for span in best_fit(sorted(runs), need)}
    firsts = [run.first for run in runs]

    def within(span: Span) -> int:
        # What is chosen of a run begins at its first node.
        until = chosen.get(firsts[bisect_left(firsts, span.first + 1) - 1], 0)
        return max(0, min(span.nodes, until - span.first))

    return {job.id: sum(map(within, job.spans)) for job in removed}


def _merged(spans: Iterable[Span]) -> list[Span]:
    runs: list[Span] = []
    for span in sorted(spans, key=lambda span: span.first):
        if runs and runs[-1].first + runs[-1].nodes == span.first:
            runs[-1] = Span(runs[-1].nodes + span.nodes, runs[-1].first)
        else:
            runs.append(span)
    return runs
