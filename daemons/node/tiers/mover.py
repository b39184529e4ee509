"""Carries out a plan with move_pages, in batches so short that no job waits long for a page."""

import errno
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from moorage.daemons.node.tiers import pages
from moorage.daemons.node.tiers.orders import Holder
from moorage.daemons.node.tiers.pages import BLOCK_BYTES, PAGE_BYTES
from moorage.daemons.node.tiers.space import Space
from moorage.policies.placement import Move
from moorage.policies.tiers import Tiers
from moorage.protocol.cluster import Migrations

BATCH_S = 0.02
# Until a batch has been timed.
_FIRST_BYTES_PER_S = 200 << 20
_CAUSES = {-errno.EACCES: "shared", -errno.ENOMEM: "no_room"}


@dataclass
class _Chunk:
    """At most a huge page's worth of a move."""

    move: Move
    start: int
    end: int
    is_huge: bool
    moved_bytes: int = 0
    failed_bytes: int = 0
    cause: str = "pinned"


class Mover:
    def __init__(self, tell: Callable[[Space, Move, Migrations], None]) -> None:
        self._tell = tell
        # Small pages are far slower to move.
        self._bytes_per_s = dict.fromkeys((False, True), float(_FIRST_BYTES_PER_S))
        self.fault = ""

    def carry_out(
        self,
        moves: Sequence[Move],
        spaces: Sequence[Space],
        tiers: Tiers,
        room: dict[int, int],
        for_s: float,
    ) -> int:
        """Returns the bytes that it tried to move."""
        until, tried_bytes = time.monotonic() + for_s, 0
        pending = [chunk for move in moves for chunk in _chunks(move, spaces[move.occupant])]
        while time.monotonic() < until and (batch := self._next_batch(pending, spaces, room)):
            taken = set(map(id, batch))
            pending = [chunk for chunk in pending if id(chunk) not in taken]
            tried_bytes += sum(map(_size_of, batch))
            space = spaces[batch[0].move.occupant]
            try:
                self._run(space, batch, tiers)
            except ProcessLookupError:
                pending = [chunk for chunk in pending if spaces[chunk.move.occupant] is not space]
            for chunk in batch:
                room[chunk.move.source] += chunk.moved_bytes
                room[chunk.move.target] -= chunk.moved_bytes
        return tried_bytes

    def _next_batch(
        self, pending: list[_Chunk], spaces: Sequence[Space], room: dict[int, int]
    ) -> list[_Chunk]:
        """One call's worth: the first chunk that there is room for, and later ones like it."""

        def kind(chunk: _Chunk) -> object:
            move = chunk.move
            return (
                move.occupant,
                move.target,
                move.reason,
                chunk.is_huge,
                _takes_shared(spaces[move.occupant], move),
            )

        head = next((c for c in pending if _size_of(c) <= room[c.move.target]), None)
        if head is None:
            return []
        left = min(room[head.move.target], self._bytes_per_s[head.is_huge] * BATCH_S)
        batch: list[_Chunk] = []
        wanted = kind(head)
        for chunk in pending:
            if chunk.move.target == head.move.target and kind(chunk) == wanted:
                if batch and _size_of(chunk) > left:
                    break
                batch.append(chunk)
                left -= _size_of(chunk)
        return batch

    def _run(self, space: Space, batch: list[_Chunk], tiers: Tiers) -> None:
        head, is_huge = batch[0].move, batch[0].is_huge
        seconds, gave_up = self._attempt(space, batch)
        batches = 1
        if moved_bytes := sum(chunk.moved_bytes for chunk in batch):
            rate = self._bytes_per_s[is_huge]
            # Quick to slow down, and slow to speed up.
            self._bytes_per_s[is_huge] = min(1.5 * rate, (rate + moved_bytes / seconds) / 2)
        for chunk in batch:
            # It turned out to be small pages, or may have stood behind one that stopped the kernel.
            if chunk.is_huge != is_huge or (gave_up and chunk.failed_bytes and len(batch) > 1):
                space.is_huge[chunk.move.block] = chunk.is_huge
                seconds += self._attempt(space, [chunk])[0]
                batches += 1
        self._tell(space, head, Migrations(batches=batches, seconds=seconds))
        for chunk in batch:
            move = chunk.move
            is_up = (tiers.level_of(move.target) or 0) < (tiers.level_of(move.source) or 0)
            way = "promoted" if is_up else "demoted"
            counts = {way: chunk.moved_bytes, chunk.cause: chunk.failed_bytes}
            self._tell(space, move, Migrations(**counts))
        blocks = np.array([chunk.move.block for chunk in batch])
        space.moved(blocks, np.array([chunk.failed_bytes > chunk.moved_bytes for chunk in batch]))

    def _attempt(self, space: Space, batch: list[_Chunk]) -> tuple[float, bool]:
        """How long the call took, and whether it stopped early. What moved is asked afterwards."""
        head, is_huge = batch[0].move, batch[0].is_huge
        lists = [
            np.array([c.start, c.end - PAGE_BYTES])
            if is_huge
            else np.arange(c.start, c.end, PAGE_BYTES)
            for c in batch
        ]
        addresses = np.concatenate(lists)
        owner = np.repeat(np.arange(len(batch)), list(map(len, lists)))
        before = pages.nodes_of(space.pid, addresses)
        there = before == np.array([chunk.move.source for chunk in batch])[owner]
        # One address moves a huge page. Its last one shows whether it was whole.
        asked = there & (np.arange(len(there)) % 2 == 0) if is_huge else there
        statuses, began = np.zeros(len(addresses), np.int32), time.monotonic()
        try:
            left, statuses[asked] = pages.move(
                space.pid, addresses[asked], head.target, _takes_shared(space, head)
            )
        except ProcessLookupError:
            raise
        except OSError as error:
            # EACCES is for a node that has left the process's cpuset.
            left, statuses[:] = 0, -errno.ENOMEM
            if error.errno not in (errno.ENOMEM, errno.EACCES):
                self.fault = f"cannot move pages: {error.strerror}"
        seconds = time.monotonic() - began
        after = pages.nodes_of(space.pid, addresses)
        moved = np.bincount(owner, there & (after == head.target))
        stuck = there & (after == before)
        for index, (chunk, failures) in enumerate(
            zip(batch, np.bincount(owner, stuck), strict=True)
        ):
            if is_huge and 2 not in (moved[index], failures):
                chunk.is_huge, chunk.moved_bytes = False, int(moved[index]) * PAGE_BYTES
                continue
            each = (chunk.end - chunk.start) // 2 if is_huge else PAGE_BYTES
            chunk.moved_bytes += int(moved[index]) * each
            chunk.failed_bytes = int(failures) * each
            if failures:
                chunk.cause = _CAUSES.get(statuses[stuck & (owner == index)][0], "pinned")
        return seconds, left > 0


def _chunks(move: Move, space: Space) -> list[_Chunk]:
    start, end = int(space.starts[move.block]), int(space.ends[move.block])
    is_huge = bool(space.is_huge[move.block]) and (end - start) % BLOCK_BYTES == 0
    starts = range(start, end, BLOCK_BYTES)
    return [_Chunk(move, at, min(at + BLOCK_BYTES, end), is_huge) for at in starts]


def _size_of(chunk: _Chunk) -> int:
    return min(chunk.move.size_bytes, chunk.end - chunk.start)


def _takes_shared(space: Space, move: Move) -> bool:
    """Only a job's own forks share its private memory. They may find hot what is cold here."""
    if isinstance(space.owner, Holder):
        return True
    return bool(space.is_private[move.block]) and move.reason not in ("cold", "headroom")
