"""Which bytes of which chunks make up a box of an array."""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from moorage.checkpoint.catalog import Cover, box_of
from moorage.checkpoint.chunks import Chunk
from moorage.checkpoint.manifest import File
from moorage.checkpoint.providers.contract import Bytes, Shape

# NumPy lets go of the GIL for a copy, which for a smaller one costs more than it gives.
_BRIEF_BYTES = 64 << 10


class Move(msgspec.Struct, frozen=True, gc=False):
    """Bytes from `source` on in a chunk go to `target` on in the box."""

    target: int
    chunk: Chunk
    source: int
    shape: Shape
    # In the chunk and in the box; None for one run of bytes.
    strides: tuple[Shape, Shape] | None = None

    def run(self, chunk: Bytes) -> Bytes:
        return chunk[self.source : self.source + self.shape[0]]

    def copy(self, chunk: Bytes, box: Bytes) -> None:
        if self.strides is None and (size := self.shape[0]) < _BRIEF_BYTES:
            box.data[self.target : self.target + size] = chunk.data[self.source :][:size]
        elif self.strides is None:
            box[self.target : self.target + self.shape[0]] = self.run(chunk)
        else:
            given = np.ndarray(self.shape, np.uint8, chunk, self.source, self.strides[0])
            np.ndarray(self.shape, np.uint8, box, self.target, self.strides[1])[...] = given


def moves_for(cover: Cover, files: Mapping[str, File]) -> list[Move]:
    if piece := cover.piece:
        index, source = divmod(piece.start, chunk_bytes := files[piece.file].chunk_bytes)
        if source + piece.size_bytes <= chunk_bytes:
            return [Move(0, (piece.file, index), source, (piece.size_bytes,))]
    return list(_moves_for(cover, files))


def _moves_for(cover: Cover, files: Mapping[str, File]) -> Iterator[Move]:
    item_bytes = cover.item_bytes
    for piece, part in cover.parts:
        held, chunk_bytes = box_of(piece), files[piece.file].chunk_bytes
        source, target = part.span_in(held), part.span_in(cover.box)
        first, end = (piece.start + at * item_bytes for at in (source.start, source.stop))
        is_run = len(source) == len(target) == part.elements
        if not is_run:
            held, part, box = (each.in_bytes(item_bytes) for each in (held, part, cover.box))
        for index in range(first // chunk_bytes, -(-end // chunk_bytes)):
            origin, chunk = index * chunk_bytes, (piece.file, index)
            start, stop = max(first, origin), min(end, origin + chunk_bytes)
            if is_run:
                at = target.start * item_bytes + start - first
                yield Move(at, chunk, start - origin, (stop - start,))
                continue
            for present in held.cut(start - piece.start, stop - piece.start):
                if wanted := present.overlap(part):
                    at = piece.start + wanted.span_in(held).start - origin
                    strides = held.strides(), box.strides()
                    yield Move(wanted.span_in(box).start, chunk, at, wanted.shape, strides)
