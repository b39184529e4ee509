"""What becomes of the jobs on a GPU if one more joins them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from moorage.policies.gpus.pairs import Estimates

# harmful: slower together than in turn. latency: an inference job would miss its budget.
# memory: a tenant leases the shards that the job would take.
Objection = Literal["harmful", "latency", "memory"]

# An estimate counts against a job only if it does so with this many of its errors added.
_CONFIDENCE = 1.0


@dataclass(frozen=True)
class Tenant:
    id: int
    kind: str
    infers: bool
    shards: int
    # Shards that no job holds, and that it needs for its memory leases.
    borrowed_shards: int = 0


@dataclass(frozen=True)
class Partner:
    """A tenant and the newcomer, as if they were the only two."""

    # None for the jobs of which only their shards are known.
    id: int | None
    kind: str
    speed: float
    newcomer_speed: float
    # Both speeds; otherwise at least one is an estimate.
    measured: bool
    # Of the sum of the two.
    error: float


@dataclass(frozen=True)
class Prospect:
    """A job on a GPU. Speeds are shares of the speed alone."""

    job: int
    node: str
    gpu: int
    partners: tuple[Partner, ...]
    speed: float
    # Of every job on the GPU, where taking turns gives 1.
    summed_speed: float
    objection: Objection | None


def speeds_together(jobs: Sequence[Tenant], known: Estimates, errors: float = 0) -> list[float]:
    """The delays that a job's neighbours cause add up. `errors` are added to each estimate."""
    speeds = []
    for at, job in enumerate(jobs):
        delay = 0.0
        for other in (*jobs[:at], *jobs[at + 1 :]):
            speed, error, measured = known.of(job.kind, other.kind)
            delay += 1 / (speed if measured else min(1, speed + errors * error)) - 1
        speeds.append(1 / (1 + delay))
    return speeds


def worth(jobs: Sequence[Tenant], known: Estimates, prices: Mapping[str, float]) -> float:
    """The priced work that a GPU does in a second."""
    speeds = []
    for at, job in enumerate(jobs):
        others = (*jobs[:at], *jobs[at + 1 :])
        delay = sum(1 / known.hopes.item(known.cell(job.kind, other.kind)) - 1 for other in others)
        speeds.append(1 / (1 + delay))
    return sum(prices[job.kind] * speed for job, speed in zip(jobs, speeds, strict=True))


def objection(
    tenants: Sequence[Tenant],
    job: Tenant,
    free_shards: int,
    known: Estimates,
    slowdown: float,
    wary: bool,
) -> Objection | None:
    """If `wary`, it is enough that a latency budget is more likely broken than kept."""
    if not tenants:
        return None
    # Leases are held in turn, so only the largest has to fit.
    if free_shards - job.shards < max(tenant.borrowed_shards for tenant in tenants):
        return "memory"
    jobs = (*tenants, job)
    if any(each.infers for each in jobs):
        speeds = speeds_together(jobs, known, 0 if wary else _CONFIDENCE)
        if any(each.infers and s * slowdown < 1 for each, s in zip(jobs, speeds, strict=True)):
            return "latency"
    return "harmful" if sum(speeds_together(jobs, known, _CONFIDENCE)) < 1 else None


def partner(tenant: Tenant, job: Tenant, known: Estimates) -> Partner:
    its, ours = known.of(tenant.kind, job.kind), known.of(job.kind, tenant.kind)
    return Partner(
        id=None if tenant.id < 0 else tenant.id,
        kind=tenant.kind,
        speed=its.speed,
        newcomer_speed=ours.speed,
        measured=its.measured and ours.measured,
        error=(its.error**2 + ours.error**2) ** 0.5,
    )
