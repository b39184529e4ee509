"""Check a saved optimizer against a live one, and show a restore where each tensor goes."""

from typing import TYPE_CHECKING, Any

from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.values import MAPPINGS
from moorage.checkpoint.rebuild import holds, kind_of
from moorage.checkpoint.resize import differs
from moorage.checkpoint.snapshot import Path
from moorage.checkpoint.targets import StateOf

if TYPE_CHECKING:
    from moorage.checkpoint.refill import Refill

# In torch's own optimizers these have their parameter's shape.
_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"}


def _offloaded_within(optimizer: Any) -> Any:
    """The optimizer if it is offloaded, or the one that a framework has wrapped in it, or None."""
    while optimizer is not None and not hasattr(type(optimizer), "__moorage_rooms__"):
        optimizer = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return optimizer


class OptimizerTemplate:
    def __init__(self, refill: "Refill", optimizer: Any, path: Path) -> None:
        self._refill, self._optimizer, self._path = refill, optimizer, path
        self._offloaded = _offloaded_within(optimizer)
        self._is_known = self._offloaded or type(optimizer).__module__.startswith("torch.optim.")

    def for_saved(self, node: Any) -> Any:
        """Its state as it is, and a stand-in for each tensor that it has not made yet."""
        # An offloaded one has no state to show after a failed step, when it most needs restoring.
        saved, template = (
            self._members(node),
            {} if self._offloaded else self._optimizer.state_dict(),
        )
        if "param_groups" not in saved or differs(saved["param_groups"]):
            return template
        parameters = self._parameters_by_index(saved["param_groups"])
        if kind_of(saved.get("state")) not in MAPPINGS:
            return template
        entries = {
            index: self._members(item)
            for index, item in self._members(saved["state"]).items()
            if index in parameters and kind_of(item) in MAPPINGS
        }
        for index, members in entries.items() if self._is_known else ():
            self._check_moments(parameters[index], members, (*self._path, "state", index))
        states = self._rooms(parameters, entries) or dict(template.get("state", {}))
        for index, members in entries.items():
            states[index] = {
                name: StateOf(parameters[index])
                for name, member in members.items()
                if kind_of(member) == "tensor" and name != "step"
            } | {k: v for k, v in states.get(index, {}).items() if v is not None}
        return {**template, "state": states}

    def _members(self, node: Any) -> dict[Any, Any]:
        return self._refill.members(node, (), self._path)

    def _parameters_by_index(self, saved_groups: list[Any]) -> dict[Any, Any]:
        live_groups = self._optimizer.param_groups
        groups = [self._members(group)["params"] for group in saved_groups]
        if holds(groups, differs):
            raise self._refill.differing()
        counts = [len(group) for group in groups]
        current = [len(group["params"]) for group in live_groups]
        if counts != current:
            raise UnsupportedError(f"its groups have {current} parameters, but {counts} were saved")
        if self._is_known:
            self._check_kind(saved_groups)
        return {
            index: parameter
            for indices, group in zip(groups, live_groups, strict=True)
            for index, parameter in zip(indices, group["params"], strict=True)
        }

    def _rooms(self, parameters: dict[Any, Any], entries: dict[Any, Any]) -> dict[Any, Any]:
        """Tensors on the optimizer's paths. State that was saved narrower goes through memory."""
        if not self._offloaded:
            return {}
        rooms = self._offloaded.__moorage_rooms__({parameters[i]: e for i, e in entries.items()})
        return {
            index: {
                name: room
                for name, room in rooms[parameters[index]].items()
                if kind_of(members.get(name)) == "tensor" and self._dtype(members[name]) == "F32"
            }
            for index, members in entries.items()
        }

    def _dtype(self, node: Any) -> str:
        return self._refill.source.array(node, self._refill.rank).piece.dtype

    def _check_kind(self, groups: list[Any]) -> None:
        """Flags come and go with torch's releases, but an optimizer's numbers stay."""
        optimizer = self._optimizer
        numbers = {k for k, v in optimizer.defaults.items() if type(v) in (int, float, tuple)}
        for group, live in zip(groups, optimizer.param_groups, strict=True):
            if missing := (numbers & live.keys()) - self._members(group).keys():
                raise UnsupportedError(
                    f"it is a {type(optimizer).__name__}, but what was saved has no "
                    f"{min(missing)!r}, so it was another kind of optimizer"
                )

    def _check_moments(self, parameter: Any, members: dict[Any, Any], path: Path) -> None:
        for name in members.keys() & _MOMENTS:
            shape = self._refill.saved_shape(members[name], path)
            if shape not in (None, parameter.shape):
                raise self._refill.fault(
                    (*path, name),
                    f"its parameter has the shape {tuple(parameter.shape)}, but {shape} was saved; "
                    "give the optimizer its parameters in the same order",
                )
