"""Threads that read chunks: in any order, or ahead of one caller who needs them in turn."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue

from moorage.checkpoint.arena import pages
from moorage.checkpoint.chunks import Chunk, Chunks
from moorage.checkpoint.providers.contract import Bytes


class Slots:
    """Room for a few chunks at a time, which threads take turns at."""

    def __init__(self, count: int, size_bytes: int) -> None:
        self._free: LifoQueue[Bytes] = LifoQueue()
        for _ in range(count):
            self._free.put(pages(size_bytes))

    @contextlib.contextmanager
    def lent(self) -> Iterator[Bytes]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)


def in_any_order(chunks: Iterable[Chunk], use: Callable[[Chunk], None], threads: int) -> None:
    """The caller is one of the threads, so that it hears a signal."""
    # Popping is atomic, so the threads can share it.
    waiting = deque(sorted(chunks))
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while chunk := _pop(waiting):
                use(chunk)
        except BaseException as error:
            waiting.clear()
            errors.insert(len(errors) if isinstance(error, Exception) else 0, error)

    count = min(threads, len(waiting))
    others = [threading.Thread(target=work, name="moorage-read") for _ in range(count - 1)]
    for started, thread in enumerate(others):
        try:
            thread.start()
        except RuntimeError:  # The job is at its limit of threads. Fewer will do.
            del others[started:]
    try:
        work()
    finally:
        waiting.clear()
        for thread in others:
            thread.join()
    if errors:
        raise errors[0]


def _pop(waiting: deque[Chunk]) -> Chunk | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def in_turn(
    source: Chunks, chunks: list[Chunk], threads: int, slot_bytes: int, most_kept: int
) -> Generator[Bytes, None, None]:
    """Each is valid until the next is asked for.

    Up to `most_kept` that come again are not read again. Small arrays that are put together from
    the files of several ranks go round the same few chunks.
    """
    last_turns = {chunk: turn for turn, chunk in enumerate(chunks)}
    most_kept = min(most_kept, len(chunks) - len(last_turns))
    free = [pages(slot_bytes) for _ in chunks[: threads + most_kept]]
    kept: dict[Chunk, tuple[Future[Bytes], Bytes]] = {}
    # With each, the slots that are free once it has been used.
    ahead: deque[tuple[Future[Bytes], list[Bytes]]] = deque()
    with ThreadPoolExecutor(threads, "moorage-read") as pool:
        for turn, chunk in enumerate(chunks):
            while chunk not in kept and not free:
                yield ahead[0][0].result()
                free += ahead.popleft()[1]
            if chunk not in kept:
                slot = free.pop()
                kept[chunk] = pool.submit(source.read, chunk, slot), slot
            future, _ = kept[chunk] = kept.pop(chunk)
            if last_turns[chunk] == turn:
                ahead.append((future, [kept.pop(chunk)[1]]))
            elif len(kept) > most_kept:
                ahead.append((future, [kept.pop(next(iter(kept)))[1]]))
            else:
                ahead.append((future, []))
        while ahead:
            yield ahead.popleft()[0].result()
