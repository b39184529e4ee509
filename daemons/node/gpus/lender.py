"""Carries out the lease policy on one GPU: it lends to jobs, and this to their processes."""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from moorage.daemons import audit
from moorage.daemons.node.gpus import wording
from moorage.daemons.node.gpus.tenant import Lease, Leaser, Tenant
from moorage.policies.gpus.leases import Claim, Decision, decide
from moorage.protocol import gpu as wire
from moorage.units import format_size, format_time

# A step may take this many times its longest before it counts as hung, up to a multiple of the
# site's timeout, since the job says how long that was.
_SLOWER, MOST_TIMEOUTS = 3, 10
_EXIT_S = 3
_HEARTBEAT_S = 2
# A process that still holds a recalled lease after this may be waiting for another of its job.
_STRAGGLER_S = 0.25


def hear(tenant: Tenant, leaser: Leaser, message: wire.FromJob, now: float) -> None:
    leaser.heard_at, leaser.lapsed = now, False
    match message:
        case wire.Steps():
            leaser.steps += message.steps
            leaser.budget_s = message.budget_s
        case wire.Want():
            leaser.want, leaser.since, leaser.answered_at = message, now, now
            leaser.extra_bytes, leaser.step_s = message.extra_bytes, message.step_s
            leaser.holds &= message.keeps
        case wire.Release():
            leaser.want, leaser.holds, leaser.has_released = None, False, True
            tenant.use.ran_out |= message.ran_out
        case _:
            leaser.want, leaser.extra_bytes = None, leaser.extra_bytes if leaser.holds else 0


def note_reading(tenant: Tenant, now: float) -> None:
    # A process closes its socket a little before the driver has its memory back.
    leasers = tenant.leasers = [
        leaser
        for leaser in tenant.leasers
        if leaser.left_at is None or (leaser.pid in tenant.used and now < leaser.left_at + _EXIT_S)
    ]
    if held_bytes := sum(leaser.held_bytes for leaser in leasers if leaser.holds):
        rest_bytes = min(tenant.used_bytes, tenant.use.rest_bytes)
        tenant.lease = tenant.lease or Lease(rest_bytes, tenant.used_bytes, now)
        tenant.lease.ceiling_bytes += held_bytes
    if not any(leaser.holds for leaser in leasers):
        tenant.lease = None
    has_released = any(each.has_released for each in leasers)
    if has_released and not tenant.lease and not any(each.lapsed for each in leasers):
        tenant.use.rest_bytes = max(tenant.use.rest_bytes, tenant.used_bytes)
        if tenant.used_bytes > tenant.share.size_bytes:
            tenant.say(
                f"between steps this job holds {format_size(tenant.used_bytes)}, more than its "
                f"share, and leases cover only steps; ask for {wording.flag(tenant)}",
                once="rest",
            )
    for leaser in leasers:
        leaser.has_released, leaser.held_bytes = False, 0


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
    if not any(tenant.leasers for tenant in tenants):
        return math.inf
    by_job = {tenant.job: tenant for tenant in tenants}
    for tenant in filter(_is_covered, tenants):
        _let_in(tenant, now, is_bounded=sizes is not None)
    claims = [_claim(tenant, timeout_s, now) for tenant in tenants]
    decision = decide(sizes[0] - sizes[1] if sizes else None, claims, paused, now)
    for job, ceiling_bytes in (*decision.trims.items(), *decision.grants.items()):
        tenant = by_job[job]
        tenant.lease = tenant.lease or Lease(tenant.used_bytes, 0, now)
        tenant.lease.ceiling_bytes = ceiling_bytes
        tenant.lease.measures = job in decision.grants and tenant.extra_bytes is None
        await bound(tenant)
        if job in decision.grants:
            _let_in(tenant, now, is_bounded=sizes is not None)
    _take_back(decision, tenants, now)
    if sizes:
        _refuse(decision.stuck, by_job, sizes[0])
    for leaser in (leaser for tenant in tenants for leaser in tenant.leasers):
        if leaser.want and now > leaser.answered_at + _HEARTBEAT_S:
            leaser.answered_at = now
            leaser.send(wire.Pending())
    return decision.again_at


def _is_covered(tenant: Tenant) -> bool:
    lease, extra_bytes = tenant.lease, tenant.extra_bytes
    if lease is None or extra_bytes is None:
        return lease is not None and lease.measures
    return lease.rest_bytes + extra_bytes <= lease.ceiling_bytes


def _due(tenant: Tenant, now: float) -> list[Leaser]:
    """The waiters that may step. After a recall, only so that the job's ranks can end level."""
    lease, waiters = tenant.lease, [leaser for leaser in tenant.leasers if leaser.want]
    if lease is None or lease.recalled_at is None:
        return waiters
    ahead = max((lease.late.get(each.pid, -1) for each in tenant.leasers if each.holds), default=-1)
    straggles = now > lease.recalled_at + _STRAGGLER_S
    return [
        each
        for each in waiters
        if each.holds
        or (each.want and each.want.count <= ahead)
        or (straggles and each.pid not in lease.late)
    ]


def _let_in(tenant: Tenant, now: float, is_bounded: bool) -> None:
    lease, cap_bytes = tenant.lease, tenant.use.cap_bytes
    assert lease
    for leaser in _due(tenant, now):
        want = leaser.want
        assert want
        rest_bytes = lease.rest_bytes if leaser.holds else tenant.used.get(leaser.pid, 0)
        if cap_bytes and rest_bytes + (want.extra_bytes or 0) > cap_bytes:
            _deny(tenant, leaser, f"MPS lets a process of this job have {format_size(cap_bytes)}")
            continue
        if lease.recalled_at is not None:
            lease.late[leaser.pid] = want.count
        tenant.use.waited_s += (now - leaser.since) / len(tenant.leasers)
        leaser.want, leaser.since, leaser.holds, leaser.recall = None, now, True, None
        others = sum(each.extra_bytes or 0 for each in tenant.leasers if each is not leaser)
        extra_bytes = max(lease.ceiling_bytes - lease.rest_bytes - others, want.extra_bytes or 0)
        leaser.send(wire.Grant(want.serial, extra_bytes if is_bounded else None))


def _claim(tenant: Tenant, timeout_s: float, now: float) -> Claim:
    lease, waiters = tenant.lease, _due(tenant, now)
    step_s = max((leaser.step_s for leaser in tenant.leasers), default=0)
    allowed_s = min(max(timeout_s, _SLOWER * step_s), MOST_TIMEOUTS * timeout_s)
    blocking_s = now - (lease.blocking_since or now) if lease else 0
    return Claim(
        *(tenant.job, tenant.share.size_bytes, tenant.used_bytes, tenant.share.infers),
        rest_bytes=lease.rest_bytes if lease else 0,
        ceiling_bytes=lease.ceiling_bytes if lease else None,
        waits=bool(waiters),
        extra_bytes=tenant.extra_bytes,
        since=lease.since if lease else min((each.since for each in waiters), default=now),
        leases=bool(tenant.leasers),
        blocking_s=blocking_s,
        is_overdue=blocking_s > allowed_s,
    )


def _take_back(decision: Decision, tenants: Sequence[Tenant], now: float) -> None:
    for tenant, lease in ((tenant, tenant.lease) for tenant in tenants if tenant.lease):
        holders = [leaser for leaser in tenant.leasers if leaser.holds]
        if decision.recalls.get(tenant.job) is False and lease.recalled_at is None:
            lease.recalled_at = now
        recall = wire.Recall(when_idle=lease.recalled_at is None)
        if tenant.job in decision.recalls or not recall.when_idle:
            for leaser in (leaser for leaser in holders if leaser.recall != recall):
                leaser.recall = recall
                leaser.send(recall)
        since = lease.blocking_since or now
        lease.blocking_since = since if tenant.job in decision.blocking else None
        if tenant.job in decision.revoked:
            # What it still uses is lent to nobody, and counts against its share.
            tenant.lease = None
            for leaser in holders:
                leaser.holds, leaser.lapsed = False, True
            tenant.say(
                f"this job has lost its lease: another has waited {format_time(now - since)} for "
                "its step to end; give each batch of long work a lease of its own",
                once="revoked",
            )
            job, gpu, for_s = str(tenant.job), tenant.gpu, now - since
            audit.record("revoke-lease", "its step hangs", fold=True, job=job, gpu=gpu, for_s=for_s)


def _refuse(stuck: Mapping[int, int], tenants: Mapping[int, Tenant], total_bytes: int) -> None:
    for job, tenant in tenants.items():
        tenant.is_stuck = job in stuck
        if not tenant.is_stuck:
            continue
        lack = (
            f"a step takes {format_size(tenant.extra_bytes or 0)} more, and GPU {tenant.gpu} has "
            f"only {format_size(stuck[job])} that is no other job's"
        )
        # Where every tenant waits, no neighbour will ever end, so the youngest gives up.
        gives_up = len(stuck) == len(tenants) and job == max(stuck)
        if _wanted_bytes(tenant) > total_bytes or gives_up:
            for leaser in tenant.leasers:
                _deny(tenant, leaser, lack)
        else:
            tenant.say(f"{lack}; this job waits until a neighbour ends", once="stuck")


def _wanted_bytes(tenant: Tenant) -> int:
    rest_bytes = tenant.lease.rest_bytes if tenant.lease else tenant.used_bytes
    return rest_bytes + (tenant.extra_bytes or 0)


def _deny(tenant: Tenant, leaser: Leaser, reason: str) -> None:
    if leaser.want:
        advice = f"ask for {wording.flag(tenant, _wanted_bytes(tenant))}, or make the step smaller"
        leaser.send(wire.Denied(leaser.want.serial, f"no lease: {reason}; {advice}"))
        leaser.want = None
