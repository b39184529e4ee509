"""Lay a snapshot out as a safetensors file, a side file and the JSON that describes them."""

import bisect
import math
import struct

import msgspec
import numpy as np

from moorage.checkpoint.folder import shard_file
from moorage.checkpoint.manifest import Array, Contents
from moorage.checkpoint.pool import BLOCK_BYTES
from moorage.checkpoint.providers import Bytes
from moorage.checkpoint.snapshot import Snapshot, Source


class Part:
    """A file that does not exist yet: a heading and then arrays, with no gaps."""

    def __init__(self, name: str, heading: bytes, sources: list[Source]) -> None:
        self.name = name
        self._sources = sources
        self._heading = np.frombuffer(heading, np.uint8)
        # Piece 0 is the heading, and piece n is source n - 1.
        self.ends = [len(heading)]
        for source in sources:
            self.ends.append(self.ends[-1] + source.size_bytes)
        self.size_bytes = self.ends[-1]
        self._current: tuple[int, Bytes] = (0, self._heading)

    def copy(self, start: int, room: memoryview) -> None:
        """Fill `room` with the file's bytes from `start` on."""
        target = np.frombuffer(room, np.uint8)
        while target.size:
            index = bisect.bisect_right(self.ends, start)
            data = self._piece(index)
            data = data[data.size - (self.ends[index] - start) :][: target.size]
            target[: data.size] = data
            target, start = target[data.size :], start + data.size

    def _piece(self, index: int) -> Bytes:
        """One at a time: an array that is strided or on a device needs a copy to be read."""
        if index == 0:
            return self._heading
        if self._current[0] != index:
            source = self._sources[index - 1]
            self._current = index, source.provider.to_bytes(source.value)
        return self._current[1]


class Layout:
    """`parts` are the rank's files, and last the JSON of its Contents."""

    def __init__(self, snapshot: Snapshot, rank: int) -> None:
        # Widest elements first: each array is then aligned, though safetensors allows no gaps.
        ordered = sorted(snapshot.sources.items(), key=lambda item: -_alignment(item[1]))
        main = {name: source for name, source in ordered if _fits_safetensors(source)}
        side = {name: source for name, source in ordered if name not in main}
        self.parts: list[Part] = []
        self._arrays: dict[str, Array] = {}
        self._add_file(shard_file(rank, "safetensors"), _safetensors_heading(main), main)
        if side:
            self._add_file(shard_file(rank, "side"), b"", side)
        contents = Contents(snapshot.tree, self._arrays, snapshot.aliases)
        self.parts.append(Part("contents", msgspec.json.encode(contents), []))

    def _add_file(self, file: str, heading: bytes, sources: dict[str, Source]) -> None:
        part = Part(file, heading, list(sources.values()))
        self.parts.append(part)
        for (name, source), start in zip(sources.items(), part.ends, strict=False):
            self._arrays[name] = Array(
                provider=source.provider.name,
                dtype=source.dtype,
                shape=source.shape,
                global_shape=source.shape,
                offsets=[0] * len(source.shape),
                placement="rank",
                file=file,
                start=start,
                size_bytes=source.size_bytes,
            )


def _fits_safetensors(source: Source) -> bool:
    return not source.dtype.startswith(("numpy:", "torch."))


def _alignment(source: Source) -> int:
    return math.gcd(source.size_bytes // max(1, math.prod(source.shape)), 16)


def _safetensors_heading(sources: dict[str, Source]) -> bytes:
    entries, start = {}, 0
    for name, source in sources.items():
        end = start + source.size_bytes
        entries[name] = {"dtype": source.dtype, "shape": source.shape, "data_offsets": [start, end]}
        start = end
    header = msgspec.json.encode(entries)
    header += b" " * (-(8 + len(header)) % BLOCK_BYTES)
    return struct.pack("<Q", len(header)) + header
