"""The planner's decisions as sentences, with their numbers."""

import math
from collections.abc import Sequence

from moorage.daemons.audit import Fact
from moorage.daemons.planner.state import Eviction
from moorage.daemons.planner.survey import Survey
from moorage.policies.clearing import SAVE, Clearing, Shortfall, loss_of
from moorage.policies.cluster import Job
from moorage.policies.needs import TASKS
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
    if priced.share < 1:
        nodes = f"{priced.share:.0%} of {nodes}"
    text = f"{nodes}, {since}; a kill loses {format_work(priced.kill_loss)}"
    if priced.save_s is not None and priced.save_loss is not None:
        source = "measured, with margin" if priced.measured else "the site's default"
        what = "a capture, flushed behind the hand-over," if priced.flushes_behind else "a save"
        text += (
            f"; {what} takes {format_time(priced.save_s)} ({source}) and costs "
            f"{format_work(priced.save_loss)} at a trust of {priced.trust:.0%}"
        )
    return text


def price_facts(priced: Price) -> dict[str, Fact]:
    """The same numbers, for an audit line."""
    return {
        "node_count": priced.nodes,
        "unsaved_s": priced.unsaved_s,
        "kill_loss_node_s": priced.kill_loss,
        "save_s": priced.save_s,
        "save_loss_node_s": priced.save_loss,
    }


def plan_facts(survey: Survey, job: Job, clearing: Clearing) -> dict[str, Fact]:
    return {
        "nodes": hostlist(clearing.nodes),
        "victims": ",".join(clearing.victims),
        "loss_node_s": clearing.loss,
        "saves_s": clearing.seconds,
        "within_s": survey.deadline_of(job) - survey.now,
        "gap": clearing.gap,
    }


def urgency(job: Job) -> str:
    return f"it is to start within {format_time(job.request.urgent_s or 0)}"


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
    if clearing.gap:
        text += f". The plan is {_gap(clearing)}"
    elif survey.config.preemption.delay_price:
        text += ". No plan without it costs less, with delay at the site's price"
    else:
        text += ". No plan without it loses less"
    if survey.settings.private_jobs:
        return text
    return f"{text}. Passed over: " + "; ".join(f"job {j} ({price(spared[j])})" for j in cheapest)


def plan(clearing: Clearing) -> str:
    nodes = hostlist(clearing.nodes)
    if clearing.switches > 1:
        nodes += f" (on {clearing.switches} switches)"
    if clearing.victims:
        victims = ", ".join(f"{job} ({action})" for job, action in clearing.victims.items())
        text = f"free {nodes} by evicting {victims}, at a loss of {format_work(clearing.loss)}"
    else:
        text = f"{nodes} can be had without evicting anyone"
    if clearing.awaited:
        text += f", {awaiting(list(clearing.awaited), max(clearing.awaited.values()))}"
    return f"{text}; this is {_gap(clearing)}" if clearing.gap else text


def awaiting(jobs: Sequence[str], stopped_by: float) -> str:
    who = f"job {jobs[0]} has" if len(jobs) == 1 else f"jobs {', '.join(jobs)} have"
    return f"once {who} ended, by {format_clock(stopped_by)} at the latest"


def _gap(clearing: Clearing) -> str:
    share = math.ceil(clearing.gap * 1000) / 1000
    return f"the best found in the time for planning, with a gap of at most {share:.1%}"


def shortfall(survey: Survey, lack: Shortfall) -> str:
    text = f"it needs {format_count(lack.need, 'node')}"
    if lack.usable < lack.need:
        return f"{text}, and only {lack.usable} that suit it are up and not reserved"
    if lack.lacking:
        what = lack.lacking if lack.lacking == TASKS else f"count of {lack.lacking}"
        text += f" or more, and those that can be freed have no room for its {what}"
    elif lack.obtainable >= lack.need:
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
