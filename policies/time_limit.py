"""When to tell a job that its time limit is near."""

from moorage.policies.cluster import Job

# Time to see the answer and requeue the job before Slurm ends it.
REQUEUE_S = 5


def notice_at(job: Job, save_s: float, lead_s: float) -> float | None:
    """Early enough to save, but never in the first half of a short job."""
    if job.started_at is None or job.ends_at is None or job.time_limit_s is None:
        return None
    return job.ends_at - min(max(lead_s, save_s + REQUEUE_S), job.time_limit_s / 2)
