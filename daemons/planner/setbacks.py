"""What can go wrong with a hand-over's plan once it is under way."""

import math
from dataclasses import replace

from moorage.daemons.planner.state import Handover
from moorage.daemons.planner.survey import Survey
from moorage.policies import rights
from moorage.policies.clearing import Clearing, Shortfall, is_room
from moorage.policies.cluster import Demand, Job, Machine
from moorage.policies.usability import latest_starts, usable_nodes
from moorage.slurm.actions import reservation_for
from moorage.slurm.values import hostlist

# Slurm's full scheduling pass runs once a minute by default.
START_WITHIN_S = 75
# Its quick pass follows every end of a job, within a few seconds.
_USUALLY_STARTS_S = 10
# Room for a new plan, and for saves whose time has not been measured.
_REPLAN_S = 30


def on_nodes(demand: Demand, handover: Handover) -> Demand:
    return replace(
        demand,
        required=demand.required.union(handover.nodes),
        max_nodes=min(len(handover.nodes), demand.max_nodes or len(handover.nodes)),
    )


def still_awaited(survey: Survey, handover: Handover) -> list[str]:
    return [job for job, each in handover.awaited.items() if survey.attempt(job, each.restarts)]


def lost_nodes(survey: Survey, handover: Handover, demand: Demand, machine: Machine) -> str | None:
    """What has changed since planning, so that these nodes would not start the job."""
    demand = replace(on_nodes(demand, handover), waits_for_boot=True)
    # While it waits, its victims are not chosen yet.
    staying = [
        job
        for job in survey.jobs.values()
        if job.nodes and job.state != "COMPLETING" and handover.stage != "waiting"
        if job.id not in handover.victims and job.id not in handover.awaited
    ]
    if is_room(demand, machine, staying, survey.now):
        return None
    losses = []
    for partition in filter(None, map(machine.partitions.get, demand.partitions)):
        latest = latest_starts(demand, partition, machine, survey.now)
        names = (node.name for node in usable_nodes(demand, partition))
        losses.append(
            {*handover.nodes} - {n for n in names if latest.get(n, math.inf) >= survey.now}
        )
    lost = min(losses, key=len, default=None)
    return f"it can no longer use {hostlist(lost)}" if lost else "its request has changed"


def clear_ahead_of_waiters(
    survey: Survey, demand: Demand, machine: Machine, deadline: float, whole_curve: bool = False
) -> tuple[Clearing | Shortfall, list[Handover]]:
    """With the hand-overs that must give way: less pressed ones that have told no victim yet."""
    clearing = survey.clear(demand, machine, deadline, whole_curve=whole_curve)
    waiters = {
        reservation_for(each.job): each
        for each in survey.state.handovers.values()
        if each.stage == "waiting" and each.deadline > deadline
    }
    if isinstance(clearing, Clearing) or not waiters:
        return clearing, []
    others = tuple(each for each in machine.reservations if each.name not in waiters)
    machine = replace(machine, reservations=others)
    clearing = survey.clear(demand, machine, deadline, whole_curve=whole_curve)
    nodes = set(clearing.nodes if isinstance(clearing, Clearing) else ())
    return clearing, [each for each in waiters.values() if nodes.intersection(each.nodes)]


def cheaper_elsewhere(
    survey: Survey, handover: Handover, demand: Demand, machine: Machine
) -> Clearing | None:
    """A wait can be long, and other jobs end meanwhile."""
    reserved = on_nodes(demand, handover)
    here = survey.clear(reserved, machine, handover.deadline, reserved=True)
    if not isinstance(here, Clearing) or not here.victims:
        return None
    other = survey.clear(replace(demand, max_nodes=reserved.max_nodes), machine, handover.deadline)
    if not isinstance(other, Clearing) or set(other.nodes) == set(here.nodes):
        return None
    price = survey.config.preemption.delay_price
    return other if other.loss + price * other.seconds < here.loss + price * here.seconds else None


def must_go_elsewhere(survey: Survey, handover: Handover, demand: Demand, machine: Machine) -> bool:
    other = survey.clear(demand, machine, handover.deadline)
    if not isinstance(other, Clearing):
        return False
    # More victims are a last resort, taken while they still have the time to save.
    last_moment = survey.budget_s(handover.deadline) <= other.seconds + _REPLAN_S
    return last_moment or not other.victims or survey.now > handover.busy_at


def is_crowded_out(survey: Survey, handover: Handover) -> bool:
    """Whether the jobs that were left on its nodes seem to keep it from starting."""
    if all(job.nodes.isdisjoint(handover.nodes) for job in survey.placed_jobs()):
        return False
    pressed = survey.budget_s(handover.deadline) <= survey.config.saves.default_time + _REPLAN_S
    return survey.now > handover.busy_at + (_USUALLY_STARTS_S if pressed else START_WITHIN_S)


def no_longer_allowed(survey: Survey, handover: Handover, job: Job) -> str | None:
    if (mode := survey.config.preemption.mode) != "enforce":
        return f"preemption.mode is now {mode}"
    if refusal := rights.why_not_urgent(job, len(handover.nodes), 0, survey.urgent_rules()):
        return f"it may no longer preempt: {refusal}"
    for name, each in handover.victims.items():
        victim = survey.attempt(name, each.restarts)
        if victim and (protection := survey.why_protected(victim, job.eligible_at)):
            return f"job {name} is now protected: {protection}"
    return None


def escaped_job(survey: Survey, handover: Handover) -> str | None:
    """A victim, or an awaited job, that will not leave as planned."""
    for victim, each in handover.victims.items():
        if job := survey.attempt(victim, each.restarts):
            eviction = survey.state.evictions.get(victim)
            if eviction is None:
                return f"the notice to job {victim} ran out"
            if not eviction.cancel and not job.requeueable:
                return f"job {victim} can no longer be requeued"
    for name in still_awaited(survey, handover):
        job, planned = survey.jobs[name], handover.awaited[name]
        put_off = job.state != "RUNNING" or (job.ends_at or math.inf) > planned.ends_at
        if put_off or survey.now > planned.stopped_by:
            return f"job {name} does not end in time after all"
    return None
