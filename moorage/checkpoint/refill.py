"""Put a checkpoint back into a live state, in place, once all of it is known to fit."""

import functools
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from moorage.checkpoint.providers import (
    block_for,
    built_in_provider_for,
    needs_target,
    users_provider_for,
)
from moorage.checkpoint.providers.contract import Block, Provider
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.values import MAPPINGS
from moorage.checkpoint.reader import ShardReader
from moorage.checkpoint.snapshot import Path, show
from moorage.errors import CheckpointError

# Changes what it can in place, and returns the value that belongs in the parent.
Step = Callable[[], Any]

_ABSENT = object()


def plan_refill(state: object, reader: ShardReader) -> Step:
    """Raises on a mismatch, having changed nothing."""
    return _Planner(reader).plan(state, reader.tree, ())


def object_provider_for(value: object) -> Provider | None:
    found = built_in_provider_for(value)
    return users_provider_for(value) or (found if found and needs_target(found.name) else None)


def _misfit(path: Path, fault: str) -> CheckpointError:
    return CheckpointError(f"cannot restore {show(path)}: {fault}")


def _kind(node: Any) -> str:
    return str(node["provider"]) if isinstance(node, dict) else type(node).__name__


def _is_live(value: object) -> bool:
    """Whether it holds something that the job expects to have filled, and not replaced."""
    if block_for(value) or object_provider_for(value):
        return True
    if isinstance(value, dict):
        return any(map(_is_live, value.values()))
    return isinstance(value, list | tuple) and any(map(_is_live, value))


def _holds_object(node: Any) -> bool:
    if isinstance(node, dict):
        return needs_target(node["provider"]) or _holds_object(node.get("items"))
    return isinstance(node, list) and any(map(_holds_object, node))


class _Planner:
    def __init__(self, reader: ShardReader) -> None:
        self._reader = reader
        self._new_arrays: dict[int, Any] = {}
        # Holds each target too, so that no address is seen twice by chance.
        self._claims: dict[object, tuple[Any, Path, Any]] = {}

    def plan(self, target: Any, node: Any, path: Path) -> Step:
        try:
            return self._plan(target, node, path)
        except UnsupportedError as error:
            raise _misfit(path, str(error)) from None

    def _plan(self, target: Any, node: Any, path: Path) -> Step:
        kind = _kind(node)
        if provider := block_for(target):
            self._check_array(provider, target, node, path)
            if not provider.can_be_written():
                raise _misfit(path, "it is read-only, or a broadcast view")
            self._claim_array(provider, target, node, path)
            return functools.partial(self._fill_array, provider, target, node)
        owner = object_provider_for(target)
        if owner or isinstance(target, dict | list | set | deque | bytearray):
            self._claim(id(target), target, node, path)
        if owner and kind == owner.name:
            if _is_a(target, "torch.nn", "Module"):
                self._check_module(target, node["state"], path)
            if _is_a(target, "torch.optim", "Optimizer"):
                self._check_optimizer(target, node["state"], path)
            return functools.partial(self._fill_object, owner, target, node, path)
        if not owner and isinstance(target, dict) and kind in MAPPINGS:
            return self._plan_dict(target, node, path)
        if not owner and isinstance(target, list | tuple) and kind in ("list", "tuple"):
            return self._plan_sequence(target, node, path)
        if not path or _is_live(target):
            raise _misfit(path, f"it is a {type(target).__name__}, but a {kind} was saved")
        if _holds_object(node):
            raise _misfit(path, "an object was saved here, and the state has none to load it into")
        value = self._reader.value(node, self._new_arrays)
        if isinstance(target, set | deque | bytearray) and isinstance(value, type(target)):
            return functools.partial(_replace_members, target, value)
        return lambda: value

    def _claim(self, identity: object, target: Any, node: Any, path: Path) -> None:
        """After `old = new = zeros(n)`, filling the second would silently overwrite the first."""
        first, first_path, _ = self._claims.setdefault(identity, (node, path, target))
        if first is not node and not self._reader.are_equal(first, node):
            raise _misfit(
                path,
                f"it is the same object as {show(first_path)}, but the two were saved with "
                "different values; start with a copy",
            )

    def _claim_array(self, provider: Block, target: Any, node: Any, path: Path) -> None:
        if provider.size_bytes:
            self._claim(provider.memory_identity(), target, node, path)

    def _check_array(self, provider: Block, target: Any, node: Any, path: Path) -> None:
        if _kind(node) != provider.saved_kind:
            raise _misfit(path, f"it is a {provider.saved_kind}, but a {_kind(node)} was saved")
        saved = self._reader.entry(node["array"])
        dtype, shape = provider.saved_dtype, list(provider.shape)
        if shape != saved.shape:
            raise _misfit(path, f"its shape is {tuple(shape)}, but {tuple(saved.shape)} was saved")
        if dtype != saved.dtype:
            raise _misfit(path, f"its dtype is {dtype}, but {saved.dtype} was saved")

    def _fill_array(self, provider: Block, target: Any, node: Any) -> Any:
        provider.write(0, self._reader._bytes(self._reader.entry(node["array"])).data)
        return target

    def _check_module(self, module: Any, node: Any, path: Path) -> None:
        """load_state_dict would cast dtypes silently, and stop half-way at a wrong shape."""
        if _kind(node) not in MAPPINGS:
            return
        saved = self._members(node)
        current = module.state_dict()
        for key in saved.keys() - current.keys():
            raise _misfit((*path, key), "it was saved, but the module has no such key")
        # Buffers are left to the module, since some resize theirs on loading.
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for key, value in current.items():
            if key not in saved:
                raise _misfit((*path, key), "the checkpoint has no such key")
            if not hasattr(value, "materialize") and (provider := block_for(value)):
                if key in parameters:
                    self._check_array(provider, value, saved[key], (*path, key))
                self._claim_array(provider, value, saved[key], (*path, key))

    def _check_optimizer(self, optimizer: Any, node: Any, path: Path) -> None:
        groups = self._members(node).get("param_groups") if _kind(node) in MAPPINGS else None
        if groups is None:
            return
        saved = [len(group["params"]) for group in self._reader.value(groups)]
        current = [len(group["params"]) for group in optimizer.param_groups]
        if saved != current:
            raise _misfit(path, f"its groups have {current} parameters, but {saved} were saved")

    def _members(self, node: Any) -> dict[Any, Any]:
        return {self._reader.value(key): item for key, item in node["items"]}

    def _fill_object(self, owner: Provider, target: Any, node: Any, path: Path) -> Any:
        try:
            return owner.put(target, self._reader.value(node["state"]))
        except Exception as error:
            raise _misfit(path, f"{type(error).__name__}: {error}") from error

    def _plan_dict(self, target: dict[Any, Any], node: Any, path: Path) -> Step:
        saved = self._members(node)
        for key, value in target.items():
            # Deeper down, a plain entry may be one that the run had since removed.
            if key not in saved and (not path or _is_live(value)):
                raise _misfit((*path, key), "the checkpoint has no such key")
        steps = {
            key: self.plan(target.get(key, _ABSENT), item, (*path, key))
            for key, item in saved.items()
        }

        def fill() -> Any:
            values = {key: step() for key, step in steps.items()}
            target.clear()
            for key, value in values.items():
                target[key] = value
            return target

        return fill

    def _plan_sequence(self, target: Any, node: Any, path: Path) -> Step:
        items = node if isinstance(node, list) else node["items"]
        if _is_live(target[len(items) :]):
            raise _misfit(path, f"it has {len(target)} items, but {len(items)} were saved")
        steps = [
            self.plan(target[index] if index < len(target) else _ABSENT, item, (*path, index))
            for index, item in enumerate(items)
        ]

        def fill() -> Any:
            values = [step() for step in steps]
            if isinstance(target, list):
                target[:] = values
                return target
            if len(getattr(target, "_fields", ())) == len(values) > 0:
                return target._make(values)
            return values if isinstance(node, list) else tuple(values)

        return fill


def _is_a(value: object, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _replace_members(target: Any, value: Any) -> Any:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(value)
    return target
