"""Move a checkpoint's bytes into arrays, in two steps of which the first harms nothing.

`verify` reads every chunk that is needed, fills the new arrays, and holds on to as much as the
budget allows. `fill` writes to the job's own arrays, reading again what could not be held.
"""

import contextlib
import functools
import mmap
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np

from moorage.checkpoint.arena import Arena, pages
from moorage.checkpoint.catalog import Cover
from moorage.checkpoint.chunks import Chunk, Chunks
from moorage.checkpoint.moves import Move, moves_for
from moorage.checkpoint.providers.contract import Bytes

# Enough that the disk always has a read waiting while others are checksummed and copied.
_READERS = 4
# Of a target that is put together from strided parts, this much is made at a time.
_BAND_BYTES = 32 << 20
_COMPARE_BYTES = 1 << 20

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
        self._arena = Arena()
        self._needed: dict[Chunk, list[tuple[Move, Bytes]]] = defaultdict(list)
        self._targets: list[list[_Use]] = []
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
        data = self._arena.take(cover.size_bytes)
        for move in moves_for(cover, self._chunks.files):
            self._needed[move.chunk].append((move, data))
        return data

    def into(self, write: Write, cover: Cover) -> None:
        """Have `fill` pass the box to `write`, in order and from the caller's thread."""
        moves = list(moves_for(cover, self._chunks.files))
        if any(move.strides for move in moves):
            self._targets.append(list(self._in_bands(write, cover)))
        elif moves:
            uses = [(m.chunk, functools.partial(_write_run, write, m)) for m in sorted(moves)]
            self._targets.append([*uses])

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
        used = sorted({chunk for uses in self._targets for chunk, _ in uses})
        self.also_verify(used)
        self._make_room_for(used)
        # Popping is atomic, so the readers can share it.
        waiting = deque(sorted(self._needed))

        def work() -> None:
            try:
                slot = pages(self._slot_bytes)
                while chunk := _pop(waiting):
                    data = self._chunks.read(chunk, self._held.get(chunk, slot))
                    for move, box in self._needed.pop(chunk):
                        move.copy(data, box)
            finally:
                waiting.clear()

        _run_together(work, min(self._readers, len(waiting)))

    def _make_room_for(self, chunks: list[Chunk]) -> None:
        spans, end = {}, 0
        for chunk in chunks:
            size_bytes = self._chunks.size_bytes(chunk)
            if end + size_bytes <= self._spare_bytes:
                spans[chunk] = slice(end, end + size_bytes)
                end += _in_pages(size_bytes)
        if spans:
            room = pages(end)
            self._held = {chunk: room[span] for chunk, span in spans.items()}

    def fill(self, *, in_file_order: bool = True) -> None:
        """Without `in_file_order`, targets are written in the order that they were given."""
        if in_file_order:
            self._targets.sort(key=lambda uses: uses[0][0])
        uses = (use for uses in self._targets for use in uses)
        turns = [(chunk, [*group]) for chunk, group in groupby(uses, lambda use: use[0])]
        unheld = [chunk for chunk, _ in turns if chunk not in self._held]
        try:
            with contextlib.closing(self._stream(unheld)) as stream:
                for chunk, group in turns:
                    data = self._held[chunk] if chunk in self._held else next(stream)
                    for _, use in group:
                        use(data)
        finally:
            self._held, self._targets, self._band = {}, [], None

    def _stream(self, chunks: list[Chunk]) -> Generator[Bytes, None, None]:
        """Reads ahead. Each chunk is valid until the next is asked for."""
        slots = [pages(self._slot_bytes) for _ in chunks[: self._readers]]
        ahead: deque[Future[Bytes]] = deque()
        with ThreadPoolExecutor(self._readers, "moorage-read") as pool:
            for index, chunk in enumerate(chunks):
                if len(ahead) == len(slots):
                    yield ahead.popleft().result()
                ahead.append(pool.submit(self._chunks.read, chunk, slots[index % len(slots)]))
            while ahead:
                yield ahead.popleft().result()


def _in_pages(size_bytes: int) -> int:
    return size_bytes + -size_bytes % mmap.PAGESIZE


def _pop(waiting: deque[Chunk]) -> Chunk | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _write_run(write: Write, move: Move, chunk: Bytes) -> None:
    write(move.target, move.run(chunk).data)


def _write_band(write: Write, start: int, band: Bytes, _: Bytes) -> None:
    write(start, band.data)


def _run_together(work: Callable[[], None], count: int) -> None:
    """The caller is one of them, so that it hears a signal."""
    errors: list[Exception] = []

    def guarded() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, name="moorage-read") for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    try:
        work()
    finally:
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
