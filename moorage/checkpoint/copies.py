"""The places that a checkpoint's bytes can be read from."""

import contextlib
import errno
import fcntl
import mmap
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Protocol

from moorage.checkpoint import manifest
from moorage.checkpoint.folder import CheckpointId, Folder
from moorage.checkpoint.manifest import DamagedError
from moorage.checkpoint.pool import BLOCK_BYTES

# The levels, nearest first.
MEMORY, LOCAL, PARTNER, SHARED = "memory", "local", "partner", "shared"

# A checkpoint may have thousands of files, and the job as few as 256 descriptors.
_MOST_OPEN = 32


class WrongSizeError(DamagedError):
    """The copy has the file, but not as it was written."""


class Copy(Protocol):
    level: str

    def read(self, file: manifest.File, start: int, room: memoryview) -> None:
        """One whole chunk, unverified; maybe from several threads at once.

        Raises OSError or DamagedError if this copy lacks it.
        """

    def close(self) -> None: ...


class FolderCopy:
    """The files last used stay open, so pruning does not take them away. Borrows `folder`."""

    def __init__(self, folder: Folder, which: CheckpointId, level: str) -> None:
        self.level = level
        self._folder, self._which = folder, which
        self._lock = threading.Lock()
        self._fds: dict[str, int] = {}
        self._readers: Counter[str] = Counter()

    def open_early(self, files: Iterable[manifest.File]) -> None:
        """As many as may stay open. A fault is left for `read` to find."""
        for file in islice(files, _MOST_OPEN):
            with contextlib.suppress(OSError, DamagedError):
                self.check_size(file)

    def check_size(self, file: manifest.File) -> None:
        with self._opened(file):
            pass

    def read(self, file: manifest.File, start: int, room: memoryview) -> None:
        with self._opened(file) as fd:
            try:
                done = _read_blocks(fd, start, room)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                # Some file systems accept O_DIRECT at the open, and refuse it only here.
                fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT)
                done = _read(fd, start, room)
        if done < len(room):
            raise WrongSizeError(f"{file.name} ends at byte {start + done}")

    def close(self) -> None:
        with self._lock:
            while self._fds:
                os.close(self._fds.popitem()[1])

    @contextlib.contextmanager
    def _opened(self, file: manifest.File) -> Iterator[int]:
        with self._lock:
            fd = self._fds.pop(file.name) if file.name in self._fds else self._open(file)
            self._fds[file.name] = fd
            self._readers[file.name] += 1
            idle = (name for name in self._fds if not self._readers[name])
            if len(self._fds) > _MOST_OPEN and (oldest := next(idle, None)):
                os.close(self._fds.pop(oldest))
        try:
            yield fd
        finally:
            with self._lock:
                self._readers[file.name] -= 1

    def _open(self, file: manifest.File) -> int:
        path = f"{self._which.name}/{file.name}"
        try:
            fd = self._folder.open(path, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fd = self._folder.open(path)
        try:
            if (size := os.fstat(fd).st_size) != file.size_bytes:
                raise WrongSizeError(f"{file.name} has {size} bytes, not {file.size_bytes}")
        except BaseException:
            os.close(fd)
            raise
        return fd


def _read_blocks(fd: int, start: int, room: memoryview) -> int:
    """O_DIRECT reads only whole blocks."""
    whole = len(room) - len(room) % BLOCK_BYTES
    done = _read(fd, start, room[:whole])
    if done == whole < len(room):
        block = mmap.mmap(-1, BLOCK_BYTES)
        count = min(os.preadv(fd, [block], start + done), len(room) - done)
        room[done : done + count] = block[:count]
        done += count
    return done + _read(fd, start + done, room[done:])


def _read(fd: int, start: int, room: memoryview) -> int:
    done = 0
    while done < len(room) and (count := os.preadv(fd, [room[done:]], start + done)):
        done += count
    return done
