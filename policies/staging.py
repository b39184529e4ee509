"""Which staged images give way to a new one: those unused for longest."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Staged:
    digest: str
    size_bytes: int
    owner: int | None
    used_at: float
    in_use: bool


@dataclass(frozen=True)
class Bounds:
    node_bytes: int
    user_bytes: int


def make_room(
    staged: Sequence[Staged], uid: int, size_bytes: int, bounds: Bounds
) -> list[Staged] | None:
    """None if the new image would not fit even so: then nothing gives way."""
    node_excess = size_bytes + sum(each.size_bytes for each in staged) - bounds.node_bytes
    own_bytes = sum(each.size_bytes for each in staged if each.owner == uid)
    user_excess = size_bytes + own_bytes - bounds.user_bytes
    idle = sorted((each for each in staged if not each.in_use), key=lambda each: each.used_at)
    evicted = []
    for each in idle:
        if user_excess > 0 and each.owner == uid:
            evicted.append(each)
            user_excess -= each.size_bytes
            node_excess -= each.size_bytes
    for each in idle:
        if node_excess > 0 and each not in evicted:
            evicted.append(each)
            node_excess -= each.size_bytes
    return evicted if node_excess <= 0 and user_excess <= 0 else None
