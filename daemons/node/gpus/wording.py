"""What a job's log is told of its share."""

from moorage.daemons.node.gpus.tenant import Tenant
from moorage.policies.gpus.limits import advice_mib
from moorage.protocol.cluster import Enforcement
from moorage.units import format_size, format_time

_WATCHED = "a job that goes over is warned, then ended"
_HOW: dict[Enforcement, str] = {
    "driver": "the driver refuses more",
    "mps": f"MPS bounds each process, and {_WATCHED}",
    "allocator": f"PyTorch's allocator is held to that, and {_WATCHED}",
    "watch": f"its use is watched, and {_WATCHED}",
    "none": "nothing enforces that here",
}
# A job that came this near its limit may have been refused more.
_NEAR = 0.9


def flag(used_bytes: int) -> str:
    mib = advice_mib(used_bytes)
    return f"--gpu-mem={mib / 1024:g}G" if mib >= 1024 else f"--gpu-mem={mib}M"


def greeting(tenant: Tenant, gpu: str, is_watched: bool) -> str:
    share, how = format_size(tenant.share.size_bytes), _HOW[tenant.enforcement]
    if not is_watched:
        how = how.replace(_WATCHED, "its use cannot be watched, since NVML fails")
    return f"this job may use {share} of {gpu}; {how}"


def excess(tenant: Tenant) -> str:
    used, limit = format_size(tenant.used_bytes), format_size(tenant.limit_bytes)
    leased = " with its lease" * (tenant.limit_bytes > tenant.share.size_bytes)
    return f"{used} of GPU {tenant.gpu}, over its limit of {limit}{leased}"


def summary(tenant: Tenant, gpu: str) -> str:
    use, share_bytes = tenant.use, tenant.share.size_bytes
    opening = f"of its {format_size(share_bytes)} on {gpu} this job"
    if not use.peak_bytes:
        return f"{opening} was not seen to use any"
    peak = format_size(use.peak_bytes)
    needed = use.rest_bytes if use.rest_bytes and not use.ended else use.peak_bytes
    used = f"used {peak} at most"
    if use.rest_bytes:
        used = f"used {format_size(use.rest_bytes)} between steps, and {peak} at most in them"
        used += f"; it waited {format_time(use.waited_s)} for leases"
        used += f" and {format_time(use.paused_s)} for its turns" * (use.paused_s > 0)
    advice = f"next time ask for {flag(needed)}"
    is_capped = tenant.enforcement in ("driver", "mps", "allocator") and not use.rest_bytes
    if use.ended or (is_capped and needed > _NEAR * share_bytes):
        advice += ", or more if it was cut short"
    elif is_capped:
        advice += ", or more if it ran out of GPU memory"
    elif use.rest_bytes and use.peak_bytes > share_bytes:
        advice += f", or {flag(use.peak_bytes)} never to wait for memory"
    return f"{opening} {used}; {advice}"
