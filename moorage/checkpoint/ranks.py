"""How a job's ranks reach each other: not at all, by MPI, or by torch.distributed."""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Protocol

import numpy as np

from moorage.checkpoint.log import say
from moorage.errors import BadInputError, CheckpointError

# Launchers' counts of tasks, innermost launcher first. SLURM_NTASKS is not among them: a batch
# script has it too, and is one process.
_TASK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Ranks that run in step meet within this, and are spared a sleep.
_SPIN_S = 0.0005
# Ranks seldom start further apart than this.
_LONELY_S = 30.0


class Ranks(Protocol):
    rank: int
    size: int
    # Whether a twin may be used by another thread while the job communicates.
    is_threaded: bool

    def twin(self) -> "Ranks":
        """The same ranks, on a channel of their own. Collective."""

    def swap(self, data: memoryview, to: int | None, room: memoryview, origin: int | None) -> None:
        """Send to one rank while receiving from another, each of which gives the same size."""

    def before_shutdown(self, finish: Callable[[], object]) -> None:
        """Have a bound method called, while its object lives, before the job finalises MPI."""

    def largest(self, values: list[int], timeout_s: float | None = None) -> list[int]:
        """The maximum over all ranks of each 64-bit value. Raises TimeoutError."""

    def broadcast(self, text: str, root: int) -> str:
        """May spin, so call it only straight after `largest`."""

    def has_ended(self) -> bool:
        """Whether the job has shut its MPI or its process groups down."""

    def close(self) -> None: ...


class OneProcess:
    rank, size, is_threaded = 0, 1, True

    def twin(self) -> Ranks:
        return self

    def swap(self, data: memoryview, to: int | None, room: memoryview, origin: int | None) -> None:
        room[:] = data

    def before_shutdown(self, finish: Callable[[], object]) -> None:
        pass

    def largest(self, values: list[int], timeout_s: float | None = None) -> list[int]:
        return values

    def broadcast(self, text: str, root: int) -> str:
        return text

    def has_ended(self) -> bool:
        return False

    def close(self) -> None:
        pass


class MpiRanks:
    def __init__(self, comm: Any) -> None:
        self._mpi = sys.modules["mpi4py.MPI"]
        with _explaining_a_long_wait():
            self._comm = comm.Dup()
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.is_threaded = bool(self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE)

    def twin(self) -> Ranks:
        return MpiRanks(self._comm)

    def swap(self, data: memoryview, to: int | None, room: memoryview, origin: int | None) -> None:
        requests = [] if origin is None else [self._comm.Irecv(room, origin)]
        requests += [] if to is None else [self._comm.Isend(data, to)]
        self._wait(requests, (data, room), None)

    def before_shutdown(self, finish: Callable[[], object]) -> None:
        if not _finishers:
            # MPI_Finalize begins by deleting this attribute, while all of MPI still works.
            key = self._mpi.Comm.Create_keyval(delete_fn=_finish_all)
            self._mpi.COMM_SELF.Set_attr(key, True)
        _finishers[:] = [*(each for each in _finishers if each()), weakref.WeakMethod(finish)]

    def largest(self, values: list[int], timeout_s: float | None = None) -> list[int]:
        result = np.array(values, np.int64)
        self._wait(
            [self._comm.Iallreduce(self._mpi.IN_PLACE, result, self._mpi.MAX)], result, timeout_s
        )
        return list(result.tolist())

    def _wait(self, requests: list[Any], buffers: object, timeout_s: float | None) -> None:
        began = time.monotonic()
        try:
            # MPI's own waits spin. Each Test moves the collective on by about one round.
            while not any(self._mpi.Request.Testall(requests) for _ in range(8)):
                waited_s = time.monotonic() - began
                if timeout_s is not None and waited_s > timeout_s:
                    raise TimeoutError
                if waited_s > _SPIN_S:
                    time.sleep(min(waited_s / 20, 0.005))
        except BaseException:
            _unfinished.append((requests, buffers))
            raise

    def broadcast(self, text: str, root: int) -> str:
        data = text.encode(errors="replace")
        size = np.array([len(data)], np.int64)
        self._comm.Bcast(size, root)
        room = bytearray(data if self.rank == root else int(size[0]))
        self._comm.Bcast(room, root)
        return room.decode()

    def has_ended(self) -> bool:
        return bool(self._mpi.Is_finalized())

    def close(self) -> None:
        self._comm.Free()


# MPI may yet write to the buffer of a collective that was given up on.
_unfinished: list[object] = []
_finishers: list[weakref.WeakMethod[Callable[[], object]]] = []


def _finish_all(*_: object) -> None:
    for reference in _finishers:
        if finish := reference():
            finish()


class TorchRanks:
    is_threaded = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._dist = sys.modules["torch.distributed"]
        # Gloo, whatever the job trains with: it needs no device, and sleeps while it waits.
        with _explaining_a_long_wait():
            self._group = self._dist.new_group(backend="gloo", timeout=timedelta(days=1))
        self.rank: int = self._dist.get_rank()
        self.size: int = self._dist.get_world_size()

    def twin(self) -> Ranks:
        return TorchRanks()

    def swap(self, data: memoryview, to: int | None, room: memoryview, origin: int | None) -> None:
        moves = (self._group.recv, room, origin), (self._group.send, data, to)
        try:
            works = [
                move([self._torch.frombuffer(buffer, dtype=self._torch.uint8)], other, 0)
                for move, buffer, other in moves
                if other is not None
            ]
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise CheckpointError(f"lost touch with another rank: {error}") from error

    def before_shutdown(self, finish: Callable[[], object]) -> None:
        """Not needed: a Gloo group works for as long as it is held."""

    def largest(self, values: list[int], timeout_s: float | None = None) -> list[int]:
        result = self._torch.tensor(values, dtype=self._torch.int64, device="cpu")
        options = self._dist.AllreduceOptions()
        options.reduceOp = self._dist.ReduceOp.MAX
        if timeout_s is not None:
            options.timeout = timedelta(seconds=timeout_s)
        try:
            self._group.allreduce([result], options).wait()
        except RuntimeError as error:
            raise CheckpointError(f"lost touch with another rank: {error}") from error
        return list(result.tolist())

    def broadcast(self, text: str, root: int) -> str:
        data = list(text.encode(errors="replace")) if self.rank == root else []
        (size,) = self.largest([len(data)])
        return bytes(self.largest(data or [0] * size)).decode() if size else ""

    def has_ended(self) -> bool:
        return not self._dist.is_initialized()

    def close(self) -> None:
        self._dist.destroy_process_group(self._group)


@contextlib.contextmanager
def _explaining_a_long_wait() -> Iterator[None]:
    """Saving under `if rank == 0:` is a habit, and would hang here without a word."""
    hint = (
        "still waiting for the other ranks to make their Checkpointer or History; every rank "
        'must make one, unless it is given comm="self"'
    )
    timer = threading.Timer(_LONELY_S, say, [hint])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def ranks_for(comm: Any) -> Ranks:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(comm, mpi.Intracomm) and comm != mpi.COMM_NULL:
        return MpiRanks(comm) if comm.Get_size() > 1 else OneProcess()
    if isinstance(comm, str) and comm == "self":
        return OneProcess()
    if comm is not None:
        raise BadInputError(f'comm={comm!r}: pass an mpi4py communicator, "self" or None')
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return TorchRanks() if dist.get_world_size() > 1 else OneProcess()
    counts = [int(n) for name in _TASK_COUNTS if (n := os.environ.get(name, "")).isdecimal()]
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        counts.insert(0, mpi.COMM_WORLD.Get_size())
    if counts and counts[0] > 1:
        raise CheckpointError(
            f"this is one of {counts[0]} tasks, and comm is None; to checkpoint together, pass "
            "comm=MPI.COMM_WORLD or initialise torch.distributed first; if the tasks are "
            'independent, pass comm="self" and give each its own directory'
        )
    return OneProcess()
