"""Import this to have a `torch.cuda` that models the caching allocator on the stand-in GPU."""

import os
import sys
import types

import stand_in

MIB = 1 << 20
TOTAL, CONTEXT = 8192 * MIB, 300 * MIB


class OutOfMemoryError(RuntimeError):
    pass


class Cuda:
    def __init__(self):
        self._use, self._bound = stand_in.appear(), int(os.environ["MOORAGE_GPU_ALLOCATOR"])
        self._live = self._cached = self._peak = 0
        self.is_capturing = False
        self.hold(100)

    def hold(self, mib):
        if mib * MIB > self._bound:
            raise OutOfMemoryError(f"{mib} MiB, over {self._bound // MIB}")
        self._live = mib * MIB
        self._cached, self._peak = max(self._cached, self._live), max(self._peak, self._live)
        self._use(CONTEXT + self._cached)

    def empty_cache(self):
        self._cached = self._live
        self._use(CONTEXT + self._cached)

    def synchronize(self, device):
        if self.is_capturing:
            print("refused", flush=True)
            raise RuntimeError("operation not permitted when stream is capturing")

    def reset_peak_memory_stats(self, device):
        self._peak = self._cached

    def memory_stats_as_nested_dict(self, device):
        return {"reserved_bytes": {"all": {"current": self._cached, "peak": self._peak}}}

    def set_per_process_memory_fraction(self, fraction, device):
        self._bound = round(fraction * TOTAL)

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=TOTAL)

    def current_device(self):
        return 0

    def is_available(self):
        return True


cuda = Cuda()
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
