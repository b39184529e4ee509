"""What the planner is told of a GPU's tenants."""

from collections.abc import Sequence

from moorage.daemons.node.gpus.nvml import Reading
from moorage.daemons.node.gpus.referee import Referee
from moorage.daemons.node.gpus.tenant import Tenant
from moorage.policies.gpus import turns
from moorage.protocol.cluster import GpuReport, TenantReport, TenantState

_NEWS = ("stuck", "ending", "leaving")


def report(
    index: int,
    tenants: Sequence[Tenant],
    reading: Reading | None,
    other_bytes: int,
    referee: Referee,
) -> GpuReport:
    return GpuReport(
        index,
        tuple(_tenant(tenant, referee) for tenant in tenants),
        name=reading.name if reading else "",
        total_bytes=reading.total_bytes if reading else 0,
        other_bytes=other_bytes,
        verdict=referee.rota.verdict,
        summed_speed=turns.summed_speed(referee.rota),
    )


def outline(gpus: Sequence[GpuReport]) -> list[object]:
    """What must be told at once. A job that steps cannot make it change at each step."""
    return [
        (
            *(
                gpu.index,
                gpu.verdict,
                t.raw_id,
                t.restarts,
                t.enforcement,
                t.state in _NEWS and t.state,
            ),
            *(bool(t.peak_bytes), bool(t.needs_bytes), len(t.speeds)),
        )
        for gpu in gpus
        for t in gpu.tenants
    ]


def _state(tenant: Tenant, referee: Referee) -> TenantState:
    if tenant.is_leaving:
        return "leaving"
    if tenant.is_ending:
        return "ending"
    if tenant.is_stuck:
        return "stuck"
    if tenant.offence and tenant.used_bytes > tenant.limit_bytes:
        return "over"
    if tenant.job in referee.rota.paused:
        return "paused"
    return "waiting" if any(leaser.want for leaser in tenant.leasers) else "running"


def _tenant(tenant: Tenant, referee: Referee) -> TenantReport:
    pace_s, infers = referee.paces.get(tenant.job), tenant.share.infers
    speeds = ((other, s) for (job, other), s in referee.speeds.items() if job == tenant.job)
    return TenantReport(
        *tenant.attempt,
        share_bytes=tenant.share.size_bytes,
        enforcement=tenant.enforcement,
        infers=infers,
        state=_state(tenant, referee),
        used_bytes=tenant.used_bytes,
        peak_bytes=tenant.use.peak_bytes,
        leased_bytes=max(0, min(tenant.used_bytes, tenant.limit_bytes) - tenant.share.size_bytes),
        needs_bytes=tenant.needs_bytes,
        steps_per_s=1 / pace_s if pace_s and not infers else None,
        latency_s=pace_s if infers else None,
        budget_s=turns.budget_s(referee.rota, tenant.job, referee.terms) if infers else None,
        speeds=tuple(speeds),
    )
