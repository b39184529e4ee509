"""Lets jobs that share a GPU share its memory over time. docs/gpus.md is the manual."""

import asyncio
import os
import threading
import time
from contextvars import ContextVar
from types import TracebackType

from moorage.errors import BadInputError, LeaseError
from moorage.gpu.holder import Holder, Step
from moorage.protocol.gpu import SOCKET_VARIABLE
from moorage.units import parse_size_bytes

__all__ = ["LeaseError", "lease"]

_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.02

_holder: Holder | None = None
_making = threading.Lock()
# This thread's or task's open `with` blocks. None stands for one that is no step of its own.
_blocks: ContextVar[tuple[Step | None, ...]] = ContextVar("moorage_leases", default=())


def lease(*, peak: int | str | None = None, latency: float | None = None) -> "_Lease":
    """Put one training step, or the answer to one request, in `with moorage.gpu.lease():`.

    Inside it the process may use more of its GPU than the job's --gpu-mem, and entering waits until
    that memory is free. How much a step takes is measured. Outside such a job it does nothing.
    Coroutines that overlap use `async with`.

    `peak` is the most that the process's tensors ever take, as bytes or "12G", for steps that
    differ in size. `latency` is the seconds that an inference job can bear for a request, where
    that is more than the site's budget.
    """
    peak_bytes = parse_size_bytes(peak) if isinstance(peak, str) else peak
    if peak_bytes is not None and not (isinstance(peak_bytes, int) and 0 < peak_bytes < 1 << 50):
        raise BadInputError(f'peak={peak!r}: not a size; write "12G", or a count of bytes')
    if latency is not None and not (isinstance(latency, int | float) and 0 < latency < 1e9):
        raise BadInputError(f"latency={latency!r}: not a time; write seconds, as in 0.05")
    return _Lease(peak_bytes or 0, latency)


class _Lease:
    """It may be kept and entered again, by any thread, task or forked child."""

    def __init__(self, peak_bytes: int, latency_s: float | None) -> None:
        self._peak_bytes, self._latency_s = peak_bytes, latency_s

    def __enter__(self) -> None:
        holder, step = self._next_step()
        if holder and step:
            if any(other.thread == step.thread for other in tuple(holder.open)):
                raise LeaseError("coroutines that overlap need `async with moorage.gpu.lease()`")
            holder.enter(step)
        _blocks.set((*_blocks.get(), step))

    async def __aenter__(self) -> None:
        holder, step = self._next_step()
        if holder and step:
            # Not in an executor, which would go on to enter after a cancellation.
            with holder.waiting(step):
                pause_s = _FIRST_POLL_S
                while not holder.try_enter(step):
                    await asyncio.sleep(pause_s)
                    pause_s = min(1.2 * pause_s, _LONGEST_POLL_S)
        _blocks.set((*_blocks.get(), step))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        *outer, step = _blocks.get() or (_oldest_step(),)
        _blocks.set(tuple(outer))
        if _holder and step and step in _holder.open:
            _holder.exit(step, error)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, trace)

    def _next_step(self) -> tuple[Holder | None, Step | None]:
        asked_at, holder = time.monotonic(), _holder or _make_holder()
        if holder is None:
            return None, None
        holder.budget_s = self._latency_s or holder.budget_s
        is_nested = any(step in holder.open for step in _blocks.get())
        return holder, None if is_nested else Step(
            asked_at, threading.get_ident(), self._peak_bytes
        )


def _oldest_step() -> Step | None:
    """For a generator that is closed by another thread than the one that began it."""
    return min(tuple(_holder.open), key=lambda s: s.began_at, default=None) if _holder else None


def _make_holder() -> Holder | None:
    global _holder
    if path := os.environ.get(SOCKET_VARIABLE):
        with _making:
            _holder = _holder or Holder(path)
    return _holder


def _forget() -> None:
    global _holder, _making
    _holder, _making = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
