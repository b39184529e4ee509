"""What `self.log` has gathered: schedulers and callbacks read it, and Lightning omits it."""

from collections.abc import Callable
from typing import Any

import torch

_SUMS = ("value", "cumulated_batch_size")


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        # Restored sums wait here, since Lightning makes their holder at the next `self.log`.
        self._waiting: dict[str, dict[str, torch.Tensor]] = {}

    def state(self) -> dict[str, Any]:
        sums = {
            key: {name: getattr(result, name) for name in _SUMS if hasattr(result, name)}
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        latest = self._trainer._logger_connector._callback_metrics
        return {"latest": dict(latest), "sums": self._waiting | sums}

    def load(self, state: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        self._trainer._logger_connector._callback_metrics.update(
            (name, value.to(device) if isinstance(value, torch.Tensor) else value)
            for name, value in state["latest"].items()
        )
        self._waiting = state["sums"]

    def start_epoch(self) -> None:
        self._waiting = {}

    def update(self, update: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
        for name, total in self._waiting.pop(key, {}).items():
            setattr(self._results[key], name, total.to(value.device))
        update(key, value, batch_size)
