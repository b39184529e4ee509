"""The place in an epoch's data. Lightning itself would start the epoch's batches over.

A loader without state is run again up to that place. The generators are first put back as they
were at each moment that shaped what is still to come, so it shuffles as it did.
"""

from collections.abc import Callable
from typing import Any

from moorage.frameworks.generators import States, all_states, host_states, set_states
from moorage.frameworks.training import check_same_epochs


class Position:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._val_loop = trainer.fit_loop.epoch_loop.val_loop
        self._start: dict[str, Any] = {}
        # By what it shaped: how many batches had been taken before a fetch, and the generators.
        self._marks: dict[str, tuple[int, States]] = {}
        # Batches that Lightning counts but never fetched, after a start from a ckpt_path.
        self._unfetched = 0

    def before_first_iter(self, load_states: Callable[[], None]) -> None:
        """Lightning starts new loaders as it sets them up, before the epoch's hooks."""
        load_states()
        self._start = self._starting_point()

    def start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        combined = self._loop._combined_loader
        point, iterator = self._starting_point(), combined._iterator
        start(fetcher)
        if combined._iterator is not iterator:
            self._start = point
        self._marks = {}
        self._unfetched = self._loop.epoch_loop.batch_progress.current.ready

    def advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        mark = self._taken(), host_states(self._loaders())
        running = self._loop._combined_loader._iterator
        before = list(running.iterators)
        advance(fetcher)
        # A sampler shuffles at its first fetch, and the last one may have fetched ahead.
        self._marks.setdefault("first", mark)
        self._marks["last"] = mark
        for index, (old, new) in enumerate(zip(before, running.iterators, strict=False)):
            if old is not new:
                self._marks[f"cycle of loader {index}"] = mark

    def state(self) -> dict[str, Any]:
        return {
            "batches": self._loop.max_batches,
            "taken": self._taken(),
            "unfetched": self._unfetched,
            "start": self._start,
            "marks": self._marks,
            "now": all_states(self._loaders(), self._trainer.strategy.root_device),
            "reloaded_in": self._loop._last_train_dl_reload_epoch,
            "val_workers": _workers(self._val_loop),
        }

    def prepare(self, state: dict[str, Any]) -> None:
        """Make the loaders. Persistent workers draw a seed only once, so have that done now."""
        self._loop.setup_data()
        if state["val_workers"]:
            self._trainer.validating = True
            self._val_loop.setup_data()
            self._trainer.training = True
            for loader, ran in zip(_flat(self._val_loop), state["val_workers"], strict=False):
                if ran:
                    iter(loader)

    def load_between_epochs(self, state: dict[str, Any], loader_states: list[Any]) -> None:
        if (combined := self._loop._combined_loader) is not None:
            combined._load_state_dicts(loader_states)
        self._set(state["now"])

    def load(
        self, state: dict[str, Any], loader_states: list[Any], say: Callable[[str], None]
    ) -> None:
        loop, taken = self._loop, state["taken"]
        combined, fetcher = loop._combined_loader, loop._data_fetcher
        check_same_epochs(state["batches"], loop.max_batches)
        loop._last_train_dl_reload_epoch = state["reloaded_in"]
        self._start, self._marks, self._unfetched = state["start"], state["marks"], 0
        has_state = len(loader_states) == len(combined.flattened)
        if not any(self._start["workers"]):
            combined.reset()
        if has_state:
            combined._load_state_dicts(loader_states)
        self._set(self._start["generators"])
        iter(fetcher)
        if has_state:
            fetcher.fetched += taken
        elif taken:
            say(f"reading past the {taken} batches of this epoch that are done")
            self._replay(fetcher, taken)
        self._unfetched = state["unfetched"]
        fetcher.fetched += self._unfetched
        self._set(state["now"])

    def _replay(self, fetcher: Any, taken: int) -> None:
        marks = dict(self._marks.values())
        # For a training_step that takes dataloader_iter, the fetcher hands out an iterator.
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        for index in range(taken):
            if index in marks:
                self._set(marks[index])
            if next(batches, None) is None:
                check_same_epochs(taken, index)

    def _taken(self) -> int:
        fetcher = self._loop._data_fetcher
        return int(fetcher.fetched - len(getattr(fetcher, "batches", ())) - self._unfetched)

    def _starting_point(self) -> dict[str, Any]:
        return {"generators": host_states(self._loaders()), "workers": _workers(self._loop)}

    def _loaders(self) -> list[Any]:
        return [*_flat(self._loop), *_flat(self._val_loop)]

    def _set(self, states: States) -> None:
        set_states(states, self._loaders(), self._trainer.strategy.root_device)


def _flat(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _workers(loop: Any) -> list[bool]:
    """For each of a loop's loaders, whether it has persistent workers running."""
    return [
        bool(getattr(loader, "persistent_workers", False))
        and getattr(loader, "_iterator", None) is not None
        for loader in _flat(loop)
    ]
