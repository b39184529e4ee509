"""The planner's decisions as sentences, with their numbers."""

from moorage.daemons.planner.state import Eviction
from moorage.daemons.planner.survey import Survey
from moorage.policies.clearing import SAVE, Clearing, Shortfall, loss_of
from moorage.policies.cluster import Job
from moorage.policies.pricing import Price
from moorage.slurm.values import hostlist
from moorage.units import format_clock, format_count, format_time, format_work

# How many of the jobs passed over, or in the way, are named.
_NAMED = 3


def price(priced: Price) -> str:
    age = format_time(priced.unsaved_s)
    if not priced.requeueable:
        since = f"cannot be requeued, so all its {age} are a total loss"
    elif priced.checkpointed:
        since = f"last durable checkpoint {age} ago"
    else:
        since = f"no checkpoint since it started {age} ago"
    nodes = format_count(priced.nodes, "node")
    text = f"{nodes}, {since}; a kill loses {format_work(priced.kill_loss)}"
    if priced.save_s is not None and priced.save_loss is not None:
        source = "measured, with margin" if priced.measured else "the site's default"
        what = "a capture, flushed behind the hand-over," if priced.flushes_behind else "a save"
        text += (
            f"; {what} takes {format_time(priced.save_s)} ({source}) and costs "
            f"{format_work(priced.save_loss)} at a trust of {priced.trust:.0%}"
        )
    return text


def standing(survey: Survey, job: Job) -> str:
    text = price(survey.price(job))
    if observed := survey.observed_price(job):
        text += (
            "; flushing behind the hand-over is only observed here, and would free its nodes "
            f"in {format_time(observed.save_s or 0)}"
        )
    return text


def choice(survey: Survey, clearing: Clearing, victim: str) -> str:
    """Why this job, and not the next cheapest."""
    text = standing(survey, survey.jobs[victim])
    spared = {job: survey.price(survey.jobs[job]) for job in clearing.spared}
    cheapest = sorted(spared, key=lambda job: loss_of(spared[job], SAVE))[:_NAMED]
    if not cheapest:
        return f"{text}. No other job could have been chosen"
    if survey.settings.private_jobs:
        return f"{text}. No plan without it loses less"
    others = "; ".join(f"job {job} ({price(spared[job])})" for job in cheapest)
    return f"{text}. No plan without it loses less. Passed over: {others}"


def plan(clearing: Clearing) -> str:
    nodes = hostlist(clearing.nodes)
    if not clearing.victims:
        return f"{nodes} can be had without evicting anyone"
    victims = ", ".join(f"{job} ({action})" for job, action in clearing.victims.items())
    return f"free {nodes} by evicting {victims}, at a loss of {format_work(clearing.loss)}"


def shortfall(survey: Survey, lack: Shortfall) -> str:
    text = f"it needs {format_count(lack.need, 'node')}"
    if lack.usable < lack.need:
        return f"{text}, and only {lack.usable} that suit it are up and not reserved"
    if lack.obtainable >= lack.need:
        text += ", and one that it asks for by name cannot be freed"
    else:
        text += f", and only {lack.obtainable} can be freed"
    in_the_way = [
        f"job {job} is protected: {survey.why_protected(survey.jobs[job])}"
        for job in lack.protected[:_NAMED]
    ]
    if len(lack.protected) > _NAMED:
        in_the_way.append(f"{len(lack.protected) - _NAMED} more are too")
    return "; ".join([text, *in_the_way])


def notice(eviction: Eviction) -> str:
    by = format_clock(eviction.deadline)
    if eviction.reason == "preemption":
        return f"moorage: notice of preemption {eviction.cause}: save by {by}"
    then = "it will be requeued" if eviction.wait else "it then ends"
    return f"moorage: notice of time limit: save by {by}; {then}"


def farewell(eviction: Eviction, priced: Price, now: float) -> str:
    """Why an attempt was stopped, and what it lost."""
    what = "preempted" if eviction.reason == "preemption" else "stopped"
    lost = f"lost {format_time(priced.unsaved_s)} of work ({format_work(priced.kill_loss)})"
    since = "its last durable checkpoint" if priced.checkpointed else "its start"
    if eviction.answer == "stopped":
        outcome = "it saved a checkpoint and lost no work"
    elif eviction.answer == "captured":
        outcome = "it captured a checkpoint, and is held until that is durable"
    elif eviction.answer == "declared":
        after_s = now - (eviction.answered_at or now)
        outcome = f"it saved a checkpoint and lost the {format_time(after_s)} of work after it"
    elif eviction.answer == "failed":
        outcome = f"its save failed, and it {lost} since {since}"
    elif eviction.answer == "pending":
        outcome = f"it did not save by {format_clock(eviction.deadline)}, and {lost} since {since}"
    else:
        outcome = f"it {lost} since {since}"
    fate = "it cannot be requeued, and is cancelled" if eviction.cancel else "it is requeued"
    return f"{what} at {format_clock(now)} {eviction.cause}; {outcome}; {fate}"
