"""The jobs that a log shows running at seeded instants, priced for the planner."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from moorage.policies.preemption import Candidate, Option
from moorage.simulation.costs import CheckpointCosts
from moorage.simulation.trace import Trace

CHECKPOINT = "checkpoint"


@dataclass(frozen=True)
class RunningJob:
    id: str
    nodes: int
    age_s: int
    # To write its checkpoint, and again to read it.
    write_s: int

    def candidate(self, checkpoints: bool = True) -> Candidate:
        option = Option(CHECKPOINT, self.write_s, 2 * self.nodes * self.write_s)
        options = (option,) if checkpoints else ()
        return Candidate(self.id, self.nodes, self.nodes * self.age_s, options)


@dataclass(frozen=True)
class Snapshot:
    at: float
    idle: int
    # Oldest first.
    jobs: tuple[RunningJob, ...]

    def candidates(self, checkpoints: bool = True) -> list[Candidate]:
        return [job.candidate(checkpoints) for job in self.jobs]


def snapshots(
    trace: Trace, count: int, seed: int = 0, costs: CheckpointCosts | None = None
) -> Iterator[Snapshot]:
    """Instants are drawn evenly from the first start to the last, as the log recorded them."""
    start = trace.start
    end = start + trace.run_s
    capacity = trace.capacity or trace.peak()
    write_s = (costs or CheckpointCosts()).write_s(trace.size, seed, trace.per_node or 1)
    for at in np.random.default_rng([seed, 2]).uniform(start.min(), start.max(), count).tolist():
        rows = np.flatnonzero((start <= at) & (at < end))
        jobs = tuple(
            RunningJob(
                trace.ids[row], int(trace.size[row]), int(at - start[row]), int(write_s[row])
            )
            for row in rows[start[rows].argsort(kind="stable")].tolist()
        )
        yield Snapshot(at, max(0, capacity - sum(job.nodes for job in jobs)), jobs)
