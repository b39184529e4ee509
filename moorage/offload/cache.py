"""The host cache: slots for pages, which are also the buffers of every read and write."""

import asyncio
import contextlib
import mmap
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from moorage.checkpoint.pool import BLOCK_BYTES
from moorage.errors import BadInputError
from moorage.offload.paths import Copy, Paths
from moorage.units import format_size

# The most that one subgroup has.
_PAGES_AT_ONCE = 4
SMALLEST_BYTES = _PAGES_AT_ONCE * BLOCK_BYTES
# Enough subgroups in flight to keep several paths busy; what does not make a page is lost.
_SLOTS = 64
# Below the first, Python's work outweighs a page's. Above the second nothing is gained.
_GOOD_PAGE_BYTES, _LARGEST_PAGE_BYTES = 256 << 10, 16 << 20
# Slots that a save or a restore passes through, so that it leaves the rest of the cache alone.
_WINDOW = 8
_MADV_WIPEONFORK = 18


def page_bytes_for(cache_bytes: int) -> int:
    size = max(cache_bytes // _SLOTS, min(cache_bytes // (3 * _PAGES_AT_ONCE), _GOOD_PAGE_BYTES))
    return max(min(size, _LARGEST_PAGE_BYTES) // BLOCK_BYTES, 1) * BLOCK_BYTES


def private_memory(size_bytes: int) -> mmap.mmap:
    """Costs nothing until it is touched. A forked child gets none of it, and so copies none."""
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return memory


@dataclass(eq=False, slots=True)
class Page:
    """With neither a slot nor a copy it is all zeros."""

    slot: int | None = None
    copy: Copy | None = None


# Pages, and what changes them once all are in the cache.
Job = tuple[Sequence[Page], Callable[[], Awaitable[None]]]


class Cache:
    """Once it is made, only the conductor calls it."""

    def __init__(self, size_bytes: int, paths: Paths) -> None:
        self._paths, self._page_bytes = paths, page_bytes_for(size_bytes)
        self._slots = size_bytes // self._page_bytes
        try:
            memory = private_memory(self._slots * self._page_bytes)
        except (OSError, OverflowError):
            raise BadInputError(
                f"host_cache: this node does not have {format_size(size_bytes)} of memory"
            ) from None
        self._memory, self._bytes = memory, memoryview(memory)
        self._numbers = torch.frombuffer(memory, dtype=torch.float32).view(self._slots, -1)
        self._free: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for slot in reversed(range(self._slots)):
            self._free.put_nowait(slot)
        # Ordered sets, with the longest unused first.
        self._resident: dict[Page, None] = {}
        self._window: dict[Page, None] = {}

    @property
    def cached_bytes(self) -> int:
        return len(self._resident) * self._page_bytes

    def numbers_of(self, page: Page) -> torch.Tensor:
        assert page.slot is not None
        return self._numbers[page.slot]

    def bytes_of(self, page: Page) -> memoryview:
        assert page.slot is not None
        return self._bytes[page.slot * self._page_bytes :][: self._page_bytes]

    async def reserve(self, pages: int) -> None:
        """For a state of this many. A step may write all that it evicts before it reads any."""
        beyond = pages - self._slots
        await self._paths.reserve(min(pages, 2 * beyond + _WINDOW) if beyond > 0 else 0)

    def missing(self, pages: Iterable[Page]) -> int:
        return sum(page.slot is None for page in pages)

    async def sweep(self, jobs: list[Job]) -> None:
        """Start the jobs in order; those with nothing missing must come first. The last stay."""
        self._window.clear()
        await self._make_way(jobs)
        wanted = {page for pages, _ in jobs for page in pages}
        to_evict = self.missing(wanted) - self._free.qsize()

        def evict_some(pages: Iterable[Page]) -> None:
            nonlocal to_evict
            for page in pages:
                if to_evict > 0:
                    to_evict -= 1
                    tasks.create_task(self._evict(page))

        async def run(job: Job, loads: list[asyncio.Task[None]]) -> None:
            pages, update = job
            for load in loads:
                await load
            for page in pages:
                self.changed(page)
            await update()
            evict_some(pages)

        async with asyncio.TaskGroup() as tasks:
            evict_some([page for page in self._resident if page not in wanted])
            for job in jobs:
                loads = [
                    tasks.create_task(self._load(page, await self._free.get()))
                    for page in job[0]
                    if page.slot is None
                ]
                tasks.create_task(run(job, loads))

    async def visit(self, page: Page, *, to_overwrite: bool = False) -> memoryview:
        """Between steps. The view holds until the next call."""
        if page.slot is None:
            if self._free.empty():
                is_wide = len(self._window) >= min(_WINDOW, self._slots)
                others = (each for each in self._resident if each not in self._window)
                await self._evict(next(iter(self._window) if is_wide else others))
            if to_overwrite:
                self.changed(page)
            await self._load(page, self._free.get_nowait())
            self._window[page] = None
        elif page in self._window:
            self._window[page] = self._window.pop(page)
        return self.bytes_of(page)

    def changed(self, page: Page) -> None:
        if page.copy:
            self._paths.drop(page.copy)
            page.copy = None

    def discard(self, page: Page) -> None:
        self.changed(page)
        self._release(page)

    def close(self) -> None:
        """At once, though a traceback may hold on to the mapping."""
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_DONTNEED)

    async def _make_way(self, jobs: list[Job]) -> None:
        """Jobs that each hold some of their pages must not leave too few slots for any."""
        held = [p for pages, _ in jobs if self.missing(pages) for p in pages if p.slot is not None]
        async with asyncio.TaskGroup() as tasks:
            for page in held[self._slots - _PAGES_AT_ONCE :]:
                tasks.create_task(self._evict(page))

    async def _load(self, page: Page, slot: int) -> None:
        page.slot, self._resident[page] = slot, None
        if page.copy is None:
            # Not by torch, which would start a team of threads for this one.
            self.numbers_of(page).numpy().fill(0)
            return
        try:
            await self._paths.get(page.copy, self.bytes_of(page))
        except BaseException:
            self._release(page)
            raise

    async def _evict(self, page: Page) -> None:
        if page.copy is None:
            page.copy = await self._paths.put(self.bytes_of(page))
        self._release(page)

    def _release(self, page: Page) -> None:
        if page.slot is not None:
            self._free.put_nowait(page.slot)
            del self._resident[page]
            self._window.pop(page, None)
            page.slot = None
