"""The kernel's calls about another process's pages: where they are, their size, and moving them."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]
Statuses = NDArray[np.int32]

PAGE_BYTES = mmap.PAGESIZE
BLOCK_BYTES = 2 << 20
UNTRIED = -errno.EAGAIN

_MOVE_PAGES = {"x86_64": 279, "aarch64": 239, "riscv64": 239, "ppc64le": 301}
_MOVE_OWN, _MOVE_SHARED = 2, 4
_PAGEMAP_SCAN, _IS_HUGE = 0xC0606610, 1 << 6
# One scan holds the process's map for its length.
_SCAN_SHIFT = 30
_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def nodes_of(pid: int, addresses: Addresses) -> Statuses:
    """Below zero where there is no page."""
    return _call(pid, addresses, None, 0)


def move(pid: int, addresses: Addresses, node: int, shared: bool) -> Statuses:
    """`shared` also moves what other processes map.

    The kernel stops at the first page that it cannot copy, and then leaves UNTRIED also for some
    that it has moved. It calls a huge page's other addresses busy.
    """
    nodes = np.full(len(addresses), node, np.int32)
    return _call(pid, addresses, nodes, _MOVE_SHARED if shared else _MOVE_OWN)


def are_huge(pid: int, starts: Addresses) -> NDArray[np.bool_] | None:
    """Of blocks in order of address. None before Linux 6.7."""
    huge = np.zeros(len(starts), bool)
    found = np.empty(((1 << _SCAN_SHIFT) // BLOCK_BYTES + 1, 3), np.int64)
    parts = np.split(np.arange(len(starts)), np.flatnonzero(np.diff(starts >> _SCAN_SHIFT)) + 1)
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for part in filter(len, parts):
            span = (int(starts[part[0]]), int(starts[part[-1]]) + PAGE_BYTES)
            output = (found.ctypes.data, len(found), 0)
            request = struct.pack("12Q", 96, 0, *span, 0, *output, 0, _IS_HUGE, 0, _IS_HUGE)
            try:
                count = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, bytearray(request))
            except OSError as error:
                if error.errno in (errno.ENOTTY, errno.EINVAL):
                    return None
                raise
            edges = found[:count, :2].ravel()
            huge[part] = np.searchsorted(edges, starts[part], side="right") % 2 == 1
    return huge


def _call(pid: int, addresses: Addresses, nodes: Statuses | None, flags: int) -> Statuses:
    if (number := _MOVE_PAGES.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"move_pages is not known on {os.uname().machine}")
    addresses = np.ascontiguousarray(addresses, np.int64)
    statuses = np.full(len(addresses), UNTRIED, np.int32)
    arrays = (addresses, nodes, statuses)
    pointers = (ctypes.c_void_p(None if each is None else each.ctypes.data) for each in arrays)
    numbers = map(ctypes.c_long, (number, pid, len(addresses)))
    if _libc.syscall(*numbers, *pointers, ctypes.c_long(flags)) < 0:
        # A process that is ending has no memory left to speak of.
        code = errno.ESRCH if ctypes.get_errno() == errno.EINVAL else ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return statuses
