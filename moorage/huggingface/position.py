"""The place in an epoch's data.

The Trainer's own skipping reads no data, but starts from other generators than the epoch did, and
accelerate fetches one batch ahead. So the last step's batches are fetched again, as they were.
"""

from collections.abc import Callable
from typing import Any

from moorage.frameworks.generators import States, all_states, host_states, set_states
from moorage.frameworks.training import check_same_epochs

Method = Callable[..., Any]

# In place of a path: the Trainer skips batches only if it has one.
_OURS = "<moorage>"


class Position:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._epoch = self._batches = self._taken = 0
        # The generators as the epoch began, and before the last fetch, which took `_last_count`.
        self._start: States = {}
        self._last: States = {}
        self._last_count = 0
        self._resumed: dict[str, Any] | None = None
        # False once the data has run out, and until a resume of the Trainer's own is complete.
        self.is_known = True

    def state(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "batches": self._epoch_length(),
            "taken": self._taken,
            "start": self._start,
            "last": self._last,
            "last_count": self._last_count,
            "now": all_states(self._loaders(), self._trainer.args.device),
        }

    def load(self, state: dict[str, Any]) -> int:
        """Returns the epoch to start with."""
        self._resumed = state
        return int(state["epoch"])

    def run_epoch(self, run: Method, **arguments: Any) -> None:
        self._epoch, self._batches = arguments["epoch"], arguments["steps_in_epoch"]
        self._taken = self._last_count = 0
        if resumed := self._resumed:
            if self._trainer.args.ignore_data_skip:
                resumed["taken"] = resumed["last_count"] = 0
            if resumed["taken"]:
                check_same_epochs(resumed["batches"], self._epoch_length())
            self._taken, self._last_count = resumed["taken"], resumed["last_count"]
            self._last = resumed["last"]
            self.set_generators(resumed["start"])
            arguments["resume_from_checkpoint"] = _OURS
            arguments["steps_trained_in_current_epoch"] = self._taken
        elif self._epoch == arguments["epochs_trained"]:
            self._taken = arguments["steps_trained_in_current_epoch"]
        self.is_known = bool(resumed) or not self._taken
        self._start = host_states(self._loaders())
        run(**arguments)
        if self._taken >= self._epoch_length():
            self._epoch, self._taken, self._last_count = self._epoch + 1, 0, 0
            self._start = host_states(self._loaders())

    def skip(self, skip: Method, loader: Any, count: int) -> Any:
        return skip(loader, count - self._refetched() if self._resumed else count)

    def load_trainers_generators(self, load: Method, path: str) -> None:
        if path != _OURS:
            load(path)
            if not self._taken:
                self._start = host_states(self._loaders())

    def catch_up(self, batches: Any) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed:
            for left in range(self._refetched(), 0, -1):
                if left == self._last_count:
                    self.set_generators(self._last)
                next(batches, None)
            self.set_generators(resumed["now"])

    def fetch(self, fetch: Method, *args: Any) -> Any:
        before = host_states(self._loaders())
        fetched = fetch(*args)
        count = len(fetched[0])
        self.is_known = count > 0
        if count:
            self._last, self._last_count = before, count
            self._taken += count
        return fetched

    def set_generators(self, states: States) -> None:
        set_states(states, self._loaders(), self._trainer.args.device)

    def _refetched(self) -> int:
        """The last step's batches, and one before them on which the sampler shuffles."""
        return min(self._taken, self._last_count + 1)

    def _epoch_length(self) -> float:
        try:
            len(self._loaders()[0])
        except TypeError:
            return float("inf")
        return self._batches

    def _loaders(self) -> list[Any]:
        return [self._trainer.callback_handler.train_dataloader]
