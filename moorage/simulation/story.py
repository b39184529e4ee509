"""One typical hand-over of a replay, beside what Slurm would have done at that moment."""

from collections.abc import Sequence
from dataclasses import dataclass

from moorage.policies.clearing import SAVE
from moorage.simulation.evictions import Eviction, Handover
from moorage.simulation.trace import Trace
from moorage.simulation.workload import GENERATED, Workload


@dataclass(frozen=True)
class Part:
    """A job's part in it. Times count from the urgent job's arrival."""

    job: str
    # Its name and its user, where the log has them.
    label: str
    nodes: float
    action: str = ""
    age_s: float = 0
    stopped_s: float = 0
    left_s: float = 0
    resumed_s: float | None = None
    lost_node_hours: float = 0


@dataclass(frozen=True)
class Story:
    urgent: Part
    arrived_at: float
    idle_nodes: float
    notice_s: float
    starts_s: float
    # Widest first.
    victims: Sequence[Part]
    instead: Sequence[Part]


def typical(trace: Trace, workload: Workload, handovers: Sequence[Handover]) -> Story | None:
    """The median by work saved; among those in which a job checkpoints, if there are any."""
    saving = [h for h in handovers if any(each.action == SAVE for each in h.evictions)]

    def gain(handover: Handover) -> float:
        theirs = sum(_lost(workload, each) for each in handover.instead)
        return theirs - sum(_lost(workload, each) for each in handover.evictions)

    if not (ranked := sorted(saving or handovers, key=gain)):
        return None
    handover = ranked[(len(ranked) - 1) // 2]
    arrived_at = float(workload.submit[handover.urgent])

    def parts(evictions: Sequence[Eviction]) -> list[Part]:
        return [
            Part(
                *_named(trace, workload, each.job),
                action=each.action,
                age_s=handover.at - each.attempt.started_at,
                stopped_s=each.stopped_at - arrived_at,
                left_s=each.left_at - arrived_at,
                resumed_s=None if each.resumed_at is None else each.resumed_at - arrived_at,
                lost_node_hours=_lost(workload, each),
            )
            for each in sorted(evictions, key=lambda each: -workload.size[each.job])
        ]

    return Story(
        urgent=Part(*_named(trace, workload, handover.urgent)),
        arrived_at=arrived_at,
        idle_nodes=handover.idle / workload.per_node,
        notice_s=handover.at - arrived_at,
        starts_s=handover.starts_at - arrived_at,
        victims=parts(handover.evictions),
        instead=parts(handover.instead),
    )


def _lost(workload: Workload, eviction: Eviction) -> float:
    """With the read that a save leads to, and without the one that an earlier save led to."""
    lost_s = eviction.redone_s
    if eviction.action == SAVE:
        lost_s += eviction.left_at - eviction.stopped_at + workload.write_s[eviction.job]
    return float(lost_s * workload.size[eviction.job] / workload.per_node / 3600)


def _named(trace: Trace, workload: Workload, job: int) -> tuple[str, str, float]:
    row, nodes = int(workload.row[job]), float(workload.size[job] / workload.per_node)
    if row == GENERATED:
        return "", "", nodes
    # SWF's are numbers, which mean nothing without their column's name.
    texts = ((key, trace.labels[key][row]) for key in ("name", "user") if key in trace.labels)
    label = ", ".join(f"{key} {text}" if text.isdecimal() else text for key, text in texts if text)
    return trace.ids[row], label, nodes
