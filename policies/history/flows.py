"""Maximum and least-cost flows, in whole bytes, from senders to receivers over a matrix of links.

SciPy has a maximum flow in 32 bits and no least-cost flow; both are built here on that one routine.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

Bytes = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# SciPy adds the capacities of an edge and of its reverse in an int32.
MOST_UNITS = 2**30 - 1
# Costs are rounded to whole steps, so that float64 sums them exactly and equal paths compare equal.
COST_STEPS = 2**36


@dataclass(frozen=True)
class Network:
    supply_bytes: Bytes  # [senders]
    link_bytes: Bytes  # [senders, receivers]
    room_bytes: Bytes  # [receivers]


def stuck_senders(network: Network) -> Mask:
    """The senders behind a minimum cut; none if the whole supply can be placed."""
    residual = _Residual(network)
    residual.augment(network.link_bytes > 0)
    if not residual.supply_bytes.any():
        return np.zeros(len(network.supply_bytes), dtype=np.bool_)
    from_sender, _ = residual.distances_to_room(np.zeros(network.link_bytes.shape))
    return np.isinf(from_sender)


def cheapest_flow(network: Network, cost: Floats) -> Bytes:
    """The bytes on each link that place the whole supply at the least cost, given for one byte.

    The primal-dual method: each round fills the shortest paths of all the senders at once, so a few
    distinct costs take a few rounds.
    """
    steps = np.rint(cost * (COST_STEPS / cost.max()))
    residual = _Residual(network)
    while residual.supply_bytes.any():
        from_sender, from_receiver = residual.distances_to_room(steps)
        if np.isinf(from_sender[residual.supply_bytes > 0]).any():
            raise ValueError(f"{residual.supply_bytes.sum()} bytes of the supply cannot be placed")
        residual.augment(from_sender[:, None] == steps + from_receiver)
    return residual.sent_bytes


class _Residual:
    """A flow under construction, and what it leaves of the network."""

    def __init__(self, network: Network) -> None:
        self.supply_bytes = network.supply_bytes.copy()
        self.link_bytes = network.link_bytes.copy()
        self.room_bytes = network.room_bytes.copy()
        self.sent_bytes = np.zeros_like(network.link_bytes)

    def distances_to_room(self, cost: Floats) -> tuple[Floats, Floats]:
        """The cost of one more byte from each sender and each receiver; infinite without a path."""
        # Bellman-Ford on the dense matrix ends sooner than a graph for csgraph can be built.
        forward = np.where(self.link_bytes > 0, cost, np.inf)
        senders, receivers = np.nonzero(self.sent_bytes > 0)
        refund = cost[senders, receivers]
        from_receiver = np.where(self.room_bytes > 0, 0.0, np.inf)
        from_sender = (forward + from_receiver).min(axis=1)
        while True:
            before = from_receiver.copy()
            np.minimum.at(from_receiver, receivers, from_sender[senders] - refund)
            nearer = np.flatnonzero(from_receiver < before)
            if not nearer.size:
                return from_sender, from_receiver
            through = (forward[:, nearer] + from_receiver[nearer]).min(axis=1)
            from_sender = np.minimum(from_sender, through)

    def augment(self, usable: Mask) -> None:
        """Add a maximum flow over the usable links, in either direction."""
        count = len(self.supply_bytes)
        sender, receiver = np.nonzero(usable)
        sending, receiving = np.flatnonzero(self.supply_bytes), np.flatnonzero(self.room_bytes)
        sink = count + len(self.room_bytes)
        source = sink + 1
        tails = np.concatenate(
            [sender, count + receiver, count + receiving, np.full_like(sending, source)]
        )
        heads = np.concatenate([count + receiver, sender, np.full_like(receiving, sink), sending])
        order = np.argsort(tails.astype(np.min_scalar_type(source)), kind="stable")
        columns = heads[order].astype(np.int32)
        starts = np.searchsorted(tails[order], np.arange(source + 2)).astype(np.int32)

        bound_bytes = int(self.supply_bytes.sum())
        while bound_bytes:
            unit_bytes = -(-bound_bytes // MOST_UNITS)
            free_bytes = np.concatenate(
                [
                    self.link_bytes[sender, receiver],
                    self.sent_bytes[sender, receiver],
                    self.room_bytes[receiving],
                    self.supply_bytes[sending],
                ]
            )
            units = (np.minimum(free_bytes, bound_bytes) // unit_bytes).astype(np.int32)
            graph = csr_array((units[order], columns, starts), shape=(source + 1, source + 1))
            moved = maximum_flow(graph, source, sink).flow.toarray()[:count, count:sink]
            moved_bytes = moved.astype(np.int64) * unit_bytes
            self.sent_bytes += moved_bytes
            self.link_bytes -= moved_bytes
            self.supply_bytes -= moved_bytes.sum(axis=1)
            self.room_bytes -= moved_bytes.sum(axis=0)
            # Coarse units leave less than one unit on each edge of the cut, for a finer pass.
            bound_bytes = min(int(self.supply_bytes.sum()), (unit_bytes - 1) * len(units))
