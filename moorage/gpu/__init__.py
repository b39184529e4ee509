"""Lets jobs that share a GPU share its memory over time. docs/gpus.md is the manual."""

import os
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType

from moorage.errors import BadInputError, LeaseError
from moorage.gpu.holder import Holder
from moorage.protocol.gpu import SOCKET_VARIABLE
from moorage.units import parse_size_bytes

__all__ = ["LeaseError", "lease"]

_holder: Holder | None = None
_making = threading.Lock()


def lease(
    *, peak: int | str | None = None, latency: float | None = None
) -> AbstractContextManager[None]:
    """Put one training step, or the answer to one request, in `with moorage.gpu.lease():`.

    Inside it the process may use more of its GPU than the job's --gpu-mem, and entering waits until
    that memory is free. How much a step takes is measured. Outside such a job it does nothing.

    `peak` is the most that the process's tensors ever take, as bytes or "12G", for steps that
    differ in size. `latency` is the seconds that an inference job can bear for a request, where
    that is more than the site's budget.
    """
    peak_bytes = parse_size_bytes(peak) if isinstance(peak, str) else peak
    if peak_bytes is not None and not (isinstance(peak_bytes, int) and 0 < peak_bytes < 1 << 50):
        raise BadInputError(f'peak={peak!r}: not a size; write "12G", or a count of bytes')
    if latency is not None and not (isinstance(latency, int | float) and 0 < latency < 1e9):
        raise BadInputError(f"latency={latency!r}: not a time; write seconds, as in 0.05")
    holder = _holder or _make_holder()
    return _Step(holder, peak_bytes or 0, latency) if holder else nullcontext()


class _Step(AbstractContextManager[None]):
    """It may be kept and entered again, by any thread."""

    def __init__(self, holder: Holder, peak_bytes: int, latency_s: float | None) -> None:
        self._holder, self._peak_bytes, self._latency_s = holder, peak_bytes, latency_s

    def __enter__(self) -> None:
        self._holder.enter(time.monotonic(), self._peak_bytes, self._latency_s)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._holder.exit(error)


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
