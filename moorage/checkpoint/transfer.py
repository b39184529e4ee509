"""Move a checkpoint's bytes into arrays, in two steps of which the first harms nothing.

`verify` reads every chunk that is needed, fills the new arrays, and holds on to as much as the
budget allows. `fill` writes to the job's own arrays, reading again what could not be held.
"""

import contextlib
import functools
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import numpy as np

from moorage.checkpoint.arena import Arena, pages
from moorage.checkpoint.catalog import Cover
from moorage.checkpoint.chunks import Chunk, Chunks
from moorage.checkpoint.images import Images
from moorage.checkpoint.moves import Move, moves_for
from moorage.checkpoint.providers.contract import Bytes
from moorage.checkpoint.readers import Slots, in_any_order, in_turn

# Enough that the disk always has a read waiting while others are checksummed and copied.
_READERS = 4
# Where a chunk needs no slot, a deeper queue is free, and hides the faults of fresh pages.
_VERIFIERS = 24
# Of a target that is put together from strided parts, this much is made at a time.
_BAND_BYTES = 32 << 20
_COMPARE_BYTES = 1 << 20
# Arrays in a chunk.
_CROWDED = 64

Write = Callable[[int, memoryview], None]
# Something to do with a chunk.
_Use = tuple[Chunk, Callable[[Bytes], None]]


class Transfer:
    """Whatever the budget, it needs room for a chunk or two."""

    def __init__(self, chunks: Chunks, budget_bytes: int) -> None:
        self._chunks = chunks
        self._slot_bytes = _in_pages(chunks.largest_bytes or 1)
        self._readers = max(1, min(_READERS, budget_bytes // 2 // self._slot_bytes))
        self._band_bytes = min(_BAND_BYTES, max(budget_bytes // 4, mmap.PAGESIZE))
        self._spare_bytes = budget_bytes - self._readers * self._slot_bytes
        self._arena, self._images = Arena(), Images()
        self._needed: dict[Chunk, list[tuple[Move, Bytes]]] = defaultdict(list)
        self._loose: dict[Chunk, list[tuple[Write, Move]]] = defaultdict(list)
        self._targets: list[list[_Use]] = []
        self._most_kept = 0
        self._held: dict[Chunk, Bytes] = {}
        self._recent: dict[Chunk, Bytes] = {}
        self._band: Bytes | None = None

    def reserve(self, size_bytes: int) -> bool:
        """Take that much of the budget for the caller's own use, if it is there."""
        if fits := size_bytes <= self._spare_bytes - self._band_bytes:
            self._spare_bytes -= size_bytes
        return fits

    def new(self, cover: Cover) -> Bytes:
        """Memory that holds the box once `verify` has returned."""
        files, piece = self._chunks.files, cover.piece
        placed = piece and self._images.place(piece, files[piece.file], self.reserve)
        data, at_home = placed or (self._arena.take(cover.size_bytes), ())
        for move in moves_for(cover, files):
            copies = self._needed[move.chunk]
            if move.chunk not in at_home:
                copies.append((move, data))
        return data

    def into(self, write: Write, cover: Cover, *, loosely: bool = False) -> None:
        """Have `fill` pass the box to `write`: in order and in its own thread, unless `loosely`."""
        moves = moves_for(cover, self._chunks.files)
        if not cover.piece and any(move.strides for move in moves):
            self._targets.append(list(self._in_bands(write, cover)))
        elif loosely:
            for move in moves:
                self._loose[move.chunk].append((write, move))
        elif moves:
            moves.sort(key=lambda move: move.target)
            self._targets.append(
                [(m.chunk, functools.partial(_write_run, write, m)) for m in moves]
            )

    def _in_bands(self, write: Write, cover: Cover) -> Iterator[_Use]:
        size_bytes = max(self._band_bytes, cover.item_bytes)
        if self._band is None or self._band.size < size_bytes:
            self._band = np.empty(size_bytes, np.uint8)
            self._spare_bytes -= size_bytes
        start = 0
        for band in cover.bands(size_bytes):
            room = self._band[: band.size_bytes]
            for move in moves_for(band, self._chunks.files):
                yield move.chunk, functools.partial(move.copy, box=room)
            yield move.chunk, functools.partial(_write_band, write, start, room)
            start += room.size

    def also_verify(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._needed.setdefault(chunk, [])

    def at_once(self, cover: Cover) -> Bytes:
        """For the few small values that must be known to make a plan."""
        data = self._arena.take(cover.size_bytes)
        for move in moves_for(cover, self._chunks.files):
            if (chunk := self._recent.pop(move.chunk, None)) is None:
                if len(self._recent) > 1:
                    del self._recent[next(iter(self._recent))]
                chunk = self._chunks.read(move.chunk, pages(self._slot_bytes))
            self._recent[move.chunk] = chunk
            move.copy(chunk, data)
        return data

    def are_equal(self, one: Cover, other: Cover) -> bool:
        if one.identity() == other.identity():
            return True
        return (one.box.shape, one.item_bytes) == (other.box.shape, other.item_bytes) and all(
            np.array_equal(self.at_once(first), self.at_once(second))
            for first, second in zip(
                one.bands(_COMPARE_BYTES), other.bands(_COMPARE_BYTES), strict=True
            )
        )

    def verify(self) -> None:
        self._recent.clear()
        used = sorted({*self._loose, *(chunk for uses in self._targets for chunk, _ in uses)})
        self.also_verify(used)
        self._make_room_for(used)
        slots = Slots(self._readers, self._slot_bytes)
        threads = _VERIFIERS if self._held or self._images.homes else self._readers
        in_any_order(self._needed, functools.partial(self._verify, slots), threads)
        self._images.trim()

    def _verify(self, slots: Slots, chunk: Chunk) -> None:
        rooms = [each[chunk] for each in (self._images.homes, self._held) if chunk in each]
        with contextlib.nullcontext(rooms[0]) if rooms else slots.lent() as room:
            data = self._chunks.read(chunk, room)
            for other in rooms[1:]:
                other[:] = data
            for move, box in self._needed.pop(chunk):
                move.copy(data, box)

    def _make_room_for(self, chunks: list[Chunk]) -> None:
        sizes = {chunk: self._chunks.size_bytes(chunk) for chunk in chunks}
        if sum(map(_in_pages, sizes.values())) > self._spare_bytes:
            self._set_slots_aside()
        spans, end = {}, 0
        for chunk, size_bytes in sizes.items():
            if end + size_bytes <= self._spare_bytes:
                spans[chunk] = slice(end, end + size_bytes)
                end += _in_pages(size_bytes)
        if spans:
            room = pages(end)
            self._held = {chunk: room[span] for chunk, span in spans.items()}
            self._spare_bytes -= end

    def _set_slots_aside(self) -> None:
        """For chunks that ordered targets come back to: two a file, as an array may cross one."""
        if not self._most_kept:
            files = {chunk[0] for uses in self._targets for chunk, _ in uses}
            self._most_kept = min(2 * len(files), max(0, self._spare_bytes) // self._slot_bytes)
            self._spare_bytes -= self._most_kept * self._slot_bytes

    def fill(self) -> None:
        try:
            self._fill_loosely()
            self._fill_in_order()
        finally:
            self._held, self._targets, self._band = {}, [], None
            self._loose.clear()

    def _fill_loosely(self) -> None:
        slots = Slots(self._readers, self._slot_bytes)

        def fill_from(chunk: Chunk) -> None:
            with slots.lent() as slot:
                held = self._held.get(chunk)
                data = (self._chunks.read(chunk, slot) if held is None else held).data
                for write, move in self._loose[chunk]:
                    write(move.target, data[move.source : move.source + move.shape[0]])

        # With nothing to read and little to copy at a time, threads would only fight for the GIL.
        is_crowded = sum(map(len, self._loose.values())) > _CROWDED * len(self._loose)
        is_held = self._loose.keys() <= self._held.keys()
        in_any_order(self._loose, fill_from, 1 if is_crowded and is_held else self._readers)

    def _fill_in_order(self) -> None:
        self._set_slots_aside()
        self._targets.sort(key=lambda uses: uses[0][0])
        uses = (use for uses in self._targets for use in uses)
        turns = [(chunk, [*group]) for chunk, group in groupby(uses, lambda use: use[0])]
        unheld = [chunk for chunk, _ in turns if chunk not in self._held]
        stream = in_turn(self._chunks, unheld, self._readers, self._slot_bytes, self._most_kept)
        with contextlib.closing(stream):
            for chunk, group in turns:
                data = self._held[chunk] if chunk in self._held else next(stream)
                for _, use in group:
                    use(data)


def _in_pages(size_bytes: int) -> int:
    return size_bytes + -size_bytes % mmap.PAGESIZE


def _write_run(write: Write, move: Move, chunk: Bytes) -> None:
    write(move.target, move.run(chunk).data)


def _write_band(write: Write, start: int, band: Bytes, _: Bytes) -> None:
    write(start, band.data)
