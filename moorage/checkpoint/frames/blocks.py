"""Move a frame between pieces of memory and pieces of a file, in whole blocks."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator

import xxhash

from moorage.checkpoint.pool import BLOCK_BYTES
from moorage.protocol.history import Extents

# The kernel's IOV_MAX.
_MOST_IN_A_CALL = 1024


def padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % BLOCK_BYTES


def within(extents: Extents, start: int, size_bytes: int) -> Extents:
    """Where a range of a frame's bytes lies."""
    found = []
    for origin, length in extents:
        if not size_bytes:
            break
        if start < length:
            found.append((origin + start, count := min(length - start, size_bytes)))
            size_bytes -= count
        start = max(0, start - length)
    return found


def views_of(memory: memoryview, extents: Extents) -> list[memoryview]:
    return [memory[start : start + size] for start, size in extents]


def checksum(views: Iterable[memoryview], size_bytes: int) -> str:
    running = xxhash.xxh3_64()
    for view in views:
        running.update(part := view[:size_bytes])
        size_bytes -= len(part)
    return running.hexdigest()


def parts_of(views: list[memoryview], sizes: Iterable[int]) -> Iterator[list[memoryview]]:
    for size_bytes in sizes:
        yield _cut(views, size_bytes)[0]
        views = _cut(views, padded(size_bytes))[1]


def set_direct(fd: int, direct: bool) -> bool:
    """False where the file system refuses."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
    except OSError:
        return False
    return True


def bypass_page_cache(fd: int) -> int:
    """Where the file system allows. The page cache would hold each frame a second time."""
    set_direct(fd, True)
    return fd


def read(fd: int, extents: Extents, views: list[memoryview]) -> None:
    _move(os.preadv, fd, extents, views)


def write(fd: int, extents: Extents, views: list[memoryview]) -> None:
    _move(os.pwritev, fd, extents, views)


def _move(
    call: Callable[[int, list[memoryview], int], int],
    fd: int,
    extents: Extents,
    views: list[memoryview],
) -> None:
    may_retry = True
    for start, size_bytes in extents:
        end = start + size_bytes
        while start < end:
            try:
                count = call(fd, _cut(views, end - start)[0][:_MOST_IN_A_CALL], start)
            except OSError as error:
                # Some file systems take the flag, and refuse the alignment or the memory.
                if error.errno not in (errno.EINVAL, errno.EFAULT) or not may_retry:
                    raise
                set_direct(fd, may_retry := False)
                continue
            if not count:
                raise OSError(errno.EIO, f"the file ends before byte {end}")
            start, views = start + count, _cut(views, count)[1]


def _cut(views: list[memoryview], size_bytes: int) -> tuple[list[memoryview], list[memoryview]]:
    for index, view in enumerate(views):
        if size_bytes < len(view):
            head = [*views[:index], view[:size_bytes]] if size_bytes else views[:index]
            return head, [view[size_bytes:], *views[index + 1 :]]
        size_bytes -= len(view)
    return views, []
