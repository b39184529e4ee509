"""Why a job was placed or deferred, and how it fares on its GPU, in words."""

from collections.abc import Iterable, Mapping

from moorage.policies.gpus.steering import Deferral, Placement, Prospect
from moorage.protocol.questions import GpuStatus
from moorage.units import format_count, format_size, format_time

# Jobs' ids, by their raw ids.
Ids = Mapping[int, str]

_OBJECTIONS = {
    None: "",
    "harmful": ", which is less than taking turns",
    "latency": ", and inference would miss its latency budget",
    "memory": ", and it would take memory that a tenant leases",
}
_VERDICTS = {
    "alone": "",
    "trial": "its GPU's jobs are being timed, each alone and all together",
    "together": "its GPU's jobs run together",
    "turns": "its GPU's jobs take turns",
    "yielding": "training on its GPU pauses, since inference is over its latency budget",
}


def _prospect(prospect: Prospect, ids: Ids) -> str:
    if not prospect.partners:
        return f"has a GPU of {prospect.node} to itself"
    others = ", ".join(f"job {ids.get(p.id or 0, p.id)}" for p in prospect.partners)
    source = "measured" if all(p.measured for p in prospect.partners) else "estimated"
    return (
        f"runs beside {others} on {prospect.node}, where speeds add up to "
        f"{prospect.summed_speed:.2f} ({source}){_OBJECTIONS[prospect.objection]}"
    )


def placement(placed: Placement, ids: Ids) -> str:
    usual = placed.instead_of
    who = "it" if usual.job == placed.job else f"job {ids[usual.job]}"
    passed = f", ahead of {format_count(len(placed.passes), 'job')}" * bool(placed.passes)
    return (
        f"steered{passed}: it {_prospect(placed.chosen, ids)}; "
        f"as Slurm would have it, {who} {_prospect(usual, ids)}"
    )


def deferral(deferred: Deferral, ids: Ids) -> str:
    return f"kept waiting for a better place: if started now, it {_prospect(deferred.avoided, ids)}"


def standing(job: str, gpus: Iterable[GpuStatus]) -> str:
    """Empty for a job that is no tenant."""
    for gpu in gpus:
        for tenant in (tenant for tenant in gpu.tenants if tenant.id == job):
            used, share = format_size(tenant.used_bytes), format_size(tenant.share_bytes)
            parts = [f"it uses {used} of GPU {gpu.index} of {gpu.node}, with a share of {share}"]
            if tenant.state == "stuck":
                parts.append("its next step, and so any save, waits until a neighbour ends")
            if verdict := _VERDICTS[gpu.verdict]:
                known = gpu.summed_speed is not None
                added = (
                    f" (together their speeds add up to {gpu.summed_speed:.2f})" if known else ""
                )
                parts.append(verdict + added)
            if tenant.latency_seconds and tenant.budget_seconds:
                took, budget = map(format_time, (tenant.latency_seconds, tenant.budget_seconds))
                parts.append(f"95% of its requests take {took} or less, against {budget}")
            return "; ".join(parts)
    return ""
