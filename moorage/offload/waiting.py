"""Keep a restored state on disk until the framework has made the optimizer that it is for."""

from typing import Any

import torch

from moorage.checkpoint.optimizers import offloaded_within
from moorage.offload import site
from moorage.offload.layout import MOMENT, Kind
from moorage.offload.settings import checked
from moorage.offload.store import Store
from moorage.offload.views import StateView, Stored

_CACHE = "32M"
_KIND = Kind(torch.device("cpu"), torch.float32, (MOMENT,))


class WaitingRoom:
    """Its space goes back with its last tensor."""

    def __init__(self, checkpoint_folder: str) -> None:
        self._store = Store(checked([*site.default_paths(), checkpoint_folder], _CACHE, None))

    def tensor(self, shape: tuple[int, ...]) -> StateView:
        (home,) = self._store.settle([(_KIND, torch.Size(shape))])
        return StateView(Stored(self._store, home, MOMENT))


def bring_into_memory(optimizer: Any) -> None:
    """For a job that has gone back to an ordinary optimizer, which has kept what it was given."""
    for entries in () if offloaded_within(optimizer) else optimizer.state.values():
        for name, value in entries.items():
            if isinstance(value, StateView):
                entries[name] = value.cpu_copy()
