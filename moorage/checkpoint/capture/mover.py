"""Copy ranges of blocks into slots of the pool, many at a time.

A thread that gives up the GIL waits 5 ms for it whenever the job is busy in Python, so a copy for
each tensor would crawl. One system call does up to a thousand.
"""

import ctypes
import os
import sys
import time
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from moorage.checkpoint.capture.slots import Slots
from moorage.checkpoint.providers.contract import Block

# The kernel's IOV_MAX.
_MOST_IN_A_CALL = 1024
# From here on a call of its own costs little beside the bytes.
_LARGE_BYTES = 256 << 10

_readv = ctypes.CDLL(None).process_vm_readv
_VECTORS = ctypes.c_void_p, ctypes.c_ulong
_readv.argtypes = [ctypes.c_int, *_VECTORS, *_VECTORS, ctypes.c_ulong]
_readv.restype = ctypes.c_ssize_t
_pwritev = ctypes.CDLL(None).pwritev
_pwritev.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64]
_pwritev.restype = ctypes.c_ssize_t

# A block, a start within it, and a size.
Span = tuple[Block, int, int]
# A span, its place in the pool, and its address.
_Move = tuple[Span, int, int]


class Device(Protocol):
    """Copies from an accelerator's memory, without holding up the work that runs there."""

    def holds(self, block: Block) -> bool: ...

    def follow_job(self) -> None:
        """In the job's thread: have later copies wait for the work that it has queued."""

    def start_copy(self, span: Span, slots: Slots, slot: int, at: int) -> None: ...

    def finish_copies(self) -> None: ...

    def digest(self, block: Block) -> bytes: ...


def fill(
    slots: Slots,
    loads: Iterable[tuple[int, Iterable[Span]]],
    device: Device | None,
    is_job: bool,
) -> None:
    """Each load is a slot's offset, and what goes into the slot. `is_job`: in the job's thread."""
    gathered: list[_Move] = []
    untouched: list[tuple[int, int, list[_Move]]] = []
    try:
        for slot, spans in loads:
            end = slot
            in_host: list[_Move] = []
            others = []
            for span in spans:
                block, start, size_bytes = span
                if address := block.host_address():
                    in_host.append((span, end, address + start))
                else:
                    others.append((span, end))
                end += size_bytes
            if not slots.is_touched(slot, end - slot):
                if not others:
                    untouched.append((slot, end - slot, in_host))
                    continue
                slots.touch(slot, end - slot)
            gathered += in_host
            for span, at in others:
                block, start, size_bytes = span
                if device and device.holds(block):
                    device.start_copy(span, slots, slot, at)
                else:
                    block.read(start, slots.memory[at : at + size_bytes])
        runs = _runs(move for _, _, moves in untouched for move in moves)
        if not all(_write_untouched(slots, run) for run in runs):
            # Whatever was in the way, touching tells whether it was a lack of memory.
            for slot, size_bytes, moves in untouched:
                slots.touch(slot, size_bytes)
                gathered += moves
        if is_job:
            gathered = _copy_large(slots, gathered)
        for first in range(0, len(gathered), _MOST_IN_A_CALL):
            _gather(slots, gathered[first : first + _MOST_IN_A_CALL])
    finally:
        if device:
            device.finish_copies()


def _runs(moves: Iterable[_Move]) -> list[list[_Move]]:
    """Moves whose places in the pool adjoin, and so can share a write."""
    runs: list[list[_Move]] = []
    end = None
    for move in moves:
        span, at, _ = move
        if at != end or len(runs[-1]) == _MOST_IN_A_CALL:
            runs.append([])
        runs[-1].append(move)
        end = at + span[2]
    return runs


def _write_untouched(slots: Slots, run: list[_Move]) -> bool:
    """Through the descriptor: the kernel then neither clears nor maps the new pages."""
    sources = np.array([(address, span[2]) for span, _, address in run], np.uintp)
    size_bytes, began = int(sources[:, 1].sum()), time.perf_counter()
    if _pwritev(slots.pages.fd, sources.ctypes.data, len(run), run[0][1]) != size_bytes:
        return False
    slots.pages.learn("untouched", began, size_bytes)
    return True


def _copy_large(slots: Slots, moves: list[_Move]) -> list[_Move]:
    """Returns the rest. A plain copy is quicker than the kernel's, while the GIL is to be had."""
    rest, has_waited = [], False
    for move in moves:
        (_, _, size_bytes), at, address = move
        if has_waited or size_bytes < _LARGE_BYTES:
            rest.append(move)
            continue
        began, worked = time.perf_counter(), time.thread_time()
        slots.pages.write_touched(at, address, size_bytes)
        waited_s = time.perf_counter() - began - (time.thread_time() - worked)
        has_waited = waited_s >= sys.getswitchinterval()
    return rest


def _gather(slots: Slots, gathered: list[_Move]) -> None:
    sizes = [span[2] for span, _, _ in gathered]
    targets, sources = np.empty((2, len(sizes), 2), np.uintp)
    targets[:, 0] = [slots.address + at for _, at, _ in gathered]
    sources[:, 0] = [address for _, _, address in gathered]
    targets[:, 1] = sources[:, 1] = sizes
    count, began = len(sizes), time.perf_counter()
    if _readv(os.getpid(), targets.ctypes.data, count, sources.ctypes.data, count, 0) != sum(sizes):
        # A container may forbid the call, and some mappings cannot be read by it.
        for (block, start, size_bytes), at, _ in gathered:
            block.read(start, slots.memory[at : at + size_bytes])
    slots.pages.learn("touched", began, sum(sizes))
