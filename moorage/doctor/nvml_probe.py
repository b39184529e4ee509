"""Prints what NVML says of each GPU. It is a program, so that it can be ended when NVML hangs."""

import ctypes
import sys
from typing import Any

import msgspec

_SET_LIMITS = "nvmlDeviceSetMemoryLimits_v1"


class Gpu(msgspec.Struct, frozen=True):
    index: int
    name: str = ""
    # Less what the driver keeps for itself.
    usable_bytes: int = 0
    is_exclusive: bool = False
    fault: str | None = None


class Report(msgspec.Struct, frozen=True):
    gpus: list[Gpu]
    # Whether each has the call that limits a cgroup. Only making it would show that it works.
    driver_limits: bool
    bindings_limit: bool


def _gpu(nvml: Any, index: int) -> Gpu:
    device = nvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(device, nvml.nvmlMemory_v2)
        usable_bytes = memory.total - memory.reserved
    except nvml.NVMLError:
        usable_bytes = nvml.nvmlDeviceGetMemoryInfo(device).total
    try:
        is_exclusive = nvml.nvmlDeviceGetComputeMode(device) != nvml.NVML_COMPUTEMODE_DEFAULT
    except nvml.NVMLError:
        is_exclusive = False
    return Gpu(index, nvml.nvmlDeviceGetName(device), usable_bytes, is_exclusive)


def _report() -> Report:
    import pynvml

    pynvml.nvmlInit()
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            gpus.append(_gpu(pynvml, index))
        except pynvml.NVMLError as error:
            gpus.append(Gpu(index, fault=str(error)))
    library = ctypes.CDLL("libnvidia-ml.so.1")
    return Report(gpus, hasattr(library, _SET_LIMITS), hasattr(pynvml, _SET_LIMITS))


if __name__ == "__main__":
    try:
        print(msgspec.json.encode(_report()).decode())
    # The bindings raise errors of several kinds when they and the driver differ.
    except Exception as error:
        sys.exit(str(error))
