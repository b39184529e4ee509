"""Audit lines for decisions, alike whether they are acted on or only observed."""

from moorage.daemons import audit
from moorage.daemons.planner import explain
from moorage.daemons.planner.survey import Survey
from moorage.policies.clearing import SAVE, Clearing
from moorage.policies.cluster import Job
from moorage.protocol.job import Reason


def audit_mark(
    survey: Survey,
    job: Job,
    reason: Reason,
    cause: str,
    deadline: float,
    save: bool,
    outcome: audit.Outcome,
) -> None:
    ask = survey.reports.checkpointing(job.parts, job.restarts).ask if save else None
    facts = {
        **_attempt(job),
        "reason": reason,
        "asked_by": ask,
        "within_s": deadline - survey.now,
        **explain.price_facts(survey.price(job)),
    }
    audit.record("mark", cause, outcome=outcome, fold=False, **facts)
    if save and reason == "preemption" and (behind := survey.observed_price(job)):
        facts = {**_attempt(job), "capture_s": behind.save_s}
        audit.record("pace-flusher", cause, outcome="observed", fold=False, **facts)


def observe_handover(survey: Survey, job: Job, clearing: Clearing) -> None:
    facts = {**_attempt(job), **explain.plan_facts(survey, job, clearing)}
    audit.record("reserve", explain.urgency(job), outcome="observed", fold=False, **facts)
    cause, cutoff = f"for urgent job {job.id}", survey.now + clearing.budget_s
    for name, action in clearing.victims.items():
        victim = survey.jobs[name]
        audit_mark(survey, victim, "preemption", cause, cutoff, action == SAVE, "observed")
        observe_stop(victim, "preemption", cause)


def observe_stop(job: Job, reason: Reason, cause: str) -> None:
    action: audit.Action = "requeue" if job.requeueable else "cancel"
    audit.record(action, cause, outcome="observed", fold=False, reason=reason, **_attempt(job))


def _attempt(job: Job) -> dict[str, audit.Fact]:
    return {"job": job.id, "restarts": job.restarts, "uid": job.uid}
