"""The program that places running jobs' pages: it observes, asks the policies, and acts.

Orders come on its standard input and findings leave on its standard output. It ends with its input,
and so with the node daemon, giving back what it had of the kernel.
"""

import contextlib
import logging
import os
import select
import signal
import sys
import time

import msgspec

from moorage.daemons.node.tiers.census import Census
from moorage.daemons.node.tiers.mover import Mover
from moorage.daemons.node.tiers.orders import Findings, Orders
from moorage.daemons.node.tiers.pages import BLOCK_BYTES
from moorage.daemons.node.tiers.room import room_by_node
from moorage.daemons.node.tiers.sampler import Sampler
from moorage.daemons.node.tiers.sources.damon import release
from moorage.daemons.node.tiers.space import Space
from moorage.policies.placement import plan

_TICK_S = 0.25
_CENSUS_S = 1
_FINDINGS_S = 2
# Moving and looking take turns.
_MOVING_S = 0.5
# CPU time is saved up for this long, to be spent when a job arrives or changes.
_SAVED_S = 120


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
        self._mover = Mover(self._census.count)
        self._cpu, self._bytes = _Allowance(), _Allowance()
        self._counted_at = self._told_at = 0.0

    def round(self, orders: Orders) -> float:
        """Returns how long to rest."""
        self._cpu.top_up(orders.cpu, orders.cpu * _SAVED_S)
        if self._cpu.left <= 0:
            return max(_TICK_S, -self._cpu.left / orders.cpu)
        began_s, has_moved = self._spent_s(), False
        if time.monotonic() > self._counted_at + _CENSUS_S:
            self._census.take(orders)
            self._counted_at = time.monotonic()
        spaces = self._census.spaces
        self._measure(spaces, orders)
        room = room_by_node()
        # A plan must have the budget for a swap of the largest block, on each socket.
        least = 2 * len(orders.tiers.levels[0]) * max((s.block_bytes for s in spaces), default=0)
        self._bytes.top_up(orders.bytes_per_s, max(orders.bytes_per_s, least))
        budget = int(self._bytes.left) if self._bytes.left >= max(least, BLOCK_BYTES) else 0
        moves = plan([s.occupant() for s in spaces], orders.tiers, room, orders.headroom, budget)
        self._cpu.left -= self._spent_s() - began_s
        if not orders.enforce:
            self._census.intend(moves)
        elif moves:
            tried_bytes = self._mover.carry_out(moves, spaces, orders.tiers, room, _MOVING_S)
            self._bytes.left -= tried_bytes
            has_moved = tried_bytes > 0
        if has_moved or self._sampler.is_eager:
            return 0
        # While all is calm it spends half of what it may.
        return max(_TICK_S, 2 * (self._spent_s() - began_s) / orders.cpu)

    def findings(self, orders: Orders) -> Findings | None:
        if time.monotonic() < self._told_at + _FINDINGS_S:
            return None
        self._told_at = time.monotonic()
        fault = self._census.fault or self._mover.fault or self._sampler.fault
        return Findings(*self._census.reports(orders.tiers), self._sampler.source_name, fault)

    def close(self) -> None:
        self._sampler.close()

    def _measure(self, spaces: list[Space], orders: Orders) -> None:
        """Heat matters only where the fast tier is short, or something lies outside it."""
        measured = [space for space in spaces if space.is_measured]
        held = [space.occupant().held() for space in measured]
        fast, room = orders.tiers.levels[0], room_by_node()
        total = sum(size for each in held for size in each.values())
        inside = sum(each.get(node, 0) for each in held for node in fast)
        kept = orders.headroom * sum(orders.tiers.memories[node].size_bytes for node in fast)
        tight = any(room[n] < 2 * kept / len(fast) + BLOCK_BYTES for n in fast)
        if not total or (inside == total and not tight):
            self._sampler.close()
            return
        fits = max(0.1, (inside + sum(room[node] for node in fast) - kept) / total)
        self._sampler.look(measured, fits, orders.heat, orders.mark)

    def _spent_s(self) -> float:
        return time.process_time() + self._sampler.spent_s


def main() -> None:
    logging.basicConfig(level=logging.DEBUG, format="%(asctime)s placer: %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    orders, unread, rest_s = None, b"", 0.0
    with contextlib.closing(Placer()) as placer:
        while True:
            is_idle = orders is None or not (orders.steps or orders.holders)
            if select.select([0], [], [], None if is_idle else min(rest_s, _FINDINGS_S))[0]:
                if not (more := os.read(0, 1 << 20)):
                    return
                *lines, unread = (unread + more).split(b"\n")
                if lines and orders is None:
                    release(msgspec.json.decode(lines[-1], type=Orders).mark)
                orders = msgspec.json.decode(lines[-1], type=Orders) if lines else orders
            if orders is None:
                continue
            rest_s = placer.round(orders)
            if not (orders.steps or orders.holders):
                placer.close()
            if findings := placer.findings(orders):
                sys.stdout.buffer.write(msgspec.json.encode(findings) + b"\n")
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        main()
