"""Compress now, later or never: what to do with data that has not been sent.

One packer and one link work side by side. After Maurya and others' accumulated compression.
"""

from typing import Literal, NamedTuple

Choice = Literal["raw", "compress", "wait"]

# A smaller saving does not pay for unpacking.
INCOMPRESSIBLE = 0.92
# The packer takes a core from the job, so it must save the link this share of its own time.
_LEAST_YIELD = 0.2
# The link has enough queued if it stays busy for so long, as a thread can be this late.
LATE_S = 0.01
# With less of the cache free, the job is about to block.
_TIGHT = 0.25
# While the cache has room, a link that is this much slower than the job costs less than packing.
_NEARLY = 1.2


class Model(NamedTuple):
    """For the data at hand. `ratio` is packed over raw."""

    call_s: float
    pack_s_per_byte: float
    ratio: float
    link_s_per_byte: float


class Load(NamedTuple):
    size_bytes: int
    # Of all that waits, with it: the size, the time to pack it, and the size then.
    unsent_bytes: int
    unsent_pack_s: float
    unsent_packed_bytes: float
    # Until the link has written all that is queued for it, and until the packer is free.
    backlog_s: float
    packer_s: float
    # How long the job takes to make as much again, when it is not held up.
    pace_s: float
    free_share: float
    # Whether a local disk or a neighbour would take it at once.
    has_other_room: bool = False


def should_grow(waited_s: float, least_s: float, backlog_s: float, free_share: float) -> bool:
    """Whether a batch that has room stays open: for a moment, and then while that is free."""
    return waited_s < least_s or (backlog_s > least_s + LATE_S and free_share > 0)


def keeps_up(load: Load, link_s_per_byte: float) -> bool:
    """Whether raw data costs the job nothing, so that it need not even be looked at."""
    raw_s = load.size_bytes * link_s_per_byte
    behind_s = load.backlog_s + (load.unsent_bytes - load.size_bytes) * link_s_per_byte
    return raw_s <= load.pace_s * _NEARLY and (load.free_share > _TIGHT or behind_s <= 2 * LATE_S)


def choose(load: Load, model: Model) -> Choice:
    if keeps_up(load, model.link_s_per_byte):
        return "raw"
    raw_s = load.size_bytes * model.link_s_per_byte
    packed_s = raw_s * model.ratio
    pack_s = model.call_s + load.size_bytes * model.pack_s_per_byte
    if model.ratio > INCOMPRESSIBLE or raw_s - packed_s < _LEAST_YIELD * pack_s:
        return "raw"
    if not load.packer_s:
        # The link need not idle meanwhile, if it has a backlog or can take the others raw.
        other_s = load.backlog_s + load.unsent_bytes * model.link_s_per_byte - raw_s
        return "compress" if max(other_s, pack_s) + packed_s < other_s + raw_s else "raw"
    if load.has_other_room and load.free_share < _TIGHT:
        return "raw"
    # Only time that the link would otherwise lose goes to raw data.
    is_packer_slower = load.unsent_pack_s > load.unsent_packed_bytes * model.link_s_per_byte
    is_hungry = is_packer_slower and load.backlog_s < max(pack_s, LATE_S)
    all_packed_s = load.packer_s + load.unsent_pack_s + packed_s
    return "raw" if is_hungry and load.backlog_s + raw_s < all_packed_s else "wait"
