"""Lay a rank's share of a snapshot out as a safetensors file, a side file and their description."""

import bisect
import math
import struct
from collections.abc import Container, Iterator, Mapping
from typing import Any

import msgspec

from moorage.checkpoint.arena import ALIGN_BYTES
from moorage.checkpoint.folder import shard_file
from moorage.checkpoint.manifest import Array, Contents
from moorage.checkpoint.pool import BLOCK_BYTES
from moorage.checkpoint.providers.contract import Block
from moorage.checkpoint.providers.dtypes import SAFETENSORS
from moorage.checkpoint.providers.frozen import FrozenBlock

# The rows of an array that a rank writes for several; None for none of them.
Rows = range | None


def split_aliases(blocks: Mapping[str, Block]) -> tuple[dict[str, Block], dict[str, str]]:
    """The blocks to store, and for each other name the one that is stored in its stead."""
    stored, aliases = {}, {}
    # Blocks keep their arrays alive, so no address is seen twice by chance.
    firsts: dict[object, str] = {}
    for name, block in blocks.items():
        first = firsts.setdefault((block.memory_identity(), block.saved_region), name)
        if first is name or not block.size_bytes:
            stored[name] = block
        else:
            aliases[name] = first
    return stored, aliases


class Part:
    """A file that does not exist yet: ranges of blocks, with no gaps."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.size_bytes = 0
        # Each block, and where it would begin in the file if all of it were there.
        self._blocks: list[tuple[Block, int]] = []
        self._ends: list[int] = []

    def append(self, block: Block, start: int, size_bytes: int) -> None:
        if size_bytes:
            self._blocks.append((block, self.size_bytes - start))
            self.size_bytes += size_bytes
            self._ends.append(self.size_bytes)

    def spans(self, start: int, size_bytes: int) -> Iterator[tuple[Block, int, int]]:
        """What a range of the file is made of: a block, a start within it, and a size."""
        end, index = start + size_bytes, bisect.bisect_right(self._ends, start)
        while start < end:
            (block, origin), stop = self._blocks[index], min(self._ends[index], end)
            yield block, start - origin, stop - start
            start, index = stop, index + 1


class Layout:
    """`shared` has the arrays that other ranks hold too. Those in `late` are put last."""

    def __init__(
        self,
        blocks: Mapping[str, Block],
        rank: int,
        shared: Mapping[str, Rows],
        late: Container[Block] = (),
    ) -> None:
        self._blocks, self._shared = blocks, shared
        # Safetensors allows no gaps. In this order each array is aligned all the same, and most
        # so well that a restore can read them straight into new tensors.
        main: list[list[_Piece]] = [[] for _ in range(2 * 17)]
        side: list[list[_Piece]] = [[] for _ in range(2 * 17)]
        for name, block in blocks.items():
            if piece := self._piece(name, block):
                item_bytes = block.size_bytes // (math.prod(block.shape) or 1)
                width = math.gcd(item_bytes, 16) if piece[4] % ALIGN_BYTES else 17
                place = 2 * (17 - width) + (block in late)
                (main if block.saved_dtype in SAFETENSORS else side)[place].append(piece)
        self.parts: list[Part] = []
        self._files: list[tuple[str, int, list[_Piece]]] = []
        pieces = [piece for group in main for piece in group]
        self._add_file(shard_file(rank, "safetensors"), _safetensors_heading(pieces), pieces)
        if pieces := [piece for group in side for piece in group]:
            self._add_file(shard_file(rank, "side"), b"", pieces)

    def _piece(self, name: str, block: Block) -> "_Piece | None":
        if name in self._shared:
            if (rows := self._shared[name]) is None:
                return None
            if block.shape and len(rows) < block.shape[0]:
                row_bytes = block.size_bytes // block.shape[0]
                shape = (len(rows), *block.shape[1:])
                return name, block, shape, rows.start * row_bytes, len(rows) * row_bytes
        return name, block, block.shape, 0, block.size_bytes

    def _add_file(self, file: str, heading: bytes, pieces: "list[_Piece]") -> None:
        part = Part(file)
        part.append(FrozenBlock.of_bytes(heading), 0, len(heading))
        for _, block, _, start, size_bytes in pieces:
            part.append(block, start, size_bytes)
        self.parts.append(part)
        self._files.append((file, len(heading), pieces))

    def contents(self, tree: Any, aliases: dict[str, str]) -> bytes:
        """The JSON for the manifest, which can be made while the files are being written."""
        arrays = {}
        for file, start, pieces in self._files:
            for name, block, shape, _, size_bytes in pieces:
                if region := block.saved_region:
                    placement, whole, offsets = "sharded", region.global_shape, list(region.offsets)
                else:
                    placement = "replicated" if name in self._shared else "rank"
                    whole, offsets = block.shape, [0] * len(shape)
                if shape and (rows := self._shared.get(name)):
                    offsets[0] += rows.start
                kind, dtype = block.saved_kind, block.saved_dtype
                arrays[name] = Array(
                    kind, dtype, shape, whole, (*offsets,), placement, file, start, size_bytes
                )
                start += size_bytes
        return msgspec.json.encode(Contents(tree, arrays, aliases))


# A name, its block, and the shape, start and size of what is stored of that.
_Piece = tuple[str, Block, tuple[int, ...], int, int]


def _safetensors_heading(pieces: list[_Piece]) -> bytes:
    entries, start = {}, 0
    for name, block, shape, _, size_bytes in pieces:
        end = start + size_bytes
        entries[name] = {"dtype": block.saved_dtype, "shape": shape, "data_offsets": (start, end)}
        start = end
    header = msgspec.json.encode(entries)
    header += b" " * (-(8 + len(header)) % BLOCK_BYTES)
    return struct.pack("<Q", len(header)) + header
