"""How much memory a process holds, and how it gives back what it has only cached."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path
from typing import Any, Protocol

from moorage.protocol.gpu import ALLOCATOR_VARIABLE


class Meter(Protocol):
    def rest(self) -> int:
        """Gives cached memory back, and returns what is left."""

    def peak(self) -> int:
        """At least since the last `rest`."""

    def allow(self, size_bytes: int | None) -> None:
        """Where the job's allocator is bounded, moves the bound. None puts it back."""


def current() -> Meter:
    torch = sys.modules.get("torch")
    if torch is None:
        return _Unknown()
    return _Cuda(torch.cuda) if torch.cuda.is_available() else _Host()


class _Unknown:
    """Without PyTorch steps are only counted, and take no memory unless `peak` says so."""

    def rest(self) -> int:
        return 0

    def peak(self) -> int:
        return 0

    def allow(self, size_bytes: int | None) -> None:
        """Nothing bounds it."""


class _Cuda:
    """What PyTorch's caching allocator has taken from the driver."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._device = cuda, cuda.current_device()
        self._total_bytes = cuda.get_device_properties(self._device).total_memory
        bound = os.environ.get(ALLOCATOR_VARIABLE, "")
        self._bound_bytes = int(bound) if bound.isdecimal() else None
        # Only once, since programs log these figures too. Loading can take more than a step.
        self.rest()
        cuda.reset_peak_memory_stats(self._device)

    def rest(self) -> int:
        # The first call also makes the context, which the daemon then counts as memory at rest.
        self._cuda.synchronize(self._device)
        self._cuda.empty_cache()
        return self._reserved("current")

    def peak(self) -> int:
        return self._reserved("peak")

    def allow(self, size_bytes: int | None) -> None:
        if self._bound_bytes is not None:
            fraction = max(size_bytes or 0, self._bound_bytes) / self._total_bytes
            self._cuda.set_per_process_memory_fraction(min(1.0, fraction), self._device)

    def _reserved(self, figure: str) -> int:
        stats = self._cuda.memory_stats_as_nested_dict(self._device)
        return int(stats["reserved_bytes"]["all"][figure])


class _Host(_Unknown):
    """For a program that computes on the CPU: its anonymous pages."""

    def rest(self) -> int:
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        return self._sizes()[b"RssAnon"]

    def peak(self) -> int:
        sizes = self._sizes()
        return sizes[b"VmHWM"] - sizes[b"VmRSS"] + sizes[b"RssAnon"]

    def _sizes(self) -> dict[bytes, int]:
        with open("/proc/self/status", "rb", buffering=0) as file:
            found = re.findall(rb"\n(VmHWM|VmRSS|RssAnon):\s*(\d+)", file.read(8192))
        return {name: int(kib) << 10 for name, kib in found}
