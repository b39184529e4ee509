"""The demo's figures, which are also its JSON, and the checks on them."""

from collections.abc import Mapping

import msgspec

from moorage.demo.queue import Queue
from moorage.demo.workload import DEADLINE_S, URGENT
from moorage.protocol.questions import Quote

# The library prints this in the job's output when it gets a notice.
_NOTICE = "notice of preemption"


class Victim(msgspec.Struct, frozen=True):
    name: str
    id: str
    nodes: int
    notified: bool
    repeated_steps: int
    repeated_node_seconds: float
    result: str | None


class Outcome(msgspec.Struct, frozen=True):
    time_to_start_s: float
    victims: tuple[Victim, ...]
    repeated_steps: int
    repeated_node_seconds: float
    # From the urgent job's submission.
    all_done_s: float


class Check(msgspec.Struct, frozen=True):
    name: str
    passed: bool
    detail: str


class Report(msgspec.Struct, frozen=True):
    passed: bool
    checks: tuple[Check, ...]
    deadline_s: int
    plan: Quote | None
    moorage: Outcome
    slurm: Outcome
    unbroken: Mapping[str, str | None]
    wall_s: float
    images: Mapping[str, str] | None = None


def outcome_of(queue: Queue) -> Outcome:
    """Of a run whose jobs are all done."""
    victims = []
    for name, entry in queue.entries.items():
        # A job can be preempted before it has logged a line, so Slurm's count says who was.
        if entry.job.restarts:
            task, repeats_s = entry.task, entry.log.repeats_s()
            victims.append(
                Victim(
                    name=name,
                    id=entry.job.id,
                    nodes=task.nodes,
                    notified=_NOTICE in queue.output(task),
                    repeated_steps=len(repeats_s),
                    repeated_node_seconds=round(task.nodes * sum(repeats_s), 1),
                    result=entry.log.result,
                )
            )
    urgent = queue.entries[URGENT.name]
    done_at = max(entry.log.written_at for entry in queue.entries.values())
    return Outcome(
        time_to_start_s=round(urgent.log.attempts[0].started_at - urgent.submitted_at, 3),
        victims=tuple(victims),
        repeated_steps=sum(victim.repeated_steps for victim in victims),
        repeated_node_seconds=round(sum((v.repeated_node_seconds for v in victims), 0.0), 1),
        all_done_s=round(done_at - urgent.submitted_at, 1),
    )


def checks(
    moorage: Outcome, slurm: Outcome, unbroken: Mapping[str, str | None]
) -> tuple[Check, ...]:
    return (
        _on_time(moorage),
        _nothing_repeated(moorage),
        _bit_equal({"Moorage": moorage, "Slurm alone": slurm}, unbroken),
    )


def _on_time(outcome: Outcome) -> Check:
    took_s = outcome.time_to_start_s
    detail = f"the urgent job started after {took_s:.2f} s, against a deadline of {DEADLINE_S} s"
    return Check("on_time", took_s <= DEADLINE_S, detail)


def _nothing_repeated(outcome: Outcome) -> Check:
    notified = [victim for victim in outcome.victims if victim.notified]
    faults = [
        f"{victim.name} had a notice, and still repeated {victim.repeated_steps} of its steps"
        for victim in notified
        if victim.repeated_steps
    ]
    if not notified:
        faults.append("no victim had a notice")
    names = ", ".join(victim.name for victim in notified)
    detail = "; ".join(faults) or f"no notified victim ({names}) repeated a step"
    return Check("nothing_repeated", not faults, detail)


def _bit_equal(outcomes: Mapping[str, Outcome], unbroken: Mapping[str, str | None]) -> Check:
    faults = [
        f"under {title}, {victim.name} ended with {victim.result}, "
        f"and its unbroken run with {unbroken.get(victim.name)}"
        for title, outcome in outcomes.items()
        for victim in outcome.victims
        if victim.result is None or victim.result != unbroken.get(victim.name)
    ]
    detail = "; ".join(faults) or "every victim's result is bit-equal to an unbroken run's"
    return Check("bit_equal", not faults, detail)
