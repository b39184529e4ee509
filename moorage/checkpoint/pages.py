"""Shared memory that starts untouched: make it, touch it, and write to it before it is touched."""

import ctypes
import errno
import fcntl
import mmap
import os
import time

from moorage.policies.history.touching import Costs

_MADV_POPULATE_WRITE = 23
# Seconds a byte on an ordinary server, until this one's have been measured.
_USUAL = Costs(touched=1.1e-10, untouched=3.5e-10, touching=4e-10)
# Below this a call's own cost hides the bytes'.
_TELLING_BYTES = 64 << 10

_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_memchr = ctypes.CDLL(None).memchr
_memchr.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]


def new_shared(size_bytes: int) -> int:
    """A descriptor. It costs no memory until its pages are touched."""
    fd = os.memfd_create("moorage-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size_bytes)
        # Were one process to shrink it, every other would die of SIGBUS.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return fd


class Pages:
    """Owns the descriptor. A lack of memory is an OSError here, where a store would be SIGBUS."""

    def __init__(self, fd: int, size_bytes: int) -> None:
        self.fd = fd
        self._map = mmap.mmap(fd, size_bytes)
        self.memory = memoryview(self._map)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.costs = _USUAL

    def touch(self, start: int, size_bytes: int) -> None:
        """Allocate and map. It stores nothing, so it is safe on pages that hold or take data."""
        began = time.perf_counter()
        if _madvise(self.address + start, size_bytes, _MADV_POPULATE_WRITE):
            if (number := ctypes.get_errno()) != errno.EINVAL:
                raise OSError(number, os.strerror(number))
            # Before Linux 5.14. A search that seldom ends early reads, and so maps, each page.
            os.posix_fallocate(self.fd, start, size_bytes)
            _memchr(self.address + start, 0xA5, size_bytes)
        self.learn("touching", began, size_bytes)

    def write_touched(self, start: int, address: int, size_bytes: int) -> None:
        began = time.perf_counter()
        ctypes.memmove(self.address + start, address, size_bytes)
        self.learn("touched", began, size_bytes)

    def write_untouched(self, start: int, address: int, size_bytes: int) -> None:
        """Through the descriptor: the kernel then neither clears nor maps the new pages."""
        began, done = time.perf_counter(), 0
        data = memoryview((ctypes.c_char * size_bytes).from_address(address))
        while done < size_bytes:
            done += os.pwrite(self.fd, data[done:], start + done)
        self.learn("untouched", began, size_bytes)

    def learn(self, cost: str, began: float, size_bytes: int) -> None:
        """`cost` is a field of Costs, and `began` is by `time.perf_counter`."""
        if size_bytes >= _TELLING_BYTES:
            was, found = getattr(self.costs, cost), (time.perf_counter() - began) / size_bytes
            # One call that was descheduled says little.
            self.costs = self.costs._replace(**{cost: was + (min(found, 4 * was) - was) / 4})

    def close(self) -> None:
        """The memory goes with its last view."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
