"""The jobs to replay: a log's, and the urgent ones, with what a scenario assumes of each."""

import math
from dataclasses import dataclass

import numpy as np

from moorage.errors import BadInputError
from moorage.simulation import filters
from moorage.simulation.filters import Mask
from moorage.simulation.scenario import Scenario
from moorage.simulation.trace import Floats, Ints, Trace
from moorage.units import format_count, format_time

GENERATED = -1
_MOST_GENERATED = 1_000_000
# Stopping a job takes a while. One that ran on for longer was not held to its limit.
_OVERRUN_S = 300


@dataclass(frozen=True)
class Workload:
    """In order of submission. Sizes are in the log's unit, of which `per_node` make a node."""

    capacity: int
    per_node: float
    # Each job's place in the log, or GENERATED.
    row: Ints
    submit: Floats
    size: Ints
    run_s: Floats
    # What the scheduler is told; never less than the run time.
    limit_s: Floats
    # Whether a policy may count on that limit, which else would tell it the job's real end.
    has_limit: Mask
    urgent: Mask
    preemptible: Mask
    # Zero for a job that cannot checkpoint.
    write_s: Floats
    checkpoint_gb: Floats
    # Jobs of the log that are larger than the machine.
    left_out: int

    @property
    def nodes(self) -> int:
        return math.ceil(self.capacity / self.per_node)


def build(trace: Trace, scenario: Scenario) -> Workload:
    if not len(trace):
        skipped = ", ".join(f"{why}: {count:,}" for why, count in trace.skipped.items())
        raise BadInputError("the log has no job that ran" + (skipped and f" (skipped: {skipped})"))
    if not trace.timed:
        raise BadInputError("the log has no submit or start times; export it with Submit and Start")
    per_node = trace.per_node or 1
    capacity = trace.capacity or trace.peak()
    if scenario.nodes:
        capacity = max(1, round(scenario.nodes * per_node))
    rows = np.flatnonzero(trace.size <= capacity)
    if not len(rows):
        raise BadInputError(f"--nodes={scenario.nodes}: every job of the log is larger than that")

    urgent = filters.matching(trace, scenario.urgent, "--urgent")
    preemptible = ~urgent
    if scenario.victims:
        preemptible &= filters.matching(trace, scenario.victims, "--victims")
    # Drawn for every job of the log, so that one option does not reshuffle what another means.
    able = np.random.default_rng([scenario.seed, 3]).random(len(trace)) < scenario.checkpointing
    write_s = scenario.costs.write_s(trace.size, scenario.seed, per_node) * able
    checkpoint_gb = scenario.costs.size_gb(trace.size, scenario.seed, per_node)

    if scenario.urgent and not urgent[rows].any():
        raise BadInputError("--urgent: every job that matches is larger than the machine")
    arrivals = np.empty(0) if scenario.urgent else _arrivals(trace, scenario)
    nodes = urgent_nodes(scenario, math.ceil(capacity / per_node))
    size = max(1, min(capacity, round(nodes * per_node)))
    order = np.append(trace.submit[rows], arrivals).argsort(kind="stable")

    def merged(logged: np.ndarray, generated: float | Floats) -> np.ndarray:
        added = np.broadcast_to(generated, len(arrivals)).astype(logged.dtype)
        return np.append(logged[rows], added)[order]

    return Workload(
        capacity=capacity,
        per_node=per_node,
        row=merged(np.arange(len(trace)), GENERATED),
        submit=merged(trace.submit, arrivals),
        size=merged(trace.size, size),
        run_s=merged(trace.run_s, scenario.urgent_run_s),
        limit_s=merged(np.fmax(trace.limit_s, trace.run_s), scenario.urgent_run_s),
        has_limit=merged(trace.run_s <= trace.limit_s + _OVERRUN_S, True),
        urgent=merged(urgent, True),
        preemptible=merged(preemptible, False),
        write_s=merged(write_s, 0),
        checkpoint_gb=merged(checkpoint_gb, 0),
        left_out=len(trace) - len(rows),
    )


def urgent_nodes(scenario: Scenario, machine: int) -> int:
    nodes = scenario.urgent_nodes or 1 << max(0, (machine // 4).bit_length() - 1)
    if nodes > machine:
        raise BadInputError(
            f"--urgent-nodes={nodes}: the machine has only {format_count(machine, 'node')}"
        )
    return nodes


def _arrivals(trace: Trace, scenario: Scenario) -> Floats:
    """At random while the log's jobs arrive, or while they ran if all came within one interval."""
    first, last = trace.submit[0], trace.submit[-1]
    if last - first < scenario.urgent_every_s:
        last = (trace.start + trace.run_s).max()
    count = max(1, round((last - first) / scenario.urgent_every_s))
    if count > _MOST_GENERATED:
        raise BadInputError(
            f"--urgent-every={format_time(scenario.urgent_every_s)}: that makes {count:,} urgent "
            f"jobs, and the most is {_MOST_GENERATED:,}"
        )
    return np.floor(np.random.default_rng([scenario.seed, 4]).uniform(first, last, count))
