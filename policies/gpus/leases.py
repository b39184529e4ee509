"""Who gets the memory of a GPU that no share covers, and who must give it back.

A share is never lent, so a step that is known to fit in it never waits for memory. All sizes are as
the driver counts them.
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
    # What a step adds to its use at rest. None while that is being measured.
    extra_bytes: int | None = None
    # When it began to hold or to wait.
    since: float = 0
    # Whether it has ever asked for a lease.
    leases: bool = False
    # How long it has been in another's way, and whether that is too long.
    blocking_s: float = 0
    is_overdue: bool = False

    @property
    def claim_bytes(self) -> int:
        return max(self.used_bytes, self.ceiling_bytes or 0)

    @property
    def slack_bytes(self) -> int:
        """Of its lease, what it is not known to need."""
        needed = max(self.used_bytes, self.rest_bytes + (self.extra_bytes or 0))
        return max(0, (self.ceiling_bytes or 0) - needed)


@dataclass
class Decision:
    # By pid, the ceilings of new leases, and the lower ones of leases that stand.
    grants: dict[int, int] = field(default_factory=dict)
    trims: dict[int, int] = field(default_factory=dict)
    # By pid, whether it may keep its lease until it is idle.
    recalls: dict[int, bool] = field(default_factory=dict)
    # The holders whose memory another needs now, and those of them that lose their leases.
    blocking: set[int] = field(default_factory=set)
    revoked: set[int] = field(default_factory=set)
    # By pid, the most that it could get beside the present tenants, which is too little.
    stuck: dict[int, int] = field(default_factory=dict)
    # When time alone will change the decision.
    again_at: float = math.inf


def limit_bytes(share_bytes: int, processes: Sequence[Process]) -> int:
    """Of a job: its share, or more while it holds a lease, which is for the holder alone."""
    holders = [p for p in processes if p.ceiling_bytes is not None]
    left_bytes = max(0, share_bytes - sum(p.rest_bytes for p in holders))
    others = sum(p.used_bytes for p in processes if p.ceiling_bytes is None)
    return max(share_bytes, sum(p.ceiling_bytes or 0 for p in holders) + min(others, left_bytes))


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
    waiters = [p for p in processes if p.waits and p.job not in paused]
    holders = [p for p in processes if p.ceiling_bytes is not None]
    if capacity_bytes is None:
        recalls = {p.pid: False for p in (*waiters, *holders)}
        return Decision({p.pid: 0 for p in waiters}, recalls=recalls)
    ledger = _Ledger(capacity_bytes, shares, processes, now)
    ledger.decision.recalls |= {p.pid: False for p in holders if p.job in paused}
    ledger.restore_shares()
    waiters.sort(key=lambda p: (not ledger.starves(p), not p.infers, p.since))
    for waiter in waiters:
        ledger.serve(waiter)
    return ledger.decision


class _Ledger:
    """The GPU as it will be after what has been decided so far."""

    def __init__(
        self, capacity: int, shares: Mapping[int, int], processes: Sequence[Process], now: float
    ) -> None:
        self._capacity, self._shares, self._now = capacity, shares, now
        self._processes = {p.pid: p for p in processes}
        self._is_blocked = False
        self.decision = Decision()

    def starves(self, waiter: Process) -> bool:
        return not waiter.infers and self._now >= waiter.since + PATIENCE_S

    def restore_shares(self) -> None:
        """A new tenant's share may have been lent."""
        if self._free() >= 0:
            return
        borrowers = self._borrowers()
        self.decision.recalls |= {p.pid: False for p in borrowers}
        for holder in (p for p in borrowers if p.blocking_s >= PATIENCE_S):
            self._trim(holder, min(holder.slack_bytes, -self._free()))
        if self._free() < 0:
            self.decision.blocking |= {p.pid for p in borrowers}
            self.decision.revoked |= {p.pid for p in borrowers if p.is_overdue}

    def serve(self, waiter: Process) -> None:
        job, extra = waiter.job, waiter.extra_bytes
        own = [p for p in self._holders() if p.job == job]
        others = [p for p in self._borrowers() if p.job != job]
        everyone = [p.pid for p in (*others, *own)]
        most = self._room(job, everyone)
        # A grant would make a neighbour's share part of this job's limit.
        encroaches = self._claims(everyone)[job] > self._shares[job] and self._free(everyone) < 0
        if (extra or 0) > most or encroaches:
            self.decision.stuck[waiter.pid] = most
            return
        if not waiter.infers and not self.starves(waiter):
            self._wake_at(waiter.since + PATIENCE_S)
        # A rank whose own job seems to wait for it in mid-step cannot queue behind others.
        queues = self._is_blocked and all(p.blocking_s < PATIENCE_S for p in own)
        givers = own if queues else [*own, *(p for p in others if p.is_overdue)]
        room = self._own(job) if queues else self._room(job)
        if extra is None:
            # A step of unknown size is safe only while no other job borrows.
            if not queues and all(p.is_overdue for p in others):
                for giver in givers:
                    self._trim(giver, giver.slack_bytes // 2)
                self._grant(waiter, self._room(job))
                return
        elif extra <= room + sum(p.slack_bytes for p in givers):
            for giver in givers:
                self._trim(giver, min(giver.slack_bytes, extra - self._room(job)))
            # With nobody else to ask for it, the slack is better used for a step that grows.
            is_alone = sum(p.leases for p in self._processes.values()) == 1
            self._grant(waiter, room if is_alone else extra)
            return
        if not queues:
            self._is_blocked = True
            self._recall_for(waiter, others if extra is None else [*others, *own])

    def _recall_for(self, waiter: Process, holders: Sequence[Process]) -> None:
        decision, extra = self.decision, waiter.extra_bytes
        # Those that are giving theirs back already come first.
        returned: list[int] = []
        for holder in sorted(holders, key=lambda p: decision.recalls.get(p.pid, True)):
            if extra is not None and extra <= self._room(waiter.job, returned):
                break
            returned.append(holder.pid)
            if waiter.infers or self.starves(waiter):
                decision.recalls[holder.pid] = False
            elif holder.infers or self._now >= holder.since + _QUANTUM_S:
                decision.recalls.setdefault(holder.pid, holder.infers)
            else:
                self._wake_at(holder.since + _QUANTUM_S)
            if decision.recalls.get(holder.pid) is False:
                decision.blocking.add(holder.pid)
                if holder.is_overdue and extra is not None:
                    decision.revoked.add(holder.pid)

    def _grant(self, waiter: Process, extra_bytes: int) -> None:
        ceiling = self.decision.grants[waiter.pid] = waiter.used_bytes + extra_bytes
        self._processes[waiter.pid] = replace(
            waiter, rest_bytes=waiter.used_bytes, ceiling_bytes=ceiling, since=self._now
        )

    def _trim(self, holder: Process, size_bytes: int) -> None:
        if size_bytes > 0:
            ceiling, decision = (holder.ceiling_bytes or 0) - size_bytes, self.decision
            (decision.grants if holder.waits else decision.trims)[holder.pid] = ceiling
            self._processes[holder.pid] = replace(holder, ceiling_bytes=ceiling)

    def _wake_at(self, moment: float) -> None:
        self.decision.again_at = min(self.decision.again_at, moment)

    def _claims(self, returned: Collection[int] = ()) -> dict[int, int]:
        """By job, were these holders at rest."""
        sums = dict.fromkeys(self._shares, 0)
        for p in self._processes.values():
            sums[p.job] += p.rest_bytes if p.pid in returned else p.claim_bytes
        return sums

    def _free(self, returned: Collection[int] = ()) -> int:
        claims = self._claims(returned).items()
        return self._capacity - sum(max(self._shares[job], size) for job, size in claims)

    def _own(self, job: int, returned: Collection[int] = ()) -> int:
        """What is left of a job's share."""
        return max(0, self._shares[job] - self._claims(returned)[job])

    def _room(self, job: int, returned: Collection[int] = ()) -> int:
        return self._own(job, returned) + max(0, self._free(returned))

    def _holders(self) -> list[Process]:
        return [p for p in self._processes.values() if p.ceiling_bytes is not None]

    def _borrowers(self) -> list[Process]:
        """The holders of more than their job's share: training first, and the oldest first."""
        claims = self._claims()
        over = (p for p in self._holders() if claims[p.job] > self._shares[p.job])
        return sorted(over, key=lambda p: (p.infers, p.since))
