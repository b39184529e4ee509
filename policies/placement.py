"""Which pieces of jobs' memory change tier next.

After "Application-Attuned Memory Management for Containerized HPC Workflows". Each node of an upper
tier goes first to what each user wants within an equal share. The rest goes to hot pages of latency
jobs, then to bandwidth jobs, then to cool pages, each time evenly between users.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec
import numpy as np

from moorage.policies.claims import Claims, Occupant, Want, claims, hottest_first, loads
from moorage.policies.tiers import Tiers

Reason = Literal["hot", "bandwidth", "capacity", "cold", "share", "headroom", "socket"]

# A user's bytes count for this much where they already lie, so that equal users do not trade.
_INCUMBENCY = 0.95
# Bounds the work of a plan, whatever the budget.
_MAX_MOVES = 4096
_REASONS: dict[int, Reason] = {
    Want.HOT: "share",
    Want.STRIPE: "share",
    Want.COOL: "cold",
    Want.SURPLUS: "bandwidth",
    Want.CAPACITY: "capacity",
}


class Move(msgspec.Struct, frozen=True):
    occupant: int
    block: int
    source: int
    target: int
    size_bytes: int
    reason: Reason


class _Entry(msgspec.Struct, frozen=True):
    # The lowest has the best right to the node.
    rank: float
    occupant: int
    piece: int
    want: int


def plan(
    occupants: Sequence[Occupant],
    tiers: Tiers,
    room: Mapping[int, int],
    headroom: float,
    budget_bytes: int,
    *,
    hot_may_go: bool = True,
) -> list[Move]:
    """In the order in which they must be made. No node is given more than its `room`.

    `headroom` is the share of each fast node that is kept for arriving jobs. Without `hot_may_go`
    only cool pages make way for it.
    """
    kept = {node: int(headroom * tiers.memories[node].size_bytes) for node in tiers.levels[0]}
    home = _Draft(occupants, tiers, dict(room), budget_bytes // 2)
    home.bring_home(kept)
    budget_bytes -= sum(move.size_bytes for move in home.moves)
    # Their claims depend on where they arrive, so they sit this contest out.
    travellers = {move.occupant for move in home.moves}
    occupants = [
        replace(each, movable=np.zeros_like(each.movable)) if index in travellers else each
        for index, each in enumerate(occupants)
    ]
    for level, nodes in enumerate(tiers.levels[:-1]):
        draft = _Draft(occupants, tiers, dict(home.room), budget_bytes)
        for node in nodes:
            # Each socket gets its part of the budget.
            draft.budget_bytes = budget_bytes // len(nodes)
            draft.contest(node, level, kept.get(node, 0), hot_may_go)
        # Claims on a lower tier depend on how the upper one was settled.
        if draft.moves:
            return home.moves + draft.moves
    return home.moves


def is_filling(occupants: Sequence[Occupant]) -> bool:
    return any(each.growing and each.kind != "capacity" for each in occupants)


@dataclass
class _Draft:
    occupants: Sequence[Occupant]
    tiers: Tiers
    room: dict[int, int]
    budget_bytes: int
    moves: list[Move] = field(default_factory=list)
    held: dict[int, dict[int, int]] = field(default_factory=dict)

    def bring_home(self, kept: Mapping[int, int]) -> None:
        """A rank that is pinned after its start has inherited an interleave over all sockets."""
        for index, each in enumerate(self.occupants):
            if each.kind not in ("bandwidth", "capacity"):
                continue
            for nodes, home in zip(self.tiers.levels, each.ladder, strict=True):
                if not home or not (away := list(set(nodes) - set(home))):
                    continue
                for piece in np.flatnonzero(np.isin(each.node, away) & each.movable)[:_MAX_MOVES]:
                    spare, target = max((self.room[n] - kept.get(n, 0), n) for n in home)
                    entry = _Entry(0, index, int(piece), Want.STRIPE)
                    if spare < each.size_bytes[piece] or not self._move(entry, target, "socket"):
                        break

    def contest(self, node: int, level: int, kept_bytes: int, hot_may_go: bool) -> None:
        arriving, leaving = _queues(
            self.occupants, self.tiers, node, level, self.room[node] - kept_bytes
        )
        staying = deque(leaving)
        self._turn_out(staying, level, lambda entry: entry.want >= Want.SURPLUS)
        # A dead band, so that a little growth starts no migration.
        if self.room[node] < kept_bytes / 2:
            # A job that is filling its memory would take the room again at once.
            least = Want.HOT if hot_may_go and not is_filling(self.occupants) else Want.COOL
            self._turn_out(
                staying,
                level,
                lambda entry: entry.want >= least and self.room[node] < kept_bytes,
                "headroom",
            )
        for entry in arriving:
            if not self._promote(entry, node, level, kept_bytes, staying):
                return

    def _turn_out(
        self,
        staying: deque[_Entry],
        level: int,
        goes: Callable[[_Entry], bool],
        reason: Reason | None = None,
    ) -> None:
        """From the worst on, while they are to go. Without a reason, they go by their class."""
        stuck = []
        while staying and goes(staying[0]):
            entry = staying.popleft()
            if self.occupants[entry.occupant].size_bytes[entry.piece] > self.budget_bytes:
                stuck.append(entry)
                break
            if not self._demote(entry, level, reason or _REASONS[entry.want], gladly=not reason):
                stuck.append(entry)
        staying.extendleft(reversed(stuck))

    def _promote(
        self, entry: _Entry, node: int, level: int, kept_bytes: int, staying: deque[_Entry]
    ) -> bool:
        size = int(self.occupants[entry.occupant].size_bytes[entry.piece])
        reason: Reason = "bandwidth" if entry.want == Want.STRIPE else "hot"
        # Whatever makes way must leave enough budget for what it makes way for.
        self.budget_bytes -= size
        # Headroom that is missing already is not this piece's to make up.
        goal = min(kept_bytes, max(0, self.room[node])) + size
        while self.room[node] < goal:
            if not staying or staying[0].rank <= entry.rank or self.budget_bytes < 0:
                self.budget_bytes += size
                return False
            victim = staying.popleft()
            if self._demote(victim, level, _REASONS[victim.want]):
                continue
            # With every lower tier full, the two change places by way of the headroom.
            source = int(self.occupants[entry.occupant].node[entry.piece])
            needed = int(self.occupants[victim.occupant].size_bytes[victim.piece])
            fits = self.room[node] >= size and self.room[source] + size >= needed >= size
            if fits and source in self.occupants[victim.occupant].allowed:
                if self.budget_bytes < needed:
                    self.budget_bytes += size
                    return False
                self.budget_bytes += size
                self._move(entry, node, reason)
                return self._move(victim, source, _REASONS[victim.want])
        self.budget_bytes += size
        return self._move(entry, node, reason)

    def _demote(self, entry: _Entry, level: int, reason: Reason, gladly: bool = False) -> bool:
        """A piece that leaves `gladly` goes only to where its class belongs."""
        occupant = self.occupants[entry.occupant]
        source, size = int(occupant.node[entry.piece]), occupant.size_bytes[entry.piece]
        lower = [nodes for nodes in occupant.ladder[level + 1 :] if nodes]
        if occupant.kind == "bandwidth":
            load = loads(self._held(entry.occupant), sum(lower, ()), self.tiers)
            targets = sorted(load, key=load.__getitem__)
        else:
            lower = lower[::-1] if occupant.kind == "capacity" else lower
            far = self.tiers.memories[source].distance_to
            targets = [
                node
                for nodes in lower
                for node in sorted(nodes, key=lambda node: (far(node), -self.room[node]))
            ]
        if not gladly:
            others = (node for nodes in self.tiers.levels[level + 1 :] for node in nodes)
            targets += [node for node in others if node in occupant.allowed]
        target = next((node for node in targets if self.room[node] >= size), None)
        return target is not None and self._move(entry, target, reason)

    def _move(self, entry: _Entry, target: int, reason: Reason) -> bool:
        occupant = self.occupants[entry.occupant]
        source, size = int(occupant.node[entry.piece]), int(occupant.size_bytes[entry.piece])
        if size > self.budget_bytes:
            return False
        block = int(occupant.block[entry.piece])
        self.moves.append(Move(entry.occupant, block, source, target, size, reason))
        self.budget_bytes -= size
        for sizes, way in ((self.room, 1), (self._held(entry.occupant), -1)):
            sizes[source] += way * size
            sizes[target] = sizes.get(target, 0) - way * size
        return True

    def _held(self, occupant: int) -> dict[int, int]:
        if occupant not in self.held:
            self.held[occupant] = self.occupants[occupant].held()
        return self.held[occupant]


def _queues(
    occupants: Sequence[Occupant], tiers: Tiers, node: int, level: int, spare_bytes: int
) -> tuple[list[_Entry], list[_Entry]]:
    """The pieces that want in, best first, and those that could leave, worst first."""
    found = [(each, claims(each, node, level, tiers)) for each in occupants]
    if not sum(len(made.piece) for _, made in found):
        return [], []
    who = np.repeat(np.arange(len(found)), [len(made.piece) for _, made in found])
    user = np.array([each.user for each in occupants])[who]
    piece = np.concatenate([made.piece for _, made in found])
    want = np.concatenate([made.want for _, made in found])
    strength = np.concatenate([made.strength for _, made in found])
    size = np.concatenate([each.size_bytes[made.piece] for each, made in found])
    resident = np.concatenate([each.node[made.piece] == node for each, made in found])
    stuck = np.concatenate([~each.movable[made.piece] for each, made in found])
    want, strength = hottest_first(Claims(piece, want, strength), user, size, resident)

    # What a user's claims add up to, from the best down to each. What cannot move counts first.
    order = np.lexsort((~resident, -strength, want, ~stuck, user))
    sums = np.cumsum(size[order])
    firsts = np.flatnonzero(np.diff(user[order], prepend=-1))
    before = np.repeat((sums - size[order])[firsts], np.diff(firsts, append=len(order)))
    claimed = np.empty(len(order))
    claimed[order] = sums - before
    claimed[resident] *= _INCUMBENCY

    wanted = want <= Want.STRIPE
    share = (size[resident].sum() + spare_bytes) / max(1, len(np.unique(user[wanted])))
    rank = np.where(wanted & (claimed <= share), 0, 1 + want) + claimed / (2 * sums[-1])

    def queue(members: np.ndarray, sign: int) -> list[_Entry]:
        best = members[np.argsort(sign * rank[members], kind="stable")[:_MAX_MOVES]]
        columns = (column[best].tolist() for column in (rank, who, piece, want))
        return list(map(_Entry, *columns))

    return queue(np.flatnonzero(~resident), 1), queue(np.flatnonzero(resident & ~stuck), -1)
