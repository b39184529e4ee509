"""What a replay came to, in the figures that are reported."""

from dataclasses import dataclass

import numpy as np

from moorage.policies.clearing import SAVE
from moorage.policies.preemption import KILL
from moorage.simulation.evictions import ENDED
from moorage.simulation.replay import History
from moorage.simulation.scenario import Scenario
from moorage.simulation.trace import Floats
from moorage.simulation.workload import Workload


@dataclass(frozen=True)
class Spread:
    mean: float
    p95: float
    max: float

    @classmethod
    def of(cls, values: Floats) -> "Spread":
        if not len(values):
            return cls(0, 0, 0)
        return cls(float(values.mean()), float(np.percentile(values, 95)), float(values.max()))


@dataclass(frozen=True)
class Figures:
    """Its fields are the JSON's keys."""

    # The sum of the next two.
    lost_node_hours: float
    redone_node_hours: float
    checkpoint_node_hours: float
    # Nodes that stood idle for a hand-over, with no job on them.
    reserved_node_hours: float
    useful_node_hours: float
    urgent_jobs: int
    deadlines_met: int
    urgent_delay_s: Spread
    batch_wait_s: Spread
    # Of the machine, from the first submission to the last end: in use, and doing useful work.
    utilisation: float
    useful_utilisation: float
    handovers: int
    killed: int
    checkpointed: int


def measure(workload: Workload, scenario: Scenario, history: History) -> Figures:
    size = workload.size
    redone = checkpoint = reserved = 0.0
    actions = []
    # The read that begins each victim's last attempt, unless that attempt was a victim's too.
    last_read_s: dict[int, float] = {}
    for handover in history.handovers:
        reserved += handover.idle * (handover.starts_at - handover.at)
        for each in handover.evictions:
            nodes = int(size[each.job])
            redone += nodes * each.redone_s
            checkpoint += nodes * each.checkpoint_s
            reserved += nodes * (handover.starts_at - each.left_at)
            resumes = each.action != ENDED and each.attempt.kept_s + each.kept_s > 0
            last_read_s[each.job] = float(workload.write_s[each.job]) * resumes
            actions.append(each.action)
    checkpoint += sum(int(size[job]) * read_s for job, read_s in last_read_s.items())
    useful = float(size @ workload.run_s)
    offered = workload.capacity * (max(history.end) - float(workload.submit[0]))
    delay_s = (np.array(history.first_start) - workload.submit)[workload.urgent]
    node_hour = 3600 * workload.per_node
    return Figures(
        lost_node_hours=(redone + checkpoint) / node_hour,
        redone_node_hours=redone / node_hour,
        checkpoint_node_hours=checkpoint / node_hour,
        reserved_node_hours=reserved / node_hour,
        useful_node_hours=useful / node_hour,
        urgent_jobs=len(delay_s),
        # To the millisecond, since Unix times round.
        deadlines_met=int((delay_s <= scenario.deadline_s + 1e-3).sum()),
        urgent_delay_s=Spread.of(delay_s),
        batch_wait_s=Spread.of(np.array(history.wait_s)[~workload.urgent]),
        utilisation=(useful + redone + checkpoint) / offered if offered else 0,
        useful_utilisation=useful / offered if offered else 0,
        handovers=len(history.handovers),
        killed=actions.count(KILL),
        checkpointed=actions.count(SAVE),
    )
