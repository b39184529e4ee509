"""The program that places running jobs' pages: it observes, asks the policies, and acts.

Orders come on its standard input and findings leave on its standard output. It ends with its input,
and so with the node daemon, giving back what it had of the kernel.
"""

import contextlib
import logging
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import msgspec

from moorage.daemons.node.tiers.census import Census
from moorage.daemons.node.tiers.mover import Mover
from moorage.daemons.node.tiers.orders import Findings, Orders
from moorage.daemons.node.tiers.pages import BLOCK_BYTES
from moorage.daemons.node.tiers.room import clear_cache, room_by_node
from moorage.daemons.node.tiers.sampler import Sampler, Sighting
from moorage.daemons.node.tiers.sources.damon import release
from moorage.policies.claims import Occupant
from moorage.policies.placement import is_filling, plan

_TICK_S = 0.25
_CENSUS_S = 2
_FINDINGS_S = 2
# Between rounds that find nothing to do or to look at.
_UNWATCHED_S = 1
# Then it plans afresh.
_MOVING_S = 2
_BACKLOG_S = 15
# Cache is cleared for at most this share of the time, and by this long's migration at once.
_CLEARING, _CLEARED_S = 0.1, 8
# CPU time is saved up for this long, to be spent when a job arrives or changes.
_SAVED_S = 120
# A job waits for the pages of a batch, so a batch must not wait for the job's CPU.
_NICE = -15


class _Allowance:
    """Of something that comes in at a steady rate, and may be overdrawn by one round's use."""

    def __init__(self) -> None:
        self._at, self.left = 0.0, 0.0

    def top_up(self, rate: float, most: float) -> None:
        now = time.monotonic()
        self.left = min(most, self.left + rate * (now - self._at)) if self._at else most
        self._at = now


class Placer:
    def __init__(self) -> None:
        self._census, self._sampler = Census(), Sampler()
        self._mover = Mover(self._census.count, room_by_node)
        self._cpu, self._bytes = _Allowance(), _Allowance()
        self._counted_at = self._told_at = self._due_at = self._looked_at = self._clear_at = 0.0
        self._orders: Orders | None = None
        self._owes_headroom = False
        # A look mostly waits, so pages move meanwhile if there is a CPU to spare.
        self._cpus = self._spare_cpus = os.sched_getaffinity(0)
        self._looker = ThreadPoolExecutor(1, initializer=_run_on, initargs=(self._cpus,))
        self._look: Future[Sighting] | None = None

    def step(self, orders: Orders) -> float:
        """Returns how long to rest."""
        self._cpu.top_up(orders.cpu, orders.cpu * _SAVED_S)
        if orders != self._orders or self._census.has_one_settled():
            self._orders, self._counted_at, self._due_at = orders, 0, 0
        if self._cpu.left <= 0 or time.monotonic() < self._due_at:
            return _TICK_S
        left_s = self._cpu.left
        if self._round(orders):
            return 0
        # While all is calm it spends what it may, or half of that until it has saved up again.
        thrift = 1 if self._has_saved(orders) else 2
        rest_s = (thrift / orders.cpu - 1) * (left_s - self._cpu.left)
        is_watching = time.monotonic() < self._looked_at + _CENSUS_S
        self._due_at = time.monotonic() + max(rest_s, 0 if is_watching else _UNWATCHED_S)
        return _TICK_S

    def findings(self, orders: Orders) -> Findings | None:
        if time.monotonic() < self._told_at + _FINDINGS_S:
            return None
        self._told_at = time.monotonic()
        fault = self._census.fault or self._mover.fault or self._sampler.fault
        return Findings(*self._census.reports(orders.tiers), self._sampler.source_name, fault)

    def close(self) -> None:
        if self._look:
            wait([self._look])
            self._look = None
        self._sampler.close()

    def _round(self, orders: Orders) -> bool:
        """Whether there is more to do at once."""
        began_s, tried_bytes = self._spent_s(), 0
        if time.monotonic() > self._counted_at + _CENSUS_S:
            self._census.take(orders)
            self._counted_at = time.monotonic()
            # A job that has lost its CPU to the placer shows a look nothing.
            measured = (space.cpus for space in self._census.spaces if space.is_measured)
            self._spare_cpus = self._cpus.difference(*measured)
            _run_on(self._spare_cpus or self._cpus)
            _rank_session(_NICE if self._spare_cpus else 0)
        spaces, room = self._census.spaces, room_by_node()
        occupants = [space.occupant() for space in spaces]
        budget = self._budget(orders, occupants)
        terms = (orders.tiers, room, orders.headroom, budget)
        moves = plan(occupants, *terms, hot_may_go=self._owes_headroom)
        # Hot pages make up only for what jobs with a class took, or others could drain them.
        if is_filling(occupants):
            self._owes_headroom = True
        elif budget and not any(move.reason in ("headroom", "socket") for move in moves):
            self._owes_headroom = False
        # A job whose pages are on the move shows less of its habits, and a backlog needs no news.
        planned_bytes = sum(move.size_bytes for move in moves)
        has_backlog = planned_bytes > 0.9 * budget > 0
        if not self._look and time.monotonic() > self._looked_at + _BACKLOG_S * has_backlog:
            self._start_look(orders, occupants, room)
        if self._look and not self._spare_cpus:
            wait([self._look])
        if orders.enforce:
            moving_from_s = time.thread_time()
            tried_bytes = self._mover.carry_out(moves, spaces, orders.tiers, _MOVING_S)
            self._bytes.left -= tried_bytes
            if orders.steps and not moves and not any(each.growing for each in occupants):
                self._clear_cache(orders)
            # These have bounds of their own.
            began_s += time.thread_time() - moving_from_s
        else:
            self._census.intend(moves)
        has_learnt = False
        has_more = tried_bytes and (has_backlog or tried_bytes < 0.9 * planned_bytes)
        if self._look and (self._look.done() or not has_more):
            has_learnt, self._look = self._sampler.learn(self._look.result()), None
        self._cpu.left -= self._spent_s() - began_s
        # Looking again at what is known must leave enough for the next change.
        return tried_bytes > 0 or (
            has_learnt and (self._has_saved(orders) or self._sampler.is_blind)
        )

    def _has_saved(self, orders: Orders) -> bool:
        return self._cpu.left > orders.cpu * _SAVED_S / 2

    def _clear_cache(self, orders: Orders) -> None:
        if (began := time.monotonic()) > self._clear_at:
            clear_cache(orders.tiers, orders.headroom, _CLEARED_S * orders.bytes_per_s)
            self._clear_at = began + max(_CENSUS_S, (time.monotonic() - began) / _CLEARING)

    def _budget(self, orders: Orders, occupants: Sequence[Occupant]) -> int:
        """It can grow to a swap of the largest piece on each socket, and starts at a block's."""
        swaps = 2 * len(orders.tiers.levels[0])
        largest = max([BLOCK_BYTES, *(int(each.size_bytes.max(initial=0)) for each in occupants)])
        self._bytes.top_up(orders.bytes_per_s, max(orders.bytes_per_s, swaps * largest))
        if self._bytes.left < swaps * BLOCK_BYTES:
            return 0
        return int(min(self._bytes.left, max(swaps * largest, self._mover.bytes_per_s * _MOVING_S)))

    def _start_look(
        self, orders: Orders, occupants: Sequence[Occupant], room: dict[int, int]
    ) -> None:
        """Heat matters only where the fast tier is short, or something lies outside it."""
        measured = [space for space in self._census.spaces if space.is_measured]
        pairs = zip(self._census.spaces, occupants, strict=True)
        held = [each.held() for space, each in pairs if space.is_measured]
        fast = orders.tiers.levels[0]
        total = sum(size for each in held for size in each.values())
        inside = sum(each.get(node, 0) for each in held for node in fast)
        kept = orders.headroom * sum(orders.tiers.memories[node].size_bytes for node in fast)
        tight = any(room[n] < 2 * kept / len(fast) + BLOCK_BYTES for n in fast)
        if not total or (inside == total and not tight):
            self._sampler.close()
            return
        fits = max(0.1, (inside + sum(room[node] for node in fast) - kept) / total)
        if look := self._sampler.prepare(measured, fits, orders.heat, orders.mark):
            self._look, self._looked_at = self._looker.submit(look), time.monotonic()

    def _spent_s(self) -> float:
        return time.process_time() + self._sampler.spent_s


def _run_on(cpus: set[int]) -> None:
    """For the calling thread alone. The CPUs may have gone offline."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)


def _rank_session(nice: int) -> None:
    """Where the scheduler groups processes by session, their own priority counts only within it."""
    with contextlib.suppress(OSError):
        if os.getsid(0) == os.getpid():
            Path("/proc/self/autogroup").write_text(str(nice))


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s placer: %(message)s")
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, _NICE)
    with contextlib.suppress(OSError):
        os.setsid()
    # DAMON is aimed through two files a block.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A look's windows can be far shorter than Python's usual turns.
    sys.setswitchinterval(0.0005)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    orders, unread, rest_s = None, b"", 0.0
    with contextlib.closing(Placer()) as placer:
        while True:
            is_idle = orders is None or not (orders.steps or orders.holders)
            if select.select([0], [], [], None if is_idle else rest_s)[0]:
                if not (more := os.read(0, 1 << 20)):
                    return
                *lines, unread = (unread + more).split(b"\n")
                if lines and orders is None:
                    release(msgspec.json.decode(lines[-1], type=Orders).mark)
                orders = msgspec.json.decode(lines[-1], type=Orders) if lines else orders
            if orders is None:
                continue
            rest_s = placer.step(orders)
            if not (orders.steps or orders.holders):
                placer.close()
            if findings := placer.findings(orders):
                sys.stdout.buffer.write(msgspec.json.encode(findings) + b"\n")
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        main()
