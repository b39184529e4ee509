"""Who gets the memory of a GPU that no share covers, and who must give it back.

A share is never lent, so a job within its share never waits for memory. All sizes are as the driver
counts them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

# Inference goes first, but no longer than this, so that training is never starved.
PATIENCE_S = 2
# Giving memory back and taking it again costs a few milliseconds, so training keeps it this long.
_QUANTUM_S = 0.25


@dataclass(frozen=True)
class Process:
    pid: int
    job: int
    used_bytes: int = 0
    infers: bool = False
    # While it holds a lease: what it used before, and the most that it may use.
    rest_bytes: int = 0
    ceiling_bytes: int | None = None
    waits: bool = False
    # What it waits for beyond what it uses. None for all that there is, to measure its peak.
    extra_bytes: int | None = None
    # When it began to hold or to wait.
    since: float = 0
    # Whether it has ever asked for a lease.
    leases: bool = False

    @property
    def claim_bytes(self) -> int:
        return max(self.used_bytes, self.ceiling_bytes or 0)


@dataclass(frozen=True)
class Decision:
    # By pid, the new ceilings.
    grants: Mapping[int, int] = field(default_factory=dict)
    # By pid, whether it may keep its lease until it is idle.
    recalls: Mapping[int, bool] = field(default_factory=dict)
    # By pid, the most that it could get beside the present tenants, which is too little.
    stuck: Mapping[int, int] = field(default_factory=dict)
    # When time alone will change the decision.
    again_at: float = math.inf


def limit_bytes(share_bytes: int, processes: Sequence[Process]) -> int:
    """Of a job: its share, or more while it holds a lease, which is for the holder alone."""
    holders = [p for p in processes if p.ceiling_bytes is not None]
    left_bytes = max(0, share_bytes - sum(p.rest_bytes for p in holders))
    others = sum(p.used_bytes for p in processes if p.ceiling_bytes is None)
    return max(share_bytes, sum(p.ceiling_bytes or 0 for p in holders) + min(others, left_bytes))


class _Ledger:
    def __init__(self, capacity: int, shares: Mapping[int, int], processes: Sequence[Process]):
        self._capacity, self._shares = capacity, shares
        self.processes = {p.pid: p for p in processes}

    def claims(self, returned: Collection[int] = ()) -> dict[int, int]:
        """By job, were these holders at rest."""
        sums = dict.fromkeys(self._shares, 0)
        for p in self.processes.values():
            sums[p.job] += p.rest_bytes if p.pid in returned else p.claim_bytes
        return sums

    def free(self, returned: Collection[int] = ()) -> int:
        claims = self.claims(returned).items()
        return self._capacity - sum(max(self._shares[job], size) for job, size in claims)

    def own(self, job: int, returned: Collection[int] = ()) -> int:
        """What is left of a job's share."""
        return max(0, self._shares[job] - self.claims(returned)[job])

    def room(self, job: int, returned: Collection[int] = ()) -> int:
        return self.own(job, returned) + max(0, self.free(returned))

    def borrowers(self) -> list[Process]:
        """The holders of more than their job's share: training first, and the oldest first."""
        claims = self.claims()
        holders = (p for p in self.processes.values() if p.ceiling_bytes is not None)
        over = (p for p in holders if claims[p.job] > self._shares[p.job])
        return sorted(over, key=lambda p: (p.infers, p.since))

    def holders(self) -> list[Process]:
        return [p for p in self.processes.values() if p.ceiling_bytes is not None]


def decide(
    capacity_bytes: int | None,
    shares: Mapping[int, int],
    processes: Sequence[Process],
    paused: Collection[int],
    now: float,
) -> Decision:
    """`capacity_bytes` is the GPU's memory, less what processes of no tenant use.

    While that is not known, nobody waits for memory. Each lease is recalled after one step, so that
    none outlasts the driver's silence.
    """
    if capacity_bytes is None:
        going = {p.pid: 0 for p in processes if p.waits and p.job not in paused}
        holding = (p.pid for p in processes if p.ceiling_bytes is not None)
        return Decision(going, dict.fromkeys((*going, *holding), False))
    ledger = _Ledger(capacity_bytes, shares, processes)
    grants: dict[int, int] = {}
    stuck: dict[int, int] = {}
    recalls = {p.pid: False for p in ledger.holders() if p.job in paused}
    if ledger.free() < 0:
        # A new tenant's share had been lent.
        recalls |= {p.pid: False for p in ledger.borrowers()}

    def starves(p: Process) -> bool:
        return not p.infers and now >= p.since + PATIENCE_S

    waiters = [p for p in processes if p.waits and p.job not in paused]
    waiters.sort(key=lambda p: (not starves(p), not p.infers, p.since))
    moments = [p.since + PATIENCE_S for p in waiters if not (p.infers or starves(p))]
    is_blocked = False
    for waiter in waiters:
        holders = ledger.borrowers()
        holders += [p for p in ledger.holders() if p.job == waiter.job and p not in holders]
        everyone = [p.pid for p in holders]
        most = ledger.room(waiter.job, everyone)
        extra = most if waiter.extra_bytes is None else waiter.extra_bytes
        room = ledger.own(waiter.job) if is_blocked else ledger.room(waiter.job)
        is_over = ledger.claims(everyone)[waiter.job] > shares[waiter.job]
        # A grant would make a neighbour's share part of this job's limit.
        if extra > most or (is_over and ledger.free(everyone) < 0):
            stuck[waiter.pid] = most
        elif extra <= room:
            # With nobody else to ask for it, the slack is better used for a step that grows.
            is_alone = sum(p.leases for p in processes) == 1
            grants[waiter.pid] = waiter.used_bytes + (room if is_alone else extra)
            ledger.processes[waiter.pid] = replace(
                waiter, rest_bytes=waiter.used_bytes, ceiling_bytes=grants[waiter.pid], since=now
            )
        elif not is_blocked:
            is_blocked = True
            returned = [pid for pid in recalls if not recalls[pid]]
            for holder in holders:
                if extra <= ledger.room(waiter.job, returned):
                    break
                returned.append(holder.pid)
                if waiter.infers or starves(waiter):
                    recalls[holder.pid] = False
                elif holder.infers or now >= holder.since + _QUANTUM_S:
                    recalls.setdefault(holder.pid, holder.infers)
                else:
                    moments.append(holder.since + _QUANTUM_S)
    return Decision(grants, recalls, stuck, min(moments, default=math.inf))
