"""What each process claims of one NUMA node of an upper tier, by its class and its heat."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from moorage.policies.heat import HYSTERESIS, Bounds, Floats, Indices, Mask
from moorage.policies.tiers import Class, Ladder, Tiers

Sizes = NDArray[np.int64]

# Cool pieces gain little by changing places, and their heat is the least certain.
_COOL_HYSTERESIS = 4
# Of a bandwidth process's bytes: how far a node's part may be from its proportion.
_TOLERANCE = 0.04


class Want(IntEnum):
    """In order of right."""

    HOT = 0
    STRIPE = 1
    COOL = 2
    # These two leave as soon as there is room below.
    SURPLUS = 3
    CAPACITY = 4


@dataclass(frozen=True)
class Occupant:
    """A process. A piece is the part of one of its blocks that lies on one node."""

    user: int
    kind: Class
    ladder: Ladder
    allowed: frozenset[int]
    # Still filling its memory, so that what it gave up it would take again at once.
    growing: bool
    # One entry a piece.
    block: Indices
    node: Indices
    size_bytes: Sizes
    movable: Mask
    # One entry a block.
    heat: Bounds

    def held(self) -> dict[int, int]:
        sums = np.bincount(self.node, self.size_bytes)
        return {int(node): int(sums[node]) for node in np.flatnonzero(sums)}


@dataclass(frozen=True)
class Claims:
    """One entry for each piece that is on the node, or wants to be."""

    piece: Indices
    want: NDArray[np.int8]
    # Orders one user's pieces of one want: the greatest first.
    strength: Floats


def claims(occupant: Occupant, upper: int, level: int, tiers: Tiers) -> Claims:
    resident = np.flatnonzero(occupant.node == upper)
    if occupant.kind == "capacity":
        return _claims(resident, Want.CAPACITY, 0)
    if occupant.kind == "bandwidth":
        return _for_bandwidth(occupant, resident, upper, level, tiers)
    heat = occupant.heat
    outside = _below(occupant, upper, level, tiers)
    outside = outside[heat.low[occupant.block[outside]] > 0]
    held, wanted = occupant.block[resident], occupant.block[outside]
    strength = np.concatenate([heat.high[held] * HYSTERESIS, heat.low[wanted]])
    # What has not been measured has the benefit of the doubt.
    in_use = np.concatenate([(heat.low[held] > 0) | np.isinf(heat.high[held]), wanted >= 0])
    want = np.where(in_use & (strength >= heat.hot), Want.HOT, Want.COOL)
    return _claims(np.concatenate([resident, outside]), want, strength)


def hottest_first(
    made: Claims, user: Indices, size_bytes: Sizes, resident: Mask
) -> tuple[NDArray[np.int8], Floats]:
    """The wants and strengths of all processes' claims, once each user's are weighed together.

    A process calls hot what is well used for its own pace. That settles how many of its user's
    bytes are hot, and not which: they are the strongest, of whichever process.
    """
    want, strength = made.want.copy(), made.strength.copy()
    by_heat = (want == Want.HOT) | (want == Want.COOL)
    for each in np.unique(user[by_heat]):
        own = np.flatnonzero(by_heat & (user == each))
        own = own[np.lexsort((want[own], -strength[own]))]
        sizes = size_bytes[own]
        is_hot = np.cumsum(sizes) - sizes < sizes[want[own] == Want.HOT].sum()
        want[own] = np.where(is_hot, Want.HOT, Want.COOL)
    strength[resident & (want == Want.COOL)] *= _COOL_HYSTERESIS / HYSTERESIS
    return want, strength


def loads(held: Mapping[int, int], nodes: tuple[int, ...], tiers: Tiers) -> dict[int, float]:
    """Each node's bytes over its bandwidth. A sweep is quickest when all are equal."""
    return {node: held.get(node, 0) / tiers.memories[node].mb_per_s for node in nodes}


def _for_bandwidth(
    occupant: Occupant, resident: Indices, upper: int, level: int, tiers: Tiers
) -> Claims:
    rest = tuple(node for nodes in occupant.ladder[level:] for node in nodes)
    if upper not in rest:
        return _claims(resident, Want.STRIPE, _scatter(occupant.block[resident]))
    held, sizes = occupant.held(), occupant.size_bytes
    # What upper tiers had no room for is shared out among the others.
    total = sum(held.get(node, 0) for node in rest)
    due = total * tiers.memories[upper].mb_per_s / sum(tiers.memories[n].mb_per_s for n in rest)
    excess = held.get(upper, 0) - due
    if abs(excess) <= max(_TOLERANCE * total, sizes.max(initial=0)):
        return _claims(resident, Want.STRIPE, _scatter(occupant.block[resident]))
    if excess > 0:
        pieces = resident[np.argsort(-_scatter(occupant.block[resident]))]
        want = np.where(np.cumsum(sizes[pieces]) <= due, Want.STRIPE, Want.SURPLUS)
        return _claims(pieces, want, _scatter(occupant.block[pieces]))
    lower = tuple(node for nodes in occupant.ladder[level + 1 :] for node in nodes)
    outside = _taken_evenly(occupant, lower, tiers)
    outside = outside[np.cumsum(sizes[outside]) <= -excess]
    strength = np.concatenate([_scatter(occupant.block[resident]), -1 - np.arange(len(outside))])
    return _claims(np.concatenate([resident, outside]), Want.STRIPE, strength)


def _taken_evenly(occupant: Occupant, nodes: tuple[int, ...], tiers: Tiers) -> Indices:
    """The pieces on these nodes, so that the next one is always from the most loaded."""
    pieces, load = [np.empty(0, np.intp)], [np.empty(0)]
    for node in nodes:
        there = np.flatnonzero((occupant.node == node) & occupant.movable)
        pieces.append(there := there[np.argsort(_scatter(occupant.block[there]))])
        load.append(np.cumsum(occupant.size_bytes[there]) / tiers.memories[node].mb_per_s)
    return np.concatenate(pieces)[np.argsort(-np.concatenate(load))]


def _below(occupant: Occupant, upper: int, level: int, tiers: Tiers) -> Indices:
    """The pieces in lower tiers whose way up leads to this node. They keep to their socket."""
    found = np.zeros(len(occupant.node), bool)
    for node in (node for nodes in tiers.levels[level + 1 :] for node in nodes):
        ways = tiers.nearest(occupant.ladder[level], node)
        if upper in ways:
            found |= (occupant.node == node) & (occupant.block % len(ways) == ways.index(upper))
    return np.flatnonzero(found & occupant.movable)


def _scatter(blocks: Indices) -> Floats:
    """A number below 1 for each block, such that those under any bound are evenly spread."""
    return (blocks * 0.6180339887498949 % 1).astype(np.float32)


def _claims(
    pieces: Indices, want: Want | NDArray[np.integer], strength: float | NDArray[np.floating]
) -> Claims:
    wants = np.broadcast_to(want, pieces.shape).astype(np.int8)
    return Claims(pieces, wants, np.broadcast_to(strength, pieces.shape).astype(np.float32))
