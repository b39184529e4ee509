"""A stand-in for a GPU: memory of the host's, behind a link and a processor of set speeds."""

import contextlib
import math
import threading
import time
from unittest import mock

from moorage.offload import device
from moorage.offload.host import Host


class Line:
    """Serves one at a time, in the order in which they came."""

    def __init__(self, per_s):
        self.per_s, self.served = per_s, 0
        self._lock, self._free_at = threading.Lock(), 0.0

    @contextlib.contextmanager
    def serving(self, amount):
        with self._lock:
            self._free_at = done_at = max(self._free_at, time.perf_counter()) + amount / self.per_s
            self.served += amount
        yield
        time.sleep(max(0, done_at - time.perf_counter()))


class Emulated:
    """The link is full duplex. A copy lands only as its time ends, so one not awaited shows."""

    def __init__(self, link_bytes_per_s=math.inf, updates_per_s=math.inf, free_bytes=1 << 30):
        self.up, self.down = Line(link_bytes_per_s), Line(link_bytes_per_s)
        self.processor, self.free = Line(updates_per_s), free_bytes

    def follow_job(self):
        pass

    def free_bytes(self):
        return self.free

    def pin(self, memory):
        pass

    def upload(self, pairs):
        self._copy(self.up, list(pairs))

    def download(self, pairs):
        self._copy(self.down, list(pairs))

    def computing(self, elements):
        return self.processor.serving(elements)

    def root(self, squares, *, out):
        # On a CPU, torch's FP32 root is not correctly rounded. CUDA's is.
        out.copy_(squares.double().sqrt())

    def close(self):
        pass

    def _copy(self, line, pairs):
        with line.serving(sum(source.nbytes for _, source in pairs)):
            pass
        for target, source in pairs:
            assert target.dtype == source.dtype
            target.copy_(source)


@contextlib.contextmanager
def attached(emulated, host_updates_per_s=math.inf):
    """Optimizers that step within take the CPU's tensors to be on `emulated`."""

    def paced(host, parts, planes, update=Host.update):
        began = time.perf_counter()
        due_s = sum(part.size for part in parts) * host.lanes.count / host_updates_per_s
        time.sleep(max(0, due_s - update(host, parts, planes)))
        return time.perf_counter() - began

    with (
        mock.patch.object(device, "device_at", lambda place: emulated),
        mock.patch.object(Host, "update", paced),
    ):
        yield emulated
