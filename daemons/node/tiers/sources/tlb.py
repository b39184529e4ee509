"""Makes a process's CPUs forget its translations.

A CPU sets an accessed bit only when it walks the page table, and neither DAMON nor idle page
tracking flushes the TLB after clearing one. So the hottest pages, which never leave the TLB, would
look coldest. No call flushes another process's TLB, but MADV_COLD does so for the accessed pages
in its range, and x86 flushes the whole of it once those span more than 33 pages.
"""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from typing import Self

from moorage.daemons.node.tiers.sources.source import Probe

_PROCESS_MADVISE, _MADV_COLD = 440, 20
_libc = ctypes.CDLL(None)
_Vector = ctypes.c_ulong * 2


class Flush:
    def __init__(self, probes: Sequence[Probe]) -> None:
        self._byte = ctypes.create_string_buffer(2)
        self._targets: list[tuple[int, Probe, tuple[int, int]]] = []
        decoys = {probe.pid: (probe, probe.decoy) for probe in probes if probe.decoy}
        for pid, (probe, decoy) in decoys.items():
            with contextlib.suppress(OSError):
                self._targets.append((os.pidfd_open(pid), probe, decoy))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for fd, _probe, _decoy in self._targets:
            os.close(fd)

    def __call__(self) -> None:
        """Best effort: it does nothing before Linux 5.10, or for locked or shared pages."""
        one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
        for fd, probe, (start, end) in self._targets:
            if probe.is_huge:
                # Reading a huge page sets its accessed bit. The bytes are not looked at.
                ends = (ctypes.c_ulong * 4)(start, 1, end - 1, 1)
                into = _Vector(ctypes.addressof(self._byte), 2)
                _libc.process_vm_readv(probe.pid, into, one, ends, ctypes.c_ulong(2), none)
            span = _Vector(start, end - start)
            _libc.syscall(ctypes.c_long(_PROCESS_MADVISE), fd, span, one, _MADV_COLD, 0)
