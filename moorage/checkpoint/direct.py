"""Files that are written in aligned chunks, past the page cache where the file system allows."""

import contextlib
import ctypes
import errno
import mmap
import os

from moorage.checkpoint.folder import Folder
from moorage.checkpoint.frames.blocks import padded, set_direct

# Below this the page cache is quicker, and is given back after the sync.
_DIRECT_FROM_BYTES = 1 << 20
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def aligned_room(size_bytes: int) -> memoryview:
    return memoryview(mmap.mmap(-1, padded(size_bytes), mmap.MAP_PRIVATE))


def allocate(fd: int, start: int, size_bytes: int) -> None:
    """Raises only for want of room. Not posix_fallocate, which may write every block."""
    if _fallocate(fd, 0, start, size_bytes) and (number := ctypes.get_errno()) in NO_SPACE:
        raise OSError(number, os.strerror(number))


class DirectFile:
    """Several threads may use it at once. `room` is aligned, and runs on to a block's end."""

    def __init__(self, folder: Folder, path: str, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._fd = folder.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW)
        self._pads = size_bytes >= _DIRECT_FROM_BYTES and set_direct(self._fd, True)
        try:
            # Writes that extend a file take turns.
            if self._pads:
                allocate(self._fd, 0, padded(size_bytes))
        except OSError:
            self.close()
            raise

    def write(self, room: memoryview, start: int, size_bytes: int) -> None:
        done, may_retry = 0, self._pads
        end = padded(size_bytes) if self._pads else size_bytes
        while done < size_bytes:
            try:
                done += os.pwrite(self._fd, room[done:end], start + done)
            except OSError as error:
                # Some file systems take the flag, and refuse the alignment or the memory.
                if error.errno not in (errno.EINVAL, errno.EFAULT) or not may_retry:
                    raise
                set_direct(self._fd, may_retry := False)

    def read(self, room: memoryview, start: int, size_bytes: int) -> None:
        done = 0
        while done < size_bytes:
            if not (count := os.preadv(self._fd, [room[done : padded(size_bytes)]], start + done)):
                raise OSError(errno.EIO, f"the file ends at byte {start + done}")
            done += count

    def finish(self) -> None:
        if self._pads:
            os.ftruncate(self._fd, self._size_bytes)
        os.fsync(self._fd)
        with contextlib.suppress(OSError):
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._fd)
