"""Which partial plans are worth keeping: those that no other beats on nodes, seconds and loss."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Losses = NDArray[Any]  # int64 where every loss is whole, so that sums are exact; else float64


def undominated(short: Ints, seconds: Ints, loss: Losses) -> Ints:
    """Indices of the points that no other matches or beats on all three, cheapest first.

    Of equal points the first is kept. No table is made: time is n log n and memory is n.
    """
    kept = np.lexsort((short, seconds, loss))
    counts, rank = np.unique(short[kept], return_inverse=True)
    rank = rank.astype(np.min_scalar_type(len(counts)))  # numpy sorts narrow integers by radix
    seconds = seconds[kept]
    never = int(seconds.max(initial=0)) + 1

    # In this order only an earlier point can dominate. Two ranks are either equal, or first differ
    # at one bit; so compare within each rank, then each block's lower half with its upper half.
    for bits in range((len(counts) - 1).bit_length() + 1):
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
