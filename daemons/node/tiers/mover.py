"""Carries out a plan with move_pages, in batches so short that no job waits long for a page."""

import errno
import math
import time
from collections import Counter, defaultdict, deque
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
# Batches go in runs of this length, before and after which their pages are looked for.
_RUN_S = 0.25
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
    # It has turned out to be small pages, or may have stood behind one that stopped the kernel.
    is_in_doubt: bool = False

    @property
    def size_bytes(self) -> int:
        return min(self.move.size_bytes, self.end - self.start)


class Mover:
    def __init__(
        self, tell: Callable[[Space, Move, Migrations], None], room: Callable[[], dict[int, int]]
    ) -> None:
        self._tell, self._room = tell, room
        # By whether pages are huge, and by target. Small pages are far slower to move.
        self._bytes_per_s: dict[tuple[bool, int], float] = defaultdict(lambda: _FIRST_BYTES_PER_S)
        self.fault = ""

    @property
    def bytes_per_s(self) -> float:
        return max(self._bytes_per_s.values(), default=_FIRST_BYTES_PER_S)

    def carry_out(
        self, moves: Sequence[Move], spaces: Sequence[Space], tiers: Tiers, for_s: float
    ) -> int:
        """Returns the bytes that it tried to move."""
        until, tried_bytes, self.fault = time.monotonic() + for_s, 0, ""
        # Those in one queue can share a call.
        queues: defaultdict[object, deque[_Chunk]] = defaultdict(deque)
        for move in moves:
            space = spaces[move.occupant]
            for chunk in _chunks(move, space):
                terms = (move.reason, chunk.is_huge, _takes_shared(space, move))
                queues[move.occupant, move.target, terms].append(chunk)
        while queues and time.monotonic() < until:
            # Jobs allocate meanwhile, and a move to a full node would have the kernel swap.
            room = self._room()
            key = next((k for k, queue in queues.items() if _fits(queue[0], room)), None)
            if key is None:
                break
            queue = queues.pop(key)
            run = self._next_run(queue, room)
            try:
                self._run(spaces[run[0].move.occupant], run, tiers)
            except ProcessLookupError:
                queue.clear()
                spaces[run[0].move.occupant].has_ended()
            tried_bytes += sum(max(PAGE_BYTES, c.moved_bytes + c.failed_bytes) for c in run)
            # They take turns, so that room is used soon after it is made.
            if queue:
                queues[key] = queue
        return tried_bytes

    def _next_run(self, queue: deque[_Chunk], room: dict[int, int]) -> list[_Chunk]:
        run = [queue.popleft()]
        target = run[0].move.target
        left = min(room[target], self._bytes_per_s[run[0].is_huge, target] * _RUN_S)
        while queue and queue[0].size_bytes <= (left := left - run[-1].size_bytes):
            run.append(queue.popleft())
        return run

    def _run(self, space: Space, run: list[_Chunk], tiers: Tiers) -> None:
        self._attempt(space, run)
        for chunk in run:
            if chunk.is_in_doubt:
                space.is_huge[chunk.move.block] = chunk.is_huge
                self._attempt(space, [chunk])
        for source in {chunk.move.source for chunk in run}:
            alike = [chunk for chunk in run if chunk.move.source == source]
            move = alike[0].move
            is_up = (tiers.level_of(move.target) or 0) <= (tiers.level_of(source) or 0)
            counts: Counter[str] = Counter()
            for chunk in alike:
                counts["promoted" if is_up else "demoted"] += chunk.moved_bytes
                counts[chunk.cause] += chunk.failed_bytes
            self._tell(space, move, Migrations(**counts))
        blocks = np.array([chunk.move.block for chunk in run])
        space.moved(blocks, np.array([chunk.failed_bytes > chunk.moved_bytes for chunk in run]))

    def _attempt(self, space: Space, run: list[_Chunk]) -> None:
        """The kernel reports failures for some pages that it has moved, so those are looked for."""
        head, is_huge = run[0].move, run[0].is_huge
        # One address moves a huge page. Its last one shows whether it was whole.
        step = BLOCK_BYTES - PAGE_BYTES if is_huge else PAGE_BYTES
        lists = [np.arange(chunk.start, chunk.end, step) for chunk in run]
        addresses = np.concatenate(lists)
        owner = np.repeat(np.arange(len(run)), list(map(len, lists)))
        before = pages.nodes_of(space.pid, addresses)
        there = before == np.array([chunk.move.source for chunk in run])[owner]
        asked = there & (np.arange(len(there)) % 2 == 0) if is_huge else there
        statuses = np.zeros(len(addresses), np.int32)
        rate = self._bytes_per_s[is_huge, head.target]
        statuses[asked] = self._in_batches(space, head, is_huge, addresses[asked])
        after = np.where(there, statuses, before)
        unsure = there & (is_huge | (statuses != head.target))
        after[unsure] = pages.nodes_of(space.pid, addresses[unsure])
        stuck = there & (after == before)
        each = BLOCK_BYTES // 2 if is_huge else PAGE_BYTES
        arrivals = np.bincount(owner, there & (after == head.target)).astype(int).tolist()
        failures = np.bincount(owner, stuck).astype(int).tolist()
        for index, (chunk, moved, failed) in enumerate(zip(run, arrivals, failures, strict=True)):
            if is_huge and 2 not in (moved, failed):
                chunk.is_huge, chunk.is_in_doubt = False, True
                chunk.moved_bytes += moved * PAGE_BYTES
                # One small page was timed as a huge one.
                key = (True, head.target)
                self._bytes_per_s[key] = min(rate, self._bytes_per_s[key])
                continue
            chunk.moved_bytes += moved * each
            chunk.failed_bytes = failed * each
            if failed:
                status = statuses[stuck & (owner == index)][0]
                chunk.cause = _CAUSES.get(status, "pinned")
                chunk.is_in_doubt = status == pages.UNTRIED and len(run) > 1

    def _in_batches(
        self, space: Space, head: Move, is_huge: bool, addresses: pages.Addresses
    ) -> pages.Statuses:
        statuses = np.full(len(addresses), -errno.ENOMEM, np.int32)
        each, shared = BLOCK_BYTES if is_huge else PAGE_BYTES, _takes_shared(space, head)
        done, batches, seconds, key = 0, 0, 0.0, (is_huge, head.target)
        while done < len(addresses):
            rate = self._bytes_per_s[key]
            count = math.ceil(max(BLOCK_BYTES, rate * BATCH_S) / each)
            batch = slice(done, done := done + count)
            began, began_cpu_s = time.monotonic(), time.thread_time()
            try:
                statuses[batch] = pages.move(space.pid, addresses[batch], head.target, shared)
            except ProcessLookupError:
                raise
            except OSError as error:
                # EACCES is for a node that has left the process's cpuset.
                if error.errno not in (errno.ENOMEM, errno.EACCES):
                    self.fault = f"cannot move pages: {error.strerror}"
                break
            batches, seconds = batches + 1, seconds + time.monotonic() - began
            # A call first sleeps until every CPU has answered, and holds up no page meanwhile.
            took_s = max(time.thread_time() - began_cpu_s, 1e-6)
            # Only a long batch, or a full one that went well, shows the rate. It is slow to rise.
            if took_s > BATCH_S or np.count_nonzero(statuses[batch] == head.target) == count:
                shown = len(statuses[batch]) * each / took_s
                self._bytes_per_s[key] = min(1.5 * rate, (rate + shown) / 2)
        self._tell(space, head, Migrations(batches=batches, seconds=seconds))
        return statuses


def _chunks(move: Move, space: Space) -> list[_Chunk]:
    start, end = int(space.starts[move.block]), int(space.ends[move.block])
    is_huge = bool(space.is_huge[move.block]) and (end - start) % BLOCK_BYTES == 0
    starts = range(start, end, BLOCK_BYTES)
    return [_Chunk(move, at, min(at + BLOCK_BYTES, end), is_huge) for at in starts]


def _fits(chunk: _Chunk, room: dict[int, int]) -> bool:
    return chunk.size_bytes <= room[chunk.move.target]


def _takes_shared(space: Space, move: Move) -> bool:
    """Only a job's own forks share its private memory. They may find hot what is cold here."""
    if isinstance(space.owner, Holder):
        # A class is no reason to slow another job that has mapped the file.
        return move.reason not in ("capacity", "socket") or space.is_only_held(move.block)
    return bool(space.is_private[move.block]) and move.reason not in ("cold", "headroom")
