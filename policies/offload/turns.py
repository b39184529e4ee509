"""Whose turn it is on one device, among the processes that offload optimizer state to it.

After MLP-Offload: a device that serves one process at a time is not slowed by their interleaving.
Users go round, and each user's processes go in the order in which they asked.
"""

from dataclasses import dataclass, field
from typing import Literal

# Long beside a change of hands, which takes under a millisecond, and short beside a step.
QUANTUM_S = 0.05
# From the first that waits. Enough to finish four transfers of 16 MiB at 70 MB/s.
LEASE_S = 1.0
# A process that was stopped in the queue has nothing to finish.
TAKE_S = 0.25
# Those who wait hear this often that the queue is still kept.
PULSE_S = 0.2
_OVERTIME_HALF_LIFE_S = 10

# A process says want, hears granted, says taken, hears wanted once another waits, and says given.
Said = Literal["want", "taken", "given"]
Told = Literal["queued", "granted", "wanted"]


@dataclass
class _Overtime:
    """How long others were lately kept waiting beyond a quantum."""

    seconds: float = 0
    at: float = 0

    def read(self, now: float) -> float:
        return float(self.seconds * 0.5 ** (max(0, now - self.at) / _OVERTIME_HALF_LIFE_S))

    def add(self, seconds: float, now: float) -> None:
        self.seconds, self.at = self.read(now) + seconds, now


@dataclass(eq=False)
class Member:
    """A process, on one device."""

    uid: int
    pid: int
    # The descriptor by which the caller reaches it.
    fd: int
    next_word: Said = "want"
    overtime: _Overtime = field(default_factory=_Overtime)


@dataclass(frozen=True)
class Lapse:
    """A turn that was taken away."""

    holder: Member
    waiter: Member
    after_s: float


@dataclass
class Moves:
    words: list[tuple[Member, Told]] = field(default_factory=list)
    lapse: Lapse | None = None
    # When to call `advance` again, if nothing is heard first.
    due_at: float | None = None


def lease_s(holder_overtime_s: float, waiter_overtime_s: float) -> float:
    """Whoever keeps others waiting more than they do in return is soon held to the quantum.

    A slow device makes all alike late, and so shortens no lease.
    """
    return max(QUANTUM_S, LEASE_S - max(0, holder_overtime_s - waiter_overtime_s))


class Queue:
    """After `hear` or `leave`, call `advance`. A holder that nobody waits for keeps the turn."""

    def __init__(self) -> None:
        self._holder: Member | None = None
        self._waiting: list[Member] = []
        self._wanted_at: float | None = None
        self._pulse_at = 0.0
        # By user, and kept when a process leaves, so that a new one does not start afresh.
        self._served_at: dict[int, float] = {}
        self._overtime: dict[int, _Overtime] = {}

    def hear(self, member: Member, word: Said, now: float) -> bool:
        """False for a word that is out of turn."""
        if word != member.next_word or member in self._waiting:
            return False
        if word == "want":
            member.next_word = "taken"
            self._waiting.append(member)
        elif word == "taken":
            member.next_word = "given"
        else:
            member.next_word = "want"
            self.leave(member, now)
        return True

    def leave(self, member: Member, now: float) -> None:
        if member in self._waiting:
            self._waiting.remove(member)
        if member is self._holder:
            if self._wanted_at is not None:
                late_s = min(max(0, now - self._wanted_at - QUANTUM_S), LEASE_S)
                member.overtime.add(late_s, now)
                self._of_user(member).add(late_s, now)
            self._holder = self._wanted_at = None

    def advance(self, now: float) -> Moves:
        moves = Moves()
        if self._holder and self._waiting and self._wanted_at is not None:
            waited_s = now - self._wanted_at
            if waited_s >= self._lease_s(self._holder, now):
                moves.lapse = Lapse(self._holder, self._next(), waited_s)
                self.leave(self._holder, now)
        if self._waiting and not self._holder:
            self._holder = self._next()
            self._waiting.remove(self._holder)
            self._served_at[self._holder.uid] = now
            moves.words.append((self._holder, "granted"))
        if self._holder and self._waiting:
            if self._wanted_at is None:
                self._wanted_at = now
                moves.words.append((self._holder, "wanted"))
            if now >= self._pulse_at:
                self._pulse_at = now + PULSE_S
                moves.words += [(member, "queued") for member in self._waiting]
            moves.due_at = min(self._pulse_at, self._wanted_at + self._lease_s(self._holder, now))
        return moves

    def _next(self) -> Member:
        return min(self._waiting, key=lambda member: self._served_at.get(member.uid, -1))

    def _of_user(self, member: Member) -> _Overtime:
        return self._overtime.setdefault(member.uid, _Overtime())

    def _lease_s(self, holder: Member, now: float) -> float:
        waiter = self._next()
        if holder.uid == waiter.uid:
            lease = lease_s(holder.overtime.read(now), waiter.overtime.read(now))
        else:
            lease = lease_s(self._of_user(holder).read(now), self._of_user(waiter).read(now))
        return min(lease, TAKE_S) if holder.next_word == "taken" else lease
