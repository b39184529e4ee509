"""Who may be urgent and who may be a victim. Each check gives its reason for a no, or None."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moorage.policies.cluster import Job
from moorage.units import format_time

ANY = "*"


@dataclass(frozen=True)
class UrgentRule:
    """A job must match every list. job_submit.lua applies the same rules at submit."""

    max_nodes: int
    users: tuple[str, ...] = (ANY,)
    accounts: tuple[str, ...] = (ANY,)
    qos: tuple[str, ...] = (ANY,)
    partitions: tuple[str, ...] = (ANY,)
    min_deadline_s: float = 0


@dataclass(frozen=True)
class VictimRule:
    partitions: tuple[str, ...] = ()
    qos: tuple[str, ...] = (ANY,)
    min_run_s: float = 0
    max_evictions: int = 3
    may_cancel: bool = False


def _allows(listed: Sequence[str], *names: str) -> bool:
    return ANY in listed or all(name in listed for name in names)


def _folded(listed: Sequence[str]) -> list[str]:
    """Slurm ignores the case of accounts and QOS. A job has them in lower case."""
    return [name.lower() for name in listed]


def _matching(job: Job, rules: Sequence[UrgentRule]) -> list[UrgentRule]:
    return [
        rule
        for rule in rules
        if _allows(rule.users, job.user)
        and _allows(_folded(rule.accounts), job.account)
        # From Slurm 24.11 a waiting job may name several.
        and _allows(_folded(rule.qos), *job.qos.split(","))
        and _allows(rule.partitions, *job.partitions)
    ]


def most_nodes(job: Job, rules: Sequence[UrgentRule]) -> int:
    """For it and its user's other urgent jobs together."""
    deadline_s = job.request.urgent_s or 0
    in_time = (rule for rule in _matching(job, rules) if deadline_s >= rule.min_deadline_s)
    return max((rule.max_nodes for rule in in_time), default=0)


def why_not_urgent(
    job: Job, nodes: int, nodes_held: int, rules: Sequence[UrgentRule]
) -> str | None:
    """`nodes_held` is what the user's other urgent jobs have, so splitting a job wins nothing."""
    matching = _matching(job, rules)
    if not matching:
        return "no [[urgent]] rule of the site covers its user, account, QOS and partition"
    shortest_s = min(rule.min_deadline_s for rule in matching)
    if (job.request.urgent_s or 0) < shortest_s:
        return f"the shortest deadline that the site allows it is {format_time(shortest_s)}"
    most = most_nodes(job, rules)
    if nodes + nodes_held > most:
        return (
            f"it needs {nodes} or more nodes, its user's other urgent jobs hold {nodes_held}, "
            f"and the site allows {most}"
        )
    return None


def rightly_urgent(jobs: Iterable[Job], rules: Sequence[UrgentRule]) -> set[str]:
    """The running urgent jobs that are within their users' rights, oldest first.

    Slurm starts any job on idle nodes, and the flag alone must not shield one from preemption.
    """
    held: Counter[int] = Counter()
    within = set()
    running = (
        job
        for job in jobs
        if job.request.urgent_s is not None and job.state not in ("PENDING", "COMPLETING")
    )
    for job in sorted(running, key=lambda job: job.started_at or 0):
        if why_not_urgent(job, len(job.nodes), held[job.uid], rules) is None:
            held[job.uid] += len(job.nodes)
            within.add(job.id)
    return within


def why_protected(job: Job, evictions: int, rule: VictimRule, now: float) -> str | None:
    if job.state != "RUNNING" or job.started_at is None:
        return f"it is {job.state.lower()}"
    if not _allows(rule.partitions, *job.partitions):
        return "its partition is not preemptible"
    if not _allows(_folded(rule.qos), job.qos):
        return "its QOS is not preemptible"
    if job.reservation:
        return "it runs in a reservation"
    if not job.requeueable and not rule.may_cancel:
        return "it cannot be requeued, and the site does not let such jobs be cancelled"
    if max(0, now - job.started_at) < rule.min_run_s:
        return f"it has run for less than {format_time(rule.min_run_s)}"
    if evictions >= rule.max_evictions:
        return f"it has reached the site's cap of {rule.max_evictions} evictions"
    return None
