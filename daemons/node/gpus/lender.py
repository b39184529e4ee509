"""Carries out the lease policy on one GPU."""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace

from moorage.daemons import audit
from moorage.daemons.node.gpus import wording
from moorage.daemons.node.gpus.tenant import Leaser, Tenant
from moorage.policies.gpus.leases import Decision, Process, decide
from moorage.protocol import gpu as wire
from moorage.units import format_size, format_time

# A step may take this many times its longest before it counts as hung, up to a multiple of the
# site's timeout, since the job says how long that was.
_SLOWER, MOST_TIMEOUTS = 3, 10
_EXIT_S = 3
_HEARTBEAT_S = 2

Leasers = Mapping[int, tuple[Tenant, Leaser]]


def hear(leaser: Leaser, message: wire.FromJob, now: float) -> None:
    leaser.heard_at, leaser.lapsed = now, False
    if isinstance(message, wire.Steps):
        leaser.steps += message.steps
        leaser.budget_s = message.budget_s
        return
    if isinstance(message, wire.Leave):
        leaser.want = None
        return
    leaser.ceiling_bytes = leaser.blocking_since = leaser.recall = None
    if isinstance(message, wire.Want):
        leaser.want, leaser.since, leaser.step_s = message, now, message.step_s
        leaser.extra_bytes, leaser.answered_at = message.extra_bytes, now
    else:
        leaser.want, leaser.has_released = None, True


def note_reading(tenant: Tenant, now: float) -> None:
    # A process closes its socket a little before the driver has its memory back.
    tenant.leasers = [
        leaser
        for leaser in tenant.leasers
        if leaser.left_at is None or (leaser.pid in tenant.used and now < leaser.left_at + _EXIT_S)
    ]
    for leaser in tenant.leasers:
        if leaser.held_bytes is not None and not (leaser.want or leaser.has_released):
            leaser.ceiling_bytes = tenant.used.get(leaser.pid, 0) + leaser.held_bytes
            leaser.rest_bytes = min(leaser.ceiling_bytes, tenant.use.rest_bytes)
        leaser.held_bytes = None
    is_at_rest = all(each.ceiling_bytes is None and not each.lapsed for each in tenant.leasers)
    if is_at_rest and any(leaser.has_released for leaser in tenant.leasers):
        tenant.use.rest_bytes = max(tenant.use.rest_bytes, tenant.used_bytes)
        if tenant.used_bytes > tenant.share.size_bytes:
            tenant.say(
                f"between steps this job holds {format_size(tenant.used_bytes)}, more than its "
                f"share, and leases cover only steps; ask for {wording.flag(tenant)}",
                once="rest",
            )
    for leaser in tenant.leasers:
        leaser.has_released = False


async def lend(
    tenants: Sequence[Tenant],
    sizes: tuple[int, int] | None,
    paused: Collection[int],
    timeout_s: float,
    now: float,
    bound: Callable[[Tenant], Awaitable[None]],
) -> float:
    """Returns when to look again.

    `sizes` are the GPU's memory, and what processes of no tenant use of it. `bound` tells the
    driver of a tenant's new limit.
    """
    leasers = {leaser.pid: (tenant, leaser) for tenant in tenants for leaser in tenant.leasers}
    if not leasers:
        return math.inf
    shares = {tenant.job: tenant.share.size_bytes for tenant in tenants}
    processes = [_timed(p, leasers, timeout_s, now) for t in tenants for p in t.processes()]
    decision = decide(sizes[0] - sizes[1] if sizes else None, shares, processes, paused, now)
    for pid, ceiling_bytes in decision.trims.items():
        leasers[pid][1].ceiling_bytes = ceiling_bytes
        await bound(leasers[pid][0])
    for pid, ceiling_bytes in decision.grants.items():
        tenant, leaser = leasers[pid]
        leaser.rest_bytes = tenant.used.get(pid, 0)
        cap_bytes = tenant.use.cap_bytes
        if cap_bytes and leaser.rest_bytes + (leaser.extra_bytes or 0) > cap_bytes:
            _deny(tenant, leaser, f"MPS lets a process of this job have {format_size(cap_bytes)}")
            continue
        tenant.use.waited_s += now - leaser.since
        leaser.want, leaser.since, leaser.is_stuck = None, now, False
        leaser.ceiling_bytes = ceiling_bytes
        await bound(tenant)
        leaser.send(wire.Grant(ceiling_bytes - leaser.rest_bytes if sizes else None))
    _take_back(decision, leasers, now)
    if sizes:
        _refuse(decision, leasers, len(tenants), sizes[0])
    for _, leaser in leasers.values():
        if leaser.want and now > leaser.answered_at + _HEARTBEAT_S:
            leaser.answered_at = now
            leaser.send(wire.Pending())
    return decision.again_at


def _timed(process: Process, leasers: Leasers, timeout_s: float, now: float) -> Process:
    _, leaser = leasers.get(process.pid, (None, None))
    if leaser is None or leaser.blocking_since is None:
        return process
    allowed_s = min(max(timeout_s, _SLOWER * leaser.step_s), MOST_TIMEOUTS * timeout_s)
    blocking_s = now - leaser.blocking_since
    return replace(process, blocking_s=blocking_s, is_overdue=blocking_s > allowed_s)


def _take_back(decision: Decision, leasers: Leasers, now: float) -> None:
    for pid, when_idle in decision.recalls.items():
        _, leaser = leasers[pid]
        if leaser.recall is None or (leaser.recall.when_idle and not when_idle):
            leaser.recall = wire.Recall(when_idle)
            leaser.send(leaser.recall)
    for pid, (tenant, leaser) in leasers.items():
        since = leaser.blocking_since or now
        leaser.blocking_since = since if pid in decision.blocking else None
        if pid in decision.revoked:
            # What it still uses is lent to nobody, and counts against its share.
            leaser.ceiling_bytes, leaser.blocking_since, leaser.lapsed = None, None, True
            tenant.say(
                f"process {pid} has lost its lease: another has waited {format_time(now - since)} "
                "for its step to end; give each batch of long work a lease of its own",
                once=f"revoked {pid}",
            )
            job, gpu, for_s = str(tenant.job), tenant.gpu, now - since
            audit.record("revoke-lease", "its step hangs", fold=True, job=job, gpu=gpu, for_s=for_s)


def _refuse(decision: Decision, leasers: Leasers, tenants: int, total_bytes: int) -> None:
    # Where every tenant waits, no neighbour will ever end, so the youngest gives up.
    is_deadlock = len({leasers[pid][0] for pid in decision.stuck}) == tenants
    for pid in sorted(decision.stuck, key=lambda pid: -leasers[pid][0].job):
        tenant, leaser = leasers[pid]
        extra_bytes = leaser.extra_bytes or 0
        lack = (
            f"a step takes {format_size(extra_bytes)} more, and GPU {tenant.gpu} has only "
            f"{format_size(decision.stuck[pid])} that is no other job's"
        )
        if tenant.used_bytes + extra_bytes > total_bytes or is_deadlock:
            _deny(tenant, leaser, lack)
            is_deadlock = False
        else:
            leaser.is_stuck = True
            tenant.say(f"{lack}; this job waits until a neighbour ends", once="stuck")


def _deny(tenant: Tenant, leaser: Leaser, reason: str) -> None:
    leaser.want, leaser.is_stuck = None, False
    flag = wording.flag(tenant, tenant.used_bytes + (leaser.extra_bytes or 0))
    leaser.send(wire.Denied(f"no lease: {reason}; ask for {flag}, or make the step smaller"))
