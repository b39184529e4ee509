"""Keep a restored state on disk until the framework has made the optimizer that it is for."""

import torch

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
