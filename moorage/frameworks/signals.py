"""Note signals, so that all ranks can act on them between two steps.

A framework's own handlers save, or join a collective, wherever the signal finds them.
"""

import signal
import threading
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist


class Signals:
    def __init__(self, numbers: list[int]) -> None:
        self._numbers = numbers
        self._seen: set[int] = set()
        self._earlier: dict[int, Any] = {}
        self._group: Any = None
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._note)

    def take(self) -> set[int]:
        """The signals that any rank has had since the last call. All ranks must call it."""
        seen = [number in self._seen for number in self._numbers]
        if self._group is not None:
            votes = torch.tensor(seen, dtype=torch.int64, device="cpu")
            dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
            seen = votes.tolist()
        taken = {number for number, vote in zip(self._numbers, seen, strict=True) if vote}
        self._seen -= taken
        return taken

    def close(self) -> None:
        for number, handler in self._earlier.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._seen.add(number)
        if callable(handler := self._earlier.get(number)):
            handler(number, frame)
