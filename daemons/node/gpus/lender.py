"""Carries out the lease policy on one GPU."""

import math
from collections.abc import Awaitable, Callable, Collection, Sequence

from moorage.daemons import audit
from moorage.daemons.node.gpus import wording
from moorage.daemons.node.gpus.tenant import Leaser, Tenant
from moorage.policies.gpus.leases import decide
from moorage.protocol import gpu as wire
from moorage.units import format_size, format_time

# A step may take this many times its longest before it counts as hung, up to a multiple of the
# site's timeout, since the job says how long that was.
_SLOWER, _MOST_TIMEOUTS = 3, 10
_EXIT_S = 3


def hear(leaser: Leaser, message: wire.FromJob, now: float) -> None:
    leaser.heard_at, leaser.lapsed = now, False
    if isinstance(message, wire.Steps):
        leaser.steps += message.steps
        leaser.budget_s = message.budget_s
        return
    if isinstance(message, wire.Leave):
        leaser.want = None
        return
    leaser.ceiling_bytes, leaser.recalled_at, leaser.nudged = None, None, False
    if isinstance(message, wire.Want):
        leaser.want, leaser.since, leaser.step_s = message, now, message.step_s
        leaser.extra_bytes = message.extra_bytes or leaser.extra_bytes
    else:
        leaser.want, leaser.has_released = None, True


def drop_gone(tenant: Tenant, now: float) -> None:
    """A process closes its socket a little before the driver has its memory back."""
    tenant.leasers = [
        leaser
        for leaser in tenant.leasers
        if leaser.left_at is None or (leaser.pid in tenant.used and now < leaser.left_at + _EXIT_S)
    ]


def note_rest(tenant: Tenant) -> None:
    """After a reading."""
    if any(leaser.ceiling_bytes is not None or leaser.lapsed for leaser in tenant.leasers):
        return
    if any(leaser.has_released for leaser in tenant.leasers):
        tenant.use.rest_bytes = max(tenant.use.rest_bytes, tenant.used_bytes)
        if tenant.used_bytes > tenant.share.size_bytes:
            tenant.say(
                f"between steps this job holds {format_size(tenant.used_bytes)}, more than its "
                f"share, and leases cover only steps; ask for {wording.flag(tenant.used_bytes)}",
                once="rest",
            )
    for leaser in tenant.leasers:
        leaser.has_released = False


def revoke_hung(tenant: Tenant, timeout_s: float, now: float) -> None:
    """What it still uses is lent to nobody, and counts against its share."""
    for leaser in tenant.leasers:
        allowed_s = min(max(timeout_s, _SLOWER * leaser.step_s), _MOST_TIMEOUTS * timeout_s)
        if leaser.recalled_at is not None and now > leaser.recalled_at + allowed_s:
            leaser.ceiling_bytes, leaser.recalled_at, leaser.lapsed = None, None, True
            tenant.say(
                f"process {leaser.pid} has lost its lease: its step has kept a neighbour waiting "
                f"for {format_time(allowed_s)}",
                once=f"revoked {leaser.pid}",
            )
            job, gpu = str(tenant.job), tenant.gpu
            audit.record(
                "revoke-lease", "its step hangs", fold=True, job=job, gpu=gpu, for_s=allowed_s
            )


async def lend(
    tenants: Sequence[Tenant],
    capacity_bytes: int | None,
    paused: Collection[int],
    now: float,
    bound: Callable[[Tenant], Awaitable[None]],
) -> float:
    """Returns when to look again. `bound` tells the driver of a tenant's new limit."""
    leasers = {leaser.pid: (tenant, leaser) for tenant in tenants for leaser in tenant.leasers}
    if not leasers:
        return math.inf
    is_read = capacity_bytes is not None
    shares = {tenant.job: tenant.share.size_bytes for tenant in tenants}
    processes = [process for tenant in tenants for process in tenant.processes()]
    decision = decide(capacity_bytes, shares, processes, paused, now)
    for pid, ceiling_bytes in decision.grants.items():
        tenant, leaser = leasers[pid]
        leaser.rest_bytes = tenant.used.get(pid, 0)
        if _is_beyond_mps(tenant, leaser):
            continue
        tenant.use.waited_s += now - leaser.since
        leaser.want, leaser.since, leaser.is_stuck = None, now, False
        leaser.ceiling_bytes = ceiling_bytes
        await bound(tenant)
        extra_bytes = ceiling_bytes - leaser.rest_bytes if is_read else None
        leaser.send(wire.Grant(extra_bytes))
    for pid, when_idle in decision.recalls.items():
        _, leaser = leasers[pid]
        if leaser.recalled_at is None and not (when_idle and leaser.nudged):
            leaser.nudged, leaser.recalled_at = True, None if when_idle else now
            leaser.send(wire.Recall(when_idle))
    stuck = {leasers[pid][0] for pid in decision.stuck}
    for pid, most_bytes in sorted(decision.stuck.items(), key=lambda e: -leasers[e[0]][0].job):
        tenant, leaser = leasers[pid]
        lack = (
            f"a step takes {format_size(leaser.extra_bytes)} more, and GPU {tenant.gpu} has only "
            f"{format_size(most_bytes)} that is no other job's"
        )
        if len(stuck) == len(tenants):
            # No neighbour will ever end, so the youngest job gives up.
            _deny(tenant, leaser, lack)
            break
        leaser.is_stuck = True
        tenant.say(f"{lack}; this job waits until a neighbour ends", once="stuck")
    return decision.again_at


def _is_beyond_mps(tenant: Tenant, leaser: Leaser) -> bool:
    cap_bytes, extra_bytes = tenant.use.cap_bytes, leaser.want and leaser.want.extra_bytes
    if cap_bytes is None or not extra_bytes or leaser.rest_bytes + extra_bytes <= cap_bytes:
        return False
    _deny(tenant, leaser, f"MPS lets a process of this job have {format_size(cap_bytes)}")
    return True


def _deny(tenant: Tenant, leaser: Leaser, reason: str) -> None:
    leaser.want, leaser.is_stuck = None, False
    flag = wording.flag(tenant.used_bytes + leaser.extra_bytes)
    leaser.send(wire.Denied(f"no lease: {reason}; ask for {flag}, or make the step smaller"))
