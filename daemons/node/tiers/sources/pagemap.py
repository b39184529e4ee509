"""Reads /proc/PID/pagemap, which has a word for each page."""

import contextlib
import ctypes
import mmap
import os

import numpy as np
from numpy.typing import NDArray

from moorage.daemons.node.tiers.pages import PAGE_BYTES
from moorage.daemons.node.tiers.sources.source import PAGES_A_BLOCK, Probe

PRESENT, SOFT_DIRTY, FRAME = np.uint64(1 << 63), np.uint64(1 << 55), np.uint64((1 << 55) - 1)


def entries_of(probe: Probe) -> NDArray[np.uint64]:
    """A row for the first 2 MiB of each block. Zeros past the block's end, or the process's."""
    entries = np.zeros((len(probe.starts), PAGES_A_BLOCK), np.uint64)
    counts = ((probe.ends - probe.starts) // PAGE_BYTES).tolist()
    with (
        contextlib.suppress(OSError),
        open(f"/proc/{probe.pid}/pagemap", "rb", buffering=0) as file,
    ):
        for row, start, count in zip(entries, probe.starts.tolist(), counts, strict=True):
            os.preadv(file.fileno(), [row[:count].data], start // PAGE_BYTES * 8)
    return entries


def own_entry(page: mmap.mmap) -> np.uint64:
    """Of a page of this process, just after a write to it."""
    page[0] = 1
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        word: np.uint64 = np.frombuffer(
            os.pread(file.fileno(), 8, address // PAGE_BYTES * 8), np.uint64
        )[0]
    return word
