"""Which frames leave a level of the cache: of those that need no flush, the ones read last.

Belady's rule over the hinted order, and least recently used where there is no hint.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The next use of a frame that no hint names, and of one that is being read now.
NEVER, NOW = 1 << 62, -1


class Standing(NamedTuple):
    """Sorts first what should go first."""

    minus_next_use: int
    used_at: int
    size_bytes: int


def standing(next_use: int, used_at: int, size_bytes: int) -> Standing:
    return Standing(-next_use, used_at, size_bytes)


def victims(in_order: Iterable[Standing], need_bytes: int, wanted_at: int) -> list[int] | None:
    """Places in `in_order`, of which no more is read than it takes.

    None if the room would cost a frame that is wanted no later than the newcomer.
    """
    sizes: list[int] = []
    spare_bytes = -need_bytes
    for each in in_order:
        if -each.minus_next_use <= wanted_at:
            return None
        sizes.append(each.size_bytes)
        if (spare_bytes := spare_bytes + each.size_bytes) >= 0:
            break
    else:
        return None
    # A large last one can make smaller ones needless. Those that are wanted soonest stay.
    chosen = []
    for place in reversed(range(len(sizes))):
        if sizes[place] <= spare_bytes:
            spare_bytes -= sizes[place]
        else:
            chosen.append(place)
    return chosen


def is_scattered(next_uses: Sequence[int], snapshots: int) -> bool:
    """Whether a batch would mostly wait in the cache unread, and is better fetched in parts."""
    return 2 * len(next_uses) < snapshots or next_uses[-1] - next_uses[0] > 4 * snapshots
