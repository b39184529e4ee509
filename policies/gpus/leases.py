"""Which job gets the memory of a GPU that no share covers, and which must give it back.

A share is never lent, so a step that is known to fit in it never waits for memory. A lease is a
whole job's, since its ranks may wait for each other in mid-step. Sizes are as the driver counts.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

# Inference goes first, but no longer than this, so that training is never starved.
PATIENCE_S = 2
# Giving memory back and taking it again costs a few milliseconds, so training keeps it this long.
_QUANTUM_S = 0.25
# Of all that it could have, the least with which a step of unknown size is tried.
_ENOUGH_TO_MEASURE = 0.5


@dataclass(frozen=True)
class Claim:
    """A tenant's."""

    job: int
    share_bytes: int
    used_bytes: int = 0
    infers: bool = False
    # While it holds a lease: what it used before, and the most that it may use.
    rest_bytes: int = 0
    ceiling_bytes: int | None = None
    # For a lease, or for a larger one.
    waits: bool = False
    # What its steps add to its use at rest. None while that is being measured.
    extra_bytes: int | None = None
    # When it began to hold or, if it does not, to wait.
    since: float = 0
    # Whether it asks for leases at all.
    leases: bool = False
    # How long it has been in another's way, and whether that is too long.
    blocking_s: float = 0
    is_overdue: bool = False

    @property
    def base_bytes(self) -> int:
        return self.used_bytes if self.ceiling_bytes is None else self.rest_bytes

    @property
    def borrows(self) -> bool:
        return self.ceiling_bytes is not None and self.held_bytes > self.share_bytes

    @property
    def held_bytes(self) -> int:
        return max(self.share_bytes, self.used_bytes, self.ceiling_bytes or 0)

    @property
    def slack_bytes(self) -> int:
        """Of what it has borrowed, what it is not known to need."""
        needed = max(self.share_bytes, self.used_bytes, self.rest_bytes + (self.extra_bytes or 0))
        return max(0, (self.ceiling_bytes or 0) - needed)


@dataclass
class Decision:
    """By job."""

    # The ceilings of new leases, and the lower ones of leases that stand.
    grants: dict[int, int] = field(default_factory=dict)
    trims: dict[int, int] = field(default_factory=dict)
    # Whether it may keep its lease until it is idle.
    recalls: dict[int, bool] = field(default_factory=dict)
    # The holders whose memory another needs now, and those of them that lose their leases.
    blocking: set[int] = field(default_factory=set)
    revoked: set[int] = field(default_factory=set)
    # The most that its steps could add beside the present tenants, which is too little.
    stuck: dict[int, int] = field(default_factory=dict)
    # When time alone will change the decision.
    again_at: float = math.inf


def decide(
    capacity_bytes: int | None, claims: Sequence[Claim], paused: Collection[int], now: float
) -> Decision:
    """`capacity_bytes` is the GPU's memory, less what processes of no tenant use.

    While that is not known, nobody waits for memory. Each lease is recalled after one step, so that
    none outlasts the driver's silence.
    """
    holders = {c.job for c in claims if c.ceiling_bytes is not None}
    # A holder must finish its step before it can pause.
    waiters = [c for c in claims if c.waits and (c.job in holders or c.job not in paused)]
    if capacity_bytes is None:
        going = {c.job: 0 for c in waiters}
        return Decision(going, recalls=dict.fromkeys((*going, *holders), False))
    ledger = _Ledger(capacity_bytes, claims, now)
    ledger.decision.recalls |= dict.fromkeys(holders.intersection(paused), False)
    ledger.restore_shares()
    waiters.sort(key=lambda c: (c.job not in holders, not ledger.starves(c), not c.infers, c.since))
    for waiter in waiters:
        ledger.serve(waiter.job)
    return ledger.decision


class _Ledger:
    """The GPU as it will be after what has been decided so far."""

    def __init__(self, capacity_bytes: int, claims: Sequence[Claim], now: float) -> None:
        self._capacity_bytes, self._now = capacity_bytes, now
        self._claims = {claim.job: claim for claim in claims}
        self._is_blocked = False
        self.decision = Decision()

    def starves(self, waiter: Claim) -> bool:
        return not waiter.infers and self._now >= waiter.since + PATIENCE_S

    def restore_shares(self) -> None:
        """A new tenant's share may have been lent."""
        if self._free() >= 0:
            return
        borrowers = self._borrowers()
        self.decision.recalls |= {each.job: False for each in borrowers}
        for holder in (each for each in borrowers if each.blocking_s >= PATIENCE_S):
            self._trim(holder, min(holder.slack_bytes, -self._free()))
        if self._free() < 0:
            self.decision.blocking |= {each.job for each in borrowers}
            self.decision.revoked |= {each.job for each in borrowers if each.is_overdue}

    def serve(self, job: int) -> None:
        waiter = self._claims[job]
        extra, others = waiter.extra_bytes, [each for each in self._borrowers() if each.job != job]
        most = self._room(waiter, {each.job for each in others})
        if (extra or 0) > most:
            self.decision.stuck[job] = max(0, most)
            return
        if not waiter.infers and not self.starves(waiter):
            self._wake_at(waiter.since + PATIENCE_S)
        if self._is_blocked:
            if extra is not None and waiter.base_bytes + extra <= waiter.share_bytes:
                self._grant(waiter, extra)
            return
        room, overdue = self._room(waiter), [each for each in others if each.is_overdue]
        if extra is None:
            # A step of unknown size is safe only while no other job borrows.
            left = min(most, room + sum(each.slack_bytes // 2 for each in overdue))
            if len(overdue) == len(others) and left >= _ENOUGH_TO_MEASURE * most:
                for holder in overdue:
                    self._trim(holder, holder.slack_bytes // 2)
                self._grant(waiter, self._room(waiter))
                return
        else:
            for holder in overdue:
                self._trim(holder, min(holder.slack_bytes, extra - self._room(waiter)))
            if extra <= self._room(waiter):
                # With nobody else to ask for it, the slack is better used for a step that grows.
                is_alone = sum(each.leases for each in self._claims.values()) == 1
                self._grant(waiter, room if is_alone else extra)
                return
        self._is_blocked = True
        self._recall_for(waiter, others)

    def _recall_for(self, waiter: Claim, holders: Sequence[Claim]) -> None:
        decision, extra = self.decision, waiter.extra_bytes
        returned: set[int] = set()
        # Those that are giving theirs back already come first.
        for holder in sorted(holders, key=lambda each: decision.recalls.get(each.job, True)):
            if extra is not None and extra <= self._room(waiter, returned):
                break
            returned.add(holder.job)
            if waiter.infers or self.starves(waiter):
                decision.recalls[holder.job] = False
            elif holder.infers or self._now >= holder.since + _QUANTUM_S:
                decision.recalls.setdefault(holder.job, holder.infers)
            else:
                self._wake_at(holder.since + _QUANTUM_S)
            if decision.recalls.get(holder.job) is False:
                decision.blocking.add(holder.job)
                # An unknown step may yet do with what is left once the others are back.
                if holder.is_overdue and (extra is not None or all(h.is_overdue for h in holders)):
                    decision.revoked.add(holder.job)

    def _grant(self, waiter: Claim, extra_bytes: int) -> None:
        ceiling = max(waiter.base_bytes + extra_bytes, waiter.ceiling_bytes or 0)
        self.decision.grants[waiter.job] = ceiling
        self.decision.trims.pop(waiter.job, None)
        self._claims[waiter.job] = replace(
            waiter, rest_bytes=waiter.base_bytes, ceiling_bytes=ceiling, since=self._now
        )

    def _trim(self, holder: Claim, size_bytes: int) -> None:
        if size_bytes > 0:
            ceiling, grants = (holder.ceiling_bytes or 0) - size_bytes, self.decision.grants
            (grants if holder.job in grants else self.decision.trims)[holder.job] = ceiling
            self._claims[holder.job] = replace(holder, ceiling_bytes=ceiling)

    def _wake_at(self, moment: float) -> None:
        self.decision.again_at = min(self.decision.again_at, moment)

    def _free(self, returned: Collection[int] = ()) -> int:
        """Were these holders at rest."""
        return self._capacity_bytes - sum(
            max(each.share_bytes, each.rest_bytes) if each.job in returned else each.held_bytes
            for each in self._claims.values()
        )

    def _room(self, waiter: Claim, returned: Collection[int] = ()) -> int:
        """What its steps could add. Below zero if it is in a neighbour's share even at rest."""
        return max(waiter.share_bytes, waiter.held_bytes + self._free(returned)) - waiter.base_bytes

    def _borrowers(self) -> list[Claim]:
        """Training first, and the oldest first."""
        borrowers = (each for each in self._claims.values() if each.borrows)
        return sorted(borrowers, key=lambda each: (each.infers, each.since))
