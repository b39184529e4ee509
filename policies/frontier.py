"""Which partial plans are worth keeping: those that no other beats on nodes, seconds and loss."""

import numpy as np

from moorage.policies.choices import Ints, Losses

# Up to this many points, comparing every pair is quickest.
_PAIRWISE = 200
# A grid is quickest while it has at most this many cells for each point.
_CELLS_PER_POINT = 60


def undominated(short: Ints, seconds: Ints, loss: Losses, victims: Ints) -> Ints:
    """Indices of the points that no other matches or beats on the first three, cheapest first.

    Of two that lose the same, the one with fewer victims counts as cheaper.
    """
    # In this order only an earlier point can dominate.
    order: Ints = np.lexsort((short, seconds, victims, loss))
    short, seconds = short[order], seconds[order]
    places = np.arange(len(order))
    if len(order) <= 1:
        return order
    if len(order) <= _PAIRWISE:
        beats = (short <= short[:, None]) & (seconds <= seconds[:, None])
        return order.compress(beats.argmax(axis=1) == places)
    rank = np.unique(short, return_inverse=True)[1]
    seconds -= seconds.min()
    shape = int(rank.max()) + 1, int(seconds.max()) + 1
    if shape[0] * shape[1] > _CELLS_PER_POINT * len(order):
        return order[_by_halves(rank, seconds)]
    first = np.full(shape, len(order), dtype=np.int32)
    np.minimum.at(first.ravel(), rank * shape[1] + seconds, places.astype(np.int32))
    first = np.minimum.accumulate(np.minimum.accumulate(first, axis=0), axis=1)
    return order.compress(first[rank, seconds] == places)


def _by_halves(rank: Ints, seconds: Ints) -> Ints:
    """No table is made: time is n log n and memory is n."""
    kept = np.arange(len(rank))
    top, never = int(rank.max()), int(seconds.max()) + 1
    rank = rank.astype(np.min_scalar_type(top))  # numpy sorts narrow integers by radix
    # Two ranks are either equal, or first differ at one bit; so compare within each rank, then
    # each block's lower half with its upper half.
    for bits in range(top.bit_length() + 1):
        block = rank >> bits
        order = block.argsort(kind="stable")
        # Later blocks are shifted below earlier ones, so one running minimum serves them all.
        shift = block[order].astype(np.int64) * (never + 1)
        own = rival = seconds[order]
        if bits:
            upper = (rank[order] >> (bits - 1) & 1).astype(np.bool_)
            own, rival = np.where(upper, own, -1), np.where(upper, never, own)
        beaten = np.minimum.accumulate(rival - shift)[:-1] <= (own - shift)[1:]
        alive = np.ones(len(kept), dtype=np.bool_)
        alive[order[1:][beaten]] = False
        kept, rank, seconds = kept[alive], rank[alive], seconds[alive]
    return kept
