"""Copy ranges of blocks into slots of the pool, many at a time.

A thread that gives up the GIL waits 5 ms for it whenever the job is busy in Python, so a copy for
each tensor would crawl. One system call does up to a thousand.
"""

import ctypes
import os
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from moorage.checkpoint.capture.slots import Slots
from moorage.checkpoint.providers.contract import Block

# The kernel's IOV_MAX.
_MOST_IN_A_CALL = 1024

_readv = ctypes.CDLL(None).process_vm_readv
_VECTORS = ctypes.c_void_p, ctypes.c_ulong
_readv.argtypes = [ctypes.c_int, *_VECTORS, *_VECTORS, ctypes.c_ulong]
_readv.restype = ctypes.c_ssize_t

# A block, a start within it, and a size.
Span = tuple[Block, int, int]


class Device(Protocol):
    """Copies from an accelerator's memory, without holding up the work that runs there."""

    def holds(self, block: Block) -> bool: ...

    def follow_job(self) -> None:
        """In the job's thread: have later copies wait for the work that it has queued."""

    def start_copy(self, span: Span, slots: Slots, slot: int, at: int) -> None: ...

    def finish_copies(self) -> None: ...

    def digest(self, block: Block) -> bytes: ...


def fill(slots: Slots, loads: Iterable[tuple[int, Iterable[Span]]], device: Device | None) -> None:
    """Each load is a slot's offset, and what goes into the slot."""
    gathered: list[tuple[Span, int, int]] = []
    try:
        for slot, spans in loads:
            at = slot
            for span in spans:
                block, start, size_bytes = span
                if address := block.host_address():
                    gathered.append((span, at, address + start))
                elif device and device.holds(block):
                    device.start_copy(span, slots, slot, at)
                else:
                    block.read(start, slots.memory[at : at + size_bytes])
                at += size_bytes
        for first in range(0, len(gathered), _MOST_IN_A_CALL):
            _gather(slots, gathered[first : first + _MOST_IN_A_CALL])
    finally:
        if device:
            device.finish_copies()


def _gather(slots: Slots, gathered: list[tuple[Span, int, int]]) -> None:
    sizes = [span[2] for span, _, _ in gathered]
    targets, sources = np.empty((2, len(sizes), 2), np.uintp)
    targets[:, 0] = [slots.address + at for _, at, _ in gathered]
    sources[:, 0] = [address for _, _, address in gathered]
    targets[:, 1] = sources[:, 1] = sizes
    count = len(sizes)
    if _readv(os.getpid(), targets.ctypes.data, count, sources.ctypes.data, count, 0) != sum(sizes):
        # A container may forbid the call, and some mappings cannot be read by it.
        for (block, start, size_bytes), at, _ in gathered:
            block.read(start, slots.memory[at : at + size_bytes])
