"""NVIDIA's management library. Its calls can hang with a sick GPU, so a thread makes them."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from moorage.errors import MoorageError

T = TypeVar("T")

_ANSWER_S = 10
_NO_LIMIT = (1 << 64) - 1


class NvmlError(MoorageError):
    """The driver is missing, fails or hangs."""


@dataclass(frozen=True)
class Reading:
    name: str
    # Less what the driver keeps for itself.
    total_bytes: int
    # By pid.
    used_bytes: Mapping[int, int]


class Nvml:
    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[Any], Any], Future[Any]]] = SimpleQueue()
        self._last: Future[Any] | None = None
        self._is_open = False
        # Why a GPU last could not be read.
        self.faults: dict[int, str] = {}

    async def read(self, only: Collection[int] | None = None) -> dict[int, Reading]:
        """By index. One lost GPU does not hide the others."""

        def read_all(nvml: Any) -> dict[int, Reading]:
            readings, faults = {}, dict(self.faults)
            for index in only or range(nvml.nvmlDeviceGetCount()):
                try:
                    readings[index] = _read(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
                except nvml.NVMLError as error:
                    faults[index] = str(error)
            self.faults = faults
            return readings

        return await self._call(read_all)

    async def limit(self, indices: list[int], cgroup: Path, size_bytes: int | None) -> None:
        """Has the driver refuse a cgroup more than this on each of these GPUs. None lifts that."""

        def set_all(nvml: Any) -> None:
            if not hasattr(nvml, "nvmlDeviceSetMemoryLimits_v1"):
                raise NvmlError("this nvidia-ml-py is too old to set limits")
            # Use beyond the soft limit may be evicted, so both are the same.
            soft, hard = (0, _NO_LIMIT) if size_bytes is None else (size_bytes, size_bytes)
            limits = nvml.c_nvmlSetMemoryLimits_v1_t(os.fsencode(cgroup), soft, hard)
            for index in indices:
                nvml.nvmlDeviceSetMemoryLimits_v1(nvml.nvmlDeviceGetHandleByIndex(index), limits)

        await self._call(set_all)

    async def close(self) -> None:
        """An open library would keep the driver from being reloaded, or a GPU from being reset."""

        def shut_down(nvml: Any) -> None:
            self._is_open = False
            nvml.nvmlShutdown()

        if self._is_open:
            with contextlib.suppress(NvmlError):
                await self._call(shut_down)

    async def _call(self, function: Callable[[Any], T]) -> T:
        if self._last is None:
            # Not an executor's, which a daemon that is told to stop would wait for.
            threading.Thread(target=self._work, daemon=True).start()
        elif not self._last.done():
            raise NvmlError("NVML hangs")
        future: Future[T] = Future()
        self._last = future
        self._calls.put((function, future))
        try:
            return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(future)), _ANSWER_S)
        except TimeoutError:
            raise NvmlError("NVML hangs") from None

    def _work(self) -> None:
        while True:
            function, future = self._calls.get()
            try:
                import pynvml

                if not self._is_open:
                    pynvml.nvmlInit()
                    self._is_open = True
                future.set_result(function(pynvml))
            # Its bindings raise errors of several kinds when they and the driver differ.
            except Exception as error:
                future.set_exception(NvmlError(f"NVML: {error}"))


def _read(nvml: Any, device: object) -> Reading:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(device, nvml.nvmlMemory_v2)
        total_bytes = memory.total - memory.reserved
    except nvml.NVMLError:
        total_bytes = nvml.nvmlDeviceGetMemoryInfo(device).total
    # By version, since the plain names raise no NVMLError where the driver lacks the call.
    listed = nvml.nvmlDeviceGetComputeRunningProcesses_v3(device)
    for others in ("MPSCompute", "Graphics"):
        with contextlib.suppress(nvml.NVMLError):
            listed += getattr(nvml, f"nvmlDeviceGet{others}RunningProcesses_v3")(device)
    used: dict[int, int] = {}
    for process in listed:
        # A process that is in two lists has its whole use in each.
        used[process.pid] = max(used.get(process.pid, 0), process.usedGpuMemory or 0)
    name = nvml.nvmlDeviceGetName(device)
    return Reading(name, total_bytes, used)
