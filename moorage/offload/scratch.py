"""One path: a file without a name, with places for pages, and how fast it has been."""

import contextlib
import errno
import fcntl
import heapq
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable

import xxhash

from moorage.checkpoint.direct import allocate
from moorage.checkpoint.frames import blocks
from moorage.offload.threads import Lanes
from moorage.offload.turns import Turns

# Enough that the disk has a transfer waiting while others are checksummed.
LANES = 4

_Move = Callable[[int, list[tuple[int, int]], list[memoryview]], None]
_open: weakref.WeakSet["Scratch"] = weakref.WeakSet()


class Scratch:
    """The kernel removes the file however the process ends. Only the conductor calls this."""

    def __init__(self, folder: str, page_bytes: int) -> None:
        self.folder, self._page_bytes = folder, page_bytes
        self._file = tempfile.TemporaryFile(buffering=0, prefix=".moorage-", dir=folder)  # noqa: SIM115
        self._fd = blocks.bypass_page_cache(self._file.fileno())
        self.closed = threading.Event()
        _open.add(self)
        self._turns = Turns(os.fstat(self._fd).st_dev)
        self._lanes = Lanes("path", LANES)
        self.places = 0
        self._free: list[int] = []
        self.meter = Meter()

    @property
    def used(self) -> int:
        return self.places - len(self._free)

    def take(self) -> int:
        """The lowest, so that the file's end comes free when less is needed."""
        if not self._free:
            self._add(1)
        return heapq.heappop(self._free)

    def give_back(self, place: int) -> None:
        heapq.heappush(self._free, place)

    async def grow(self, places: int) -> None:
        """Raises OSError, after taking as many as there was room for."""
        count, refusal = places - self.places, None
        while count := min(count, places - self.places):
            start = self.places
            try:
                await self._lanes.run(self._allocate, start, count)
                self._add(max(0, start + count - self.places))
            except OSError as error:
                count, refusal = count // 2, error
        if refusal and self.places < places:
            raise refusal

    async def shrink(self, places: int) -> None:
        free, before = sorted(self._free), self.places
        while self.places > places and free and free[-1] == self.places - 1:
            self.places = free.pop()
        self._free = free
        if self.places < before:
            await self._lanes.run(os.ftruncate, self._fd, self.places * self._page_bytes)

    async def write(self, place: int, data: memoryview) -> int:
        """Returns the checksum."""
        return await self._lanes.run(self._move, blocks.write, place, data)

    async def read(self, place: int, room: memoryview, checksum: int) -> None:
        if await self._lanes.run(self._move, blocks.read, place, room) != checksum:
            raise OSError(errno.EIO, "it gave back other bytes than were written")

    def close(self) -> None:
        # Not at once: a transfer that outlasts this must not hit another file.
        self._lanes.close(then=self._close)

    def _close(self) -> None:
        self._turns.close()
        with contextlib.suppress(OSError):
            self._file.close()
        self.closed.set()

    def _add(self, count: int) -> None:
        self._free += range(self.places, self.places + count)
        self.places += count

    def _allocate(self, start: int, count: int) -> None:
        # Asked first, since a refused allocation fills the disk for a moment.
        disk = os.fstatvfs(self._fd)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < count * self._page_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            allocate(self._fd, start * self._page_bytes, count * self._page_bytes)
        except OSError:
            os.ftruncate(self._fd, start * self._page_bytes)
            raise

    def _move(self, move: _Move, place: int, data: memoryview) -> int:
        extent = place * self._page_bytes, len(data)
        self.meter.begin()
        try:
            with self._turns.held():
                move(self._fd, [extent], [data])
        finally:
            self.meter.end(len(data))
        if not fcntl.fcntl(self._fd, fcntl.F_GETFL) & os.O_DIRECT:
            os.posix_fadvise(self._fd, *extent, os.POSIX_FADV_DONTNEED)
        return xxhash.xxh3_64_intdigest(data)


class Meter:
    """Bytes over the time in which any transfer was under way, or was waiting for its turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under_way = self._moved_bytes = 0
        self._busy_s = self._since = 0.0

    def begin(self) -> None:
        with self._lock:
            if not self._under_way:
                self._since = time.perf_counter()
            self._under_way += 1

    def end(self, size_bytes: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._busy_s += now - self._since
            self._since = now
            self._under_way -= 1
            self._moved_bytes += size_bytes

    @property
    def stalled_s(self) -> float:
        return time.perf_counter() - self._since if self._under_way else 0

    def take_rate(self) -> float | None:
        """Since the last call."""
        with self._lock:
            rate = self._moved_bytes / self._busy_s if self._busy_s else None
            self._moved_bytes, self._busy_s = 0, 0
        return rate


def _close_all() -> None:
    """Or a DataLoader's worker would keep the space taken."""
    for scratch in list(_open):
        scratch._file.close()


os.register_at_fork(after_in_child=_close_all)
