"""Which rank keeps a second copy of each rank's shard, and in what order shards travel."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Trip(NamedTuple):
    shard: int
    sender: int
    receiver: int


def partner_trips(nodes: Sequence[Hashable]) -> list[Trip]:
    """`nodes` has each rank's node. Each node's shards go to the next node, spread over its ranks.

    On one node there are none.
    """
    by_node: dict[Hashable, list[int]] = defaultdict(list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    ring = list(by_node.values())
    if len(ring) < 2:
        return []
    return [
        Trip(rank, rank, there[index % len(there)])
        for here, there in zip(ring, [*ring[1:], ring[0]], strict=True)
        for index, rank in enumerate(here)
    ]


def rounds(trips: Iterable[Trip]) -> list[list[Trip]]:
    """In a round no rank sends twice or receives twice."""
    found: dict[int, list[Trip]] = defaultdict(list)
    sends: dict[int, set[int]] = defaultdict(set)
    receives: dict[int, set[int]] = defaultdict(set)
    for trip in trips:
        taken = sends[trip.sender] | receives[trip.receiver]
        turn = min(set(range(len(taken) + 1)) - taken)
        sends[trip.sender].add(turn)
        receives[trip.receiver].add(turn)
        found[turn].append(trip)
    return [found[turn] for turn in sorted(found)]
