"""Keep `optimizer.state` and the store in step: whatever is put into the one moves to the other."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from moorage.checkpoint.targets import is_dtensor
from moorage.errors import BadInputError
from moorage.offload.layout import MASTER, MOMENT, NAMES, SQUARE, Home, Kind, kind_of
from moorage.offload.shards import laid_out_like, local_of
from moorage.offload.store import Store
from moorage.offload.views import StateView, Stored

# A parameter, whether it has amsgrad, and its state as torch's AdamW has it.
Tenant = tuple[torch.Tensor, bool, Mapping[str, Any]]


class Entries(dict[str, Any]):
    """One parameter's state."""

    def __setitem__(self, name: str, value: Any) -> None:
        # Lightning moves every entry to a device and back, which would bring all into memory.
        old = self.get(name)
        if not (isinstance(old, StateView) and old.is_mirrored_by(value)):
            super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Tenancy:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.homes: dict[torch.Tensor, Home] = {}

    def house(self, tenants: Iterable[Tenant]) -> dict[torch.Tensor, Entries]:
        """New entries for those whose own are not in the store. If it raises, nothing has moved.

        They get new homes, since one's state may be a view of another's.
        """
        moving = [tenant for tenant in tenants if not self._is_housed(*tenant)]
        for parameter, _, entries in moving:
            _check(parameter, entries)
        homes = self.store.settle([_needs_of(p, amsgrad) for p, amsgrad, _ in moving])
        try:
            for (parameter, _, entries), home in zip(moving, homes, strict=True):
                sources = {MASTER: parameter, **entries} if entries else {}
                for name in home.kind.names:
                    if name in sources:
                        Stored(self.store, home, name).fill_from(local_of(sources[name], parameter))
        except BaseException:
            self.store.vacate(homes)
            raise
        old = [self.homes[parameter] for parameter, _, _ in moving if parameter in self.homes]
        housed = {}
        for (parameter, _, entries), home in zip(moving, homes, strict=True):
            self.homes[parameter] = home
            others = {name: value for name, value in entries.items() if name not in NAMES}
            housed[parameter] = Entries(
                others | {"step": step_of(entries)} | self._views(parameter)
            )
        self.store.vacate(old)
        return housed

    def evict_all_but(self, parameters: Iterable[torch.Tensor]) -> None:
        staying = set(parameters)
        self.store.vacate([self.homes.pop(p) for p in list(self.homes) if p not in staying])

    def rooms_for(self, amsgrads: Mapping[torch.Tensor, bool]) -> dict[torch.Tensor, Any]:
        """For a restore to fill: the state that is there, and new homes for the rest."""
        needs = {
            parameter: _needs_of(parameter, amsgrad) for parameter, amsgrad in amsgrads.items()
        }
        self.evict_all_but(
            p for p, h in self.homes.items() if p not in needs or h.shape == needs[p][1]
        )
        homeless = [parameter for parameter in needs if parameter not in self.homes]
        self.homes.update(
            zip(homeless, self.store.settle([needs[p] for p in homeless]), strict=True)
        )
        return {parameter: self._views(parameter) for parameter in needs}

    def _views(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        home = self.homes[parameter]
        with torch.inference_mode(False), torch.no_grad():
            return {
                name: laid_out_like(parameter, StateView(Stored(self.store, home, name)))
                for name in home.kind.names
            }

    def _is_housed(self, parameter: Any, amsgrad: bool, entries: Mapping[str, Any]) -> bool:
        home = self.homes.get(parameter)
        if (
            not home
            or "step" not in entries
            or (home.kind, home.shape) != _needs_of(parameter, amsgrad)
        ):
            return False
        for name in home.kind.names:
            view: Any = entries.get(name)
            view = view._local_tensor if is_dtensor(view) else view
            if not (isinstance(view, StateView) and view.shows(home, name)):
                return False
        return True


def step_of(entries: Mapping[str, Any]) -> torch.Tensor:
    return torch.scalar_tensor(float(entries.get("step", 0)), dtype=torch.float32, device="cpu")


def _needs_of(parameter: torch.Tensor, amsgrad: bool) -> tuple[Kind, torch.Size]:
    local = local_of(parameter, parameter)
    return kind_of(local, amsgrad=amsgrad), local.shape


def _check(parameter: torch.Tensor, entries: Mapping[str, Any]) -> None:
    for name in ("step", MOMENT, SQUARE) if entries else ():
        if name not in entries:
            raise BadInputError(f"a parameter's state has no {name!r}, so it is not AdamW's")
    for name in entries.keys() & NAMES:
        if (shape := getattr(entries[name], "shape", None)) != parameter.shape:
            raise BadInputError(
                f"a parameter has the shape {tuple(parameter.shape)}, but its {name} has "
                f"{shape and tuple(shape)}; give the optimizer its parameters in the same order"
            )
