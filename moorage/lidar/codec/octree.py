"""Codes a set of sites as an octree, from the root down, beside the references' octrees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moorage.lidar.codec import features, model, range_coder
from moorage.lidar.codec.cells import CUBE, Cells, group
from moorage.lidar.codec.header import damaged
from moorage.lidar.codec.lattice import Gathered
from moorage.lidar.codec.values import Integers

# Nodes are coded this many at a time, which bounds the memory of their neighbourhoods.
_BATCH = 1 << 15
# The bytes are more than a reference takes in the header.
_LEAD_SHARE, _LEAD_BYTES = 0.05, 48
# A node takes about half a byte, so this is about 5% of the whole stream.
_LEAD_BYTES_A_NODE = 0.025
_AROUND = np.stack([CUBE, CUBE])
_DENSITY_OF = np.array([count.bit_length() for count in range(1 << (features.DENSITIES - 2))] + [7])


@dataclass(frozen=True)
class _Level:
    """Some nodes. The arrays have one more row, an empty one, for the index -1."""

    nodes: Cells
    masks: Integers
    densities: Integers


@dataclass(frozen=True)
class _Batch:
    level: int
    first: int
    near: Integers
    seen: Integers
    densities: Integers
    rows: Integers


def depth_of(sites: Integers) -> int:
    """The root is a cube around the frame's centre, 2 ** depth wide."""
    return max(int(max(sites.max(), -1 - sites.min())).bit_length() + 1, 2)


class Coder:
    """One stream, with the model that it has trained so far."""

    def __init__(self, thinned: bool, uses: Sequence[int], state: Integers) -> None:
        self.weights, self.rate = model.prior(), model.LEARNING_RATE
        self.state, self.written = state, b""
        self.uses = tuple(uses)
        self._indices = np.array(uses, np.int64)
        self._setting = features.FIRST["references"] + 2 * len(uses) + thinned

    def outruns(self, other: "Coder", nodes: int) -> bool:
        """Whether more references have saved so much that the rest is unlikely to undo it."""
        lead = len(self.written) * _LEAD_SHARE
        if not other.uses:
            lead = max(lead, nodes * _LEAD_BYTES_A_NODE)
        ahead = len(self.written) + lead + _LEAD_BYTES < len(other.written)
        return ahead and set(self.uses) > set(other.uses)

    def code(self, batch: _Batch, masks: Integers, stream: Integers) -> None:
        model.code_nodes(
            batch.first,
            masks,
            batch.near,
            batch.seen.take(self._indices, axis=0),
            batch.densities.take(self._indices, axis=0),
            features.spot_rows(batch.level == 0),
            batch.rows,
            self._setting,
            self.weights[min(batch.level, model.NETWORKS - 1)],
            self.rate,
            model.logistic(),
            self.state,
            stream,
            *model.scratch(),
        )


def encode(
    sites: Integers, references: Sequence[Gathered], coders: Sequence[Coder]
) -> tuple[dict[tuple[int, ...], bytes], Integers]:
    """The streams that may be smallest, by their references, and the sites in decoding order."""
    depth = depth_of(sites)
    own = _levels(sites, np.ones(len(sites), np.int64), depth)
    others = [_levels(each.sites.keys, each.counts, depth) for each in references]
    nodes, total = np.zeros((1, 3), np.int64), sum(len(each.nodes) for each in own)
    stream = np.empty(8 * _BATCH * range_coder.WIDTH_BYTES, np.uint8)
    for level in reversed(range(depth)):
        masks = own[level].masks[
            own[level].nodes.around(nodes, np.zeros((2, 1, 3), np.int64))[:, 0]
        ]
        for batch in _batches(nodes, [each[level] for each in others], level, depth):
            for coder in coders:
                coder.code(batch, masks, stream)
                coder.written += stream[: coder.state[range_coder.POSITION]].tobytes()
                coder.state[range_coder.POSITION] = 0
        nodes = _children(nodes, masks)
        coders = [one for one in coders if not any(other.outruns(one, total) for other in coders)]
    streams = {each.uses: each.written + range_coder.last_byte(each.state) for each in coders}
    return streams, nodes - (1 << (depth - 1))


def decode(
    data: bytes, depth: int, count: int, thinned: bool, references: Sequence[Gathered]
) -> Integers:
    others = [_levels(each.sites.keys, each.counts, depth) for each in references]
    coder = Coder(thinned, range(len(references)), range_coder.decoder_state(data))
    nodes, stream = np.zeros((1, 3), np.int64), np.frombuffer(data, np.uint8).copy()
    for level in reversed(range(depth)):
        masks = np.zeros(len(nodes), np.uint8)
        for batch in _batches(nodes, [each[level] for each in others], level, depth):
            coder.code(batch, masks, stream)
            if range_coder.unread_bytes(coder.state, data) < 0:
                raise damaged("its cells end early")
        if np.count_nonzero(np.unpackbits(masks)) > count:
            raise damaged("it has more cells than it says")
        nodes = _children(nodes, masks)
    if len(nodes) != count or range_coder.unread_bytes(coder.state, data):
        raise damaged("its cells do not match its header")
    return nodes - (1 << (depth - 1))


def _levels(sites: Integers, counts: Integers, depth: int) -> list[_Level]:
    """From the leaves' parents up. What lies outside the root ends in nodes beside it."""
    cells, levels = sites + (1 << (depth - 1)), []
    for _ in range(depth):
        nodes, ids = group(cells >> 1)
        child = (cells[:, 0] & 1) + 2 * (cells[:, 1] & 1) + 4 * (cells[:, 2] & 1)
        densities = np.zeros((len(nodes) + 1, 8), np.uint8)
        densities[ids, child] = _DENSITY_OF.take(counts, mode="clip")
        levels.append(_Level(nodes, np.packbits(densities.ravel(), bitorder="little"), densities))
        cells, counts = nodes.keys, np.bincount(ids, counts, len(nodes)).astype(np.int64)
    return levels


def _batches(nodes: Integers, others: Sequence[_Level], level: int, depth: int) -> Iterator[_Batch]:
    own = group(nodes)[0]
    for first in range(0, len(nodes), _BATCH):
        some = nodes[first : first + _BATCH]
        seen = np.empty((len(others), len(some), len(CUBE)), np.uint8)
        densities = np.empty((len(others), len(some), 8), np.uint8)
        for index, other in enumerate(others):
            near = other.nodes.around(some, _AROUND)
            seen[index] = other.masks.take(near)
            densities[index] = other.densities.take(near[:, len(CUBE) // 2], axis=0)
        rows = features.node_rows(some, level, depth)
        yield _Batch(level, first, own.around(some, _AROUND), seen, densities, rows)


def _children(nodes: Integers, masks: Integers) -> Integers:
    found = np.flatnonzero(np.unpackbits(masks, bitorder="little"))
    children: Integers = 2 * nodes.take(found >> 3, axis=0)
    children += features.CHILDREN.take(found & 7, axis=0)
    return children
