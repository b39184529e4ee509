"""What a job's log is told of its share."""

from moorage.daemons.node.gpus.nvml import Reading
from moorage.daemons.node.gpus.tenant import Tenant
from moorage.policies.gpus.limits import advice_mib
from moorage.protocol.cluster import Enforcement
from moorage.units import format_size, format_time

_WATCHED = "a job that goes over is warned, then ended"
_HOW: dict[Enforcement, str] = {
    "driver": "the driver refuses more",
    "mps": f"MPS bounds each process, and {_WATCHED}",
    "allocator": f"PyTorch is held to that by way of PYTHONPATH, and {_WATCHED}",
    "watch": f"its use is watched, and {_WATCHED}",
    "none": "nothing enforces that here",
}
# The allocator's bound allows for a context that is up to this much larger than the job's own.
_LARGER_CONTEXT_BYTES = 320 << 20


def flag(tenant: Tenant, used_bytes: int | None = None) -> str:
    used_bytes = tenant.used_bytes if used_bytes is None else used_bytes
    mib = advice_mib(used_bytes, _LARGER_CONTEXT_BYTES * ("allocator" in tenant.use.means))
    return f"--gpu-mem={mib / 1024:g}G" if mib >= 1024 else f"--gpu-mem={mib}M"


def _gpu(tenant: Tenant, reading: Reading | None = None) -> str:
    return f"GPU {tenant.gpu}{f' ({reading.name})' if reading else ''} of {tenant.node}"


def greeting(tenant: Tenant, reading: Reading | None) -> str:
    share, how = format_size(tenant.share.size_bytes), _HOW[tenant.enforcement]
    if not reading:
        how = how.replace(_WATCHED, "its use cannot be watched, since NVML fails")
    return f"this job may use {share} of {_gpu(tenant, reading)}; {how}"


def excess(tenant: Tenant) -> str:
    used, limit = format_size(tenant.used_bytes), format_size(tenant.limit_bytes)
    leased = " with its lease" * (tenant.limit_bytes > tenant.share.size_bytes)
    return f"{used} of {_gpu(tenant)}, over its limit of {limit}{leased}"


def summary(tenant: Tenant, reading: Reading | None) -> str:
    use, share_bytes, steps = tenant.use, tenant.share.size_bytes, tenant.steps
    opening = f"of its {format_size(share_bytes)} on {_gpu(tenant, reading)} this job"
    if not use.peak_bytes:
        return f"{opening} was not seen to use any"
    peak = format_size(use.peak_bytes)
    needed = use.rest_bytes if use.rest_bytes and not use.ended else use.peak_bytes
    used = f"used {peak} at most"
    if use.rest_bytes:
        used = f"used {format_size(use.rest_bytes)} between steps, and {peak} at most in them"
        used += f"; it waited {format_time(use.waited_s)} for leases"
        used += f" and {format_time(use.paused_s)} for its turns" * (use.paused_s > 0)
    advice = f"next time ask for {flag(tenant, needed)}"
    if use.ran_out:
        most_bytes = max(share_bytes, use.peak_bytes)
        advice = f"it ran out of memory, so ask for more than {format_size(most_bytes)}"
    elif steps[0].nodes > 1:
        advice += ", or more if another of its nodes used more"
    elif use.ended:
        advice += ", or more if it was still growing"
    elif tenant.enforcement in ("driver", "mps", "allocator") and not use.rest_bytes:
        advice += ", or more if it ran out of GPU memory"
    elif use.rest_bytes and use.peak_bytes > share_bytes:
        advice += f", or {flag(tenant, use.peak_bytes)} never to wait for memory"
    return f"{opening} {used}; {advice}"
