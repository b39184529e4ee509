"""Plan which ranks send their overflow to which peers, so that the slowest is blocked least.

A rank's links work side by side, and what it does not send goes to its own disk. The blocking time
is the greatest bytes / rate over every disk, link and port.

Every borrower computes the plan for itself, so nothing here may differ between machines: sorts are
stable, and no sum goes through BLAS.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.policies.history.flows import (
    Bytes,
    Floats,
    Network,
    cheapest_flow,
    stuck_senders,
)

# Plans aim this far above a lower bound, which leaves room to round down to whole bytes.
SLACK = 1e-3
# Each pass halves, in ratio, the gap between the greedy's best time and the last one it missed.
GREEDY_PASSES = 5


@dataclass(frozen=True)
class Ranks:
    """What the ranks told each other. A rank's own spare space counts against its overflow."""

    overflow_bytes: Bytes  # [n]
    spare_bytes: Bytes  # [n]
    disk_bytes_per_s: Floats  # [n], each rank's own slow link, of unlimited capacity
    peer_bytes_per_s: Floats  # [n, n], from row to column; 0 where it cannot send
    port_bytes_per_s: Floats  # [n], to or from all of a rank's peers together

    def __post_init__(self) -> None:
        n = len(self.overflow_bytes)
        for name, values in vars(self).items():
            shape = (n, n) if name == "peer_bytes_per_s" else (n,)
            if values.shape != shape:
                raise ValueError(f"{name} has shape {values.shape}; {n} ranks need {shape}")
            if not (values >= 0).all():
                raise ValueError(f"{name} holds {values.min()}; give 0 or more")
        if not self.disk_bytes_per_s.all():
            raise ValueError("disk_bytes_per_s holds 0; every rank needs a disk to fall back on")


class Transfer(NamedTuple):
    borrower: int
    lender: int
    size_bytes: int


def greedy(ranks: Ranks) -> tuple[Transfer, ...]:
    """Serve the largest overflow first, over its quickest links; never worse than not borrowing.

    A borrower takes only what its disk cannot write by a common deadline, or the first would use up
    the space that the others need. After a miss the deadline is put back, and those who
    missed it go first.
    """
    sides = _Sides.of(ranks)
    if sides is None:
        return ()
    turns = np.argsort(-sides.overflow_bytes, kind="stable")
    quickest_first = np.argsort(-sides.link_rate, axis=1, kind="stable")
    best, best_s = np.zeros(sides.link_rate.shape, dtype=np.int64), sides.alone_s()
    missed_s = sides.lower_bound_s()
    deadline_s = missed_s * (1 + SLACK)
    for _ in range(GREEDY_PASSES):
        if best_s <= missed_s * (1 + 2 * SLACK):
            break
        network = sides.network(deadline_s)
        sent_bytes = _fill(network, turns, quickest_first)
        disk_s = (sides.overflow_bytes - sent_bytes.sum(axis=1)) / sides.disk_rate
        taken_s = max(deadline_s, float(disk_s.max()))
        if taken_s < best_s:
            best, best_s = sent_bytes, taken_s
        if taken_s > deadline_s:
            missed_s = deadline_s
            turns = turns[np.argsort(disk_s[turns] <= deadline_s, kind="stable")]
        deadline_s = float(np.sqrt(missed_s * best_s))
    return sides.transfers(best)


def flow(ranks: Ranks) -> tuple[Transfer, ...]:
    """The least blocking time, to within 2 x SLACK, by the plan that spends least time on links.

    Planning slows with the number of distinct link rates, so give classes, not noisy measurements.
    """
    sides = _Sides.of(ranks)
    if sides is None:
        return ()
    deadline_s = _least_deadline_s(sides)
    if deadline_s >= sides.alone_s():
        return ()
    rate = sides.link_rate
    s_per_byte = np.divide(1, rate, out=np.zeros_like(rate), where=rate > 0)
    return sides.transfers(cheapest_flow(sides.network(deadline_s), s_per_byte))


def blocking_s(ranks: Ranks, transfers: Iterable[Transfer]) -> float:
    """The longest that any rank is blocked; infinite if the plan uses a link that is not there."""
    sent_bytes = np.zeros(ranks.peer_bytes_per_s.shape)
    for borrower, lender, size_bytes in transfers:
        sent_bytes[borrower, lender] += size_bytes
    out_bytes, in_bytes = sent_bytes.sum(axis=1), sent_bytes.sum(axis=0)
    return max(
        _longest_s(_net_bytes(ranks) - out_bytes, ranks.disk_bytes_per_s),
        _longest_s(sent_bytes, ranks.peer_bytes_per_s),
        _longest_s(np.maximum(out_bytes, in_bytes), ranks.port_bytes_per_s),
    )


def _longest_s(size_bytes: Floats, rate: Floats) -> float:
    used = size_bytes > 0
    with np.errstate(divide="ignore"):
        return float((size_bytes[used] / rate[used]).max(initial=0))


def _net_bytes(ranks: Ranks) -> Bytes:
    return ranks.overflow_bytes.astype(np.int64) - ranks.spare_bytes.astype(np.int64)


@dataclass(frozen=True)
class _Sides:
    """The ranks as borrowers (rows) and lenders (columns). Rates are in bytes a second."""

    borrowers: NDArray[np.intp]
    lenders: NDArray[np.intp]
    overflow_bytes: Bytes
    spare_bytes: Bytes
    disk_rate: Floats
    link_rate: Floats
    send_rate: Floats
    receive_rate: Floats

    @staticmethod
    def of(ranks: Ranks) -> "_Sides | None":
        net_bytes = _net_bytes(ranks)
        borrowers, lenders = np.flatnonzero(net_bytes > 0), np.flatnonzero(net_bytes < 0)
        if not (borrowers.size and lenders.size):
            return None
        return _Sides(
            borrowers,
            lenders,
            overflow_bytes=net_bytes[borrowers],
            spare_bytes=-net_bytes[lenders],
            disk_rate=ranks.disk_bytes_per_s[borrowers].astype(np.float64),
            link_rate=ranks.peer_bytes_per_s[borrowers[:, None], lenders].astype(np.float64),
            send_rate=ranks.port_bytes_per_s[borrowers].astype(np.float64),
            receive_rate=ranks.port_bytes_per_s[lenders].astype(np.float64),
        )

    def alone_s(self) -> float:
        return float((self.overflow_bytes / self.disk_rate).max())

    def network(self, deadline_s: float) -> Network:
        """What must leave each borrower, and what can be carried and taken in, by the deadline."""

        def carried(rate: Floats, most_bytes: Bytes) -> Bytes:
            return np.minimum(deadline_s * rate, most_bytes).astype(np.int64)

        supply_bytes = self.overflow_bytes - carried(self.disk_rate, self.overflow_bytes)
        # A borrower sends its supply and no more, so its port either carries that or bars it.
        fits = supply_bytes <= deadline_s * self.send_rate
        return Network(
            supply_bytes,
            link_bytes=carried(self.link_rate, self.spare_bytes) * fits[:, None],
            room_bytes=carried(self.receive_rate, self.spare_bytes),
        )

    def lower_bound_s(self) -> float:
        """A time that no plan beats, and that the best plan usually reaches.

        It tries the likeliest cuts: each borrower alone, and the k slowest together for every k.
        """
        slowest = np.argsort(-self.overflow_bytes / self.disk_rate, kind="stable")

        def groups(values: Floats) -> Floats:
            return np.concatenate([values, values[slowest].cumsum(axis=0)])

        overflow_bytes = self.overflow_bytes.astype(np.float64)
        ports_s = float((overflow_bytes / (self.disk_rate + self.send_rate)).max())
        return self.drain_s(
            groups(overflow_bytes), groups(self.disk_rate), groups(self.link_rate), ports_s
        )

    def drain_s(
        self, overflow_bytes: Floats, disk_rate: Floats, link_rate: Floats, at_least_s: float
    ) -> float:
        """The longest that a group of borrowers (a row of sums) needs, with the lenders to itself.

        What a group gets rid of is concave and piecewise linear in time, so Newton's method climbs
        to the answer in a few steps.
        """
        rate = np.minimum(link_rate, self.receive_rate)
        while True:
            full = at_least_s * rate >= self.spare_bytes
            left_bytes = overflow_bytes - np.where(full, self.spare_bytes, 0).sum(axis=1)
            step_s = float((left_bytes / (disk_rate + np.where(full, 0, rate).sum(axis=1))).max())
            if step_s <= at_least_s:
                return at_least_s
            at_least_s = step_s

    def transfers(self, sent_bytes: Bytes) -> tuple[Transfer, ...]:
        rows, columns = np.nonzero(sent_bytes)
        fields = self.borrowers[rows], self.lenders[columns], sent_bytes[rows, columns]
        return tuple(map(Transfer, *(field.tolist() for field in fields)))


def _least_deadline_s(sides: _Sides) -> float:
    """Newton's method on the minimum cut: the borrowers that miss one deadline set the next."""
    low_s, high_s = sides.lower_bound_s(), sides.alone_s()
    stride = SLACK
    while high_s > low_s * (1 + 2 * SLACK):
        deadline_s = min(low_s * (1 + stride), (low_s + high_s) / 2)
        stuck = stuck_senders(sides.network(deadline_s))
        if not stuck.any():
            high_s = deadline_s
            continue
        low_s = sides.drain_s(
            sides.overflow_bytes[stuck].sum(keepdims=True, dtype=np.float64),
            sides.disk_rate[stuck].sum(keepdims=True),
            sides.link_rate[stuck].sum(axis=0, keepdims=True),
            deadline_s,
        )
        if low_s == deadline_s:
            # Only rounding to whole bytes is in the way, which no cut predicts: gallop and bisect.
            stride *= 4
    return high_s


def _fill(network: Network, borrowers: NDArray[np.intp], lenders: NDArray[np.intp]) -> Bytes:
    """Let the borrowers in turn take what they need, each from its own row of lenders in turn."""
    sent_bytes = np.zeros_like(network.link_bytes)
    room_bytes = network.room_bytes.copy()
    for borrower in borrowers[network.supply_bytes[borrowers] > 0]:
        order = lenders[borrower]
        offered_bytes = np.minimum(network.link_bytes[borrower], room_bytes)[order]
        wanted_bytes = network.supply_bytes[borrower] - offered_bytes.cumsum() + offered_bytes
        sent_bytes[borrower][order] = np.minimum(offered_bytes, np.maximum(wanted_bytes, 0))
        room_bytes -= sent_bytes[borrower]
    return sent_bytes
