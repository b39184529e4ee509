"""Update subgroups on the CPU, in runs so short that widened gradients stay in its cache."""

import ctypes
import threading
import time

import torch

from moorage.offload import kernels
from moorage.offload.layout import MASTER
from moorage.offload.threads import Lanes
from moorage.offload.work import Part, Planes, gather, scatter

# Elements for each thread.
_RUN = 1 << 17
# More would wait for the GIL; beyond this each lane has a team of threads.
_MOST_LANES = 4

_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
# Unlike torch.set_num_threads, it holds for the calling thread alone.
_set_team = getattr(_libc, "omp_set_num_threads", None)


class Host:
    """Lanes with a subgroup each: a team would wait for whichever member a checksum displaces."""

    def __init__(self, capacity: int) -> None:
        threads = torch.get_num_threads()
        count = min(threads, _MOST_LANES) if _set_team else 1
        team = threads // count
        self._run = min(capacity, _RUN * team)
        self._own = threading.local()
        self.lanes = Lanes("update", count, lambda: _join_team(team))

    def update(self, parts: list[Part], planes: Planes) -> float:
        """In a lane. Returns the seconds that it took."""
        began = time.perf_counter()
        if not hasattr(self._own, "rooms"):
            self._own.rooms = torch.empty(2, self._run, dtype=torch.float32, device="cpu").unbind()
        for update, start, size, offset in parts:
            for done in range(0, size, self._run):
                run = Part(update, start + done, min(self._run, size - done), offset + done)
                self._update(run, {name: run.of(plane) for name, plane in planes.items()})
        return time.perf_counter() - began

    def _update(self, run: Part, state: Planes) -> None:
        update, start, size, _ = run
        wide, spare = self._own.rooms
        if MASTER not in state:
            weights = _flat(update.weights, start, spare[:size])
        else:
            weights = state[MASTER]
            if update.may_have_changed:
                rounded, room = spare.view(update.weights.dtype)[: 2 * size].chunk(2)
                now = _flat(update.weights, start, room)
                if _libc.memcmp(now.data_ptr(), rounded.copy_(weights).data_ptr(), now.nbytes):
                    mask = torch.empty_like(now, dtype=torch.bool)
                    kernels.follow_weights(weights, now, rounded, wide[:size], mask)
        kernels.fused(weights, _flat(update.gradient, start, wide[:size]), state, update.terms)
        if MASTER in state or not update.weights.is_contiguous():
            scatter(weights, update.weights, start)


def _flat(tensor: torch.Tensor, start: int, room: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory if that will do, or else a copy in `room`."""
    if tensor.dtype == room.dtype and tensor.is_contiguous():
        return tensor.view(-1)[start : start + len(room)]
    return gather(room, tensor, start)


def _join_team(team: int) -> None:
    # Torch sets a new thread's team at its first call.
    torch.get_num_threads()
    if _set_team:
        _set_team(team)
