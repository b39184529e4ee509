"""When to tell a job that its time limit is near, and when Slurm will have stopped it."""

from moorage.policies.cluster import Job, Machine

# Time to see the answer and requeue the job before Slurm ends it.
REQUEUE_S = 5
# slurmctld looks for jobs that are past their limit every 30 s, in a loop that wakes each second.
_ENFORCED_WITHIN_S = 32


def notice_at(job: Job, save_s: float, lead_s: float) -> float | None:
    """Early enough to save, but never in the first half of a short job."""
    if job.started_at is None or job.ends_at is None or job.time_limit_s is None:
        return None
    return job.ends_at - min(max(lead_s, save_s + REQUEUE_S), job.time_limit_s / 2)


def stopped_by(job: Job, machine: Machine) -> float | None:
    """None for a job with no limit, or whose clock stands still."""
    if job.state != "RUNNING" or job.ends_at is None or job.time_limit_s is None:
        return None
    partitions = [machine.partitions[p] for p in job.partitions if p in machine.partitions]
    over_s = max((partition.over_time_s for partition in partitions), default=0)
    return job.ends_at + over_s + _ENFORCED_WITHIN_S
