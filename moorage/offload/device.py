"""An accelerator, as the scheduler needs it."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from moorage.checkpoint.capture.cuda import pin
from moorage.offload.work import Pair


class Device(Protocol):
    """Calls return when their work is done. Those of different threads overlap."""

    def follow_job(self) -> None:
        """In the job's thread: wait for the work that it has queued."""

    def free_bytes(self) -> int: ...

    def pin(self, memory: torch.Tensor) -> None:
        """Ready host memory for the link. It may be named again and again."""

    def upload(self, pairs: Iterable[Pair]) -> None: ...

    def download(self, pairs: Iterable[Pair]) -> None: ...

    def computing(self, elements: int) -> contextlib.AbstractContextManager[None]:
        """Goes round the operations that update this many."""

    def root(self, squares: torch.Tensor, *, out: torch.Tensor) -> object: ...

    def close(self) -> None: ...


def device_at(place: torch.device) -> Device | None:
    """None for the host."""
    return Cuda(place) if place.type == "cuda" else None


class Cuda:
    """Each thread has a stream of its own."""

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._own = threading.local()
        self._pinned: dict[int, tuple[torch.Tensor, Callable[[], None]]] = {}

    def follow_job(self) -> None:
        torch.cuda.current_stream(self._place).synchronize()

    def free_bytes(self) -> int:
        """With what the backward pass has left in torch's cache, and within --gpu-mem."""
        cuda, place = torch.cuda, self._place
        free, total = cuda.mem_get_info(place)
        fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1)(place)
        most = min(free + cuda.memory_reserved(place), int(fraction * total))
        return int(most - cuda.memory_allocated(place))

    def pin(self, memory: torch.Tensor) -> None:
        if (address := memory.data_ptr()) not in self._pinned:
            with self._on_own_stream():
                self._pinned[address] = memory, pin(address, memory.nbytes, self._place)

    def upload(self, pairs: Iterable[Pair]) -> None:
        with self._on_own_stream():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    download = upload

    def computing(self, elements: int) -> contextlib.AbstractContextManager[None]:
        return self._on_own_stream()

    def root(self, squares: torch.Tensor, *, out: torch.Tensor) -> object:
        return torch.sqrt(squares, out=out)

    def close(self) -> None:
        while self._pinned:
            _, (_, unpin) = self._pinned.popitem()
            unpin()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        # A new thread is on device 0, and would make a context there.
        with torch.cuda.device(self._place):
            if not hasattr(self._own, "stream"):
                self._own.stream = torch.cuda.Stream(self._place)  # type: ignore[no-untyped-call]
            stream: Any = self._own.stream
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                # Not by spinning, which would take a core from the CPU's updates.
                done: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                done.record(stream)
                done.synchronize()
