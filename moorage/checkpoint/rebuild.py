"""Make new values from the nodes of a checkpoint's tree."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from moorage.checkpoint.boxes import Box
from moorage.checkpoint.catalog import Saved
from moorage.checkpoint.providers import array_from_bytes, needs_target, provider_named
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.values import COLLECTIONS, MAPPINGS, VALUE_PROVIDERS
from moorage.checkpoint.snapshot import Path, show
from moorage.checkpoint.source import Source
from moorage.errors import CheckpointError

# Gives a value, once the checkpoint's bytes have been moved.
Step = Callable[[], Any]

ARRAYS = ("ndarray", "tensor")
_FROM_ARRAY: dict[str, Callable[[Any], Any]] = {
    "bytes": lambda array: array.tobytes(),
    "bytearray": lambda array: bytearray(array.tobytes()),
    "numpy.scalar": lambda array: array[()],
}


def kind_of(node: Any) -> str:
    return str(node["provider"]) if isinstance(node, dict) else type(node).__name__


def holds(node: Any, test: Callable[[dict[str, Any]], bool]) -> bool:
    """Whether the test is true of the node, or of any within it."""
    if isinstance(node, dict):
        return test(node) or holds(node.get("items"), test) or holds(node.get("state"), test)
    return isinstance(node, list) and any(
        holds(item, test) for item in node if isinstance(item, dict | list)
    )


def mapping_of(node: Any, items: dict[Any, Any], metadata: Step | None) -> Any:
    mapping = MAPPINGS[node["provider"]](items)
    if metadata and node["provider"] == "OrderedDict":
        mapping._metadata = metadata()
    return mapping


class Rebuilder:
    """As `load` does it: arrays whole, and an object as its state unless it can be made anew."""

    verb = "load"

    def __init__(self, source: Source, rank: int = 0, *, at_once: bool = False) -> None:
        self.source, self.rank = source, rank
        self._memory = source.transfer.at_once if at_once else source.transfer.new
        self._made: dict[object, Any] = {}

    def fault(self, path: Path, fault: str | Exception) -> CheckpointError:
        if isinstance(fault, CheckpointError) and not isinstance(fault, UnsupportedError):
            return fault
        if not isinstance(fault, str | UnsupportedError):
            fault = f"{type(fault).__name__}: {fault}"
        return CheckpointError(f"cannot {self.verb} {show(path)}: {fault}")

    def guarded(self, path: Path, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            if (fault := self.fault(path, error)) is error:
                raise
            raise fault from error

    def new(self, node: Any, path: Path) -> Step:
        if not isinstance(node, dict | list):
            return lambda: node
        return functools.partial(self.guarded, path, self.guarded(path, self._new, node, path))

    def _new(self, node: Any, path: Path) -> Step:
        if isinstance(node, list):
            if not any(isinstance(item, dict | list) for item in node):
                return node.copy
            steps = [self.new(item, (*path, index)) for index, item in enumerate(node)]
            return lambda: [step() for step in steps]
        kind = node["provider"]
        if kind in ARRAYS:
            return self.new_array(node, path)
        if kind in _FROM_ARRAY:
            array = self.stored(node)
            return lambda: _FROM_ARRAY[kind](array)
        if "state" in node:
            return self.new_object(node, path)
        if kind in VALUE_PROVIDERS:
            value = VALUE_PROVIDERS[kind].from_text(node["text"])
            return lambda: value
        if kind in MAPPINGS:
            pairs = [
                (self.new(key, path), self.new(item, (*path, _label(key))))
                for key, item in node["items"]
            ]
            metadata = self.new(node["metadata"], path) if "metadata" in node else None
            return lambda: mapping_of(node, {_key(key()): item() for key, item in pairs}, metadata)
        if kind not in COLLECTIONS:
            raise UnsupportedError(f"it needs the provider {kind!r}; upgrade Moorage")
        items = self.new(node["items"], path)
        if kind == "deque":
            return lambda: deque(items(), node["maxlen"])
        if kind == "tuple":
            return lambda: tuple(items())
        return lambda: COLLECTIONS[kind](map(_key, items()))

    def new_object(self, node: Any, path: Path) -> Step:
        state, provider = self.new(node["state"], path), provider_named(node["provider"])
        if provider is None or needs_target(provider.name):
            return state
        return lambda: provider.put(None, state())

    def new_array(self, node: Any, path: Path) -> Step:
        array = self.stored(node)
        return lambda: array

    def stored(self, node: Any) -> Any:
        return self.whole(self.source.array(node, self.rank))

    def whole(self, saved: Saved) -> Any:
        """Asked for by each of many ranks, an array that they share is looked up once."""
        if saved.piece.placement == "rank":
            return self.part(saved, saved.whole)
        key = saved.name, saved.stored, saved.piece.dtype, saved.whole
        if key not in self._made:
            self._made[key] = self.part(saved, saved.whole)
        return self._made[key]

    def part(self, saved: Saved, box: Box) -> Any:
        """A new array, not filled yet. What was saved as one array comes back as one."""
        cover, piece = self.source.catalog.cover(saved, box), saved.piece
        key = cover.identity() if cover.parts else object()
        if key not in self._made:
            data = self._memory(cover)
            self._made[key] = array_from_bytes(piece.provider, data, piece.dtype, [*box.shape])
        return self._made[key]


def _label(key: Any) -> object:
    return ... if isinstance(key, dict) else key


def _key(value: Any) -> Any:
    """An object that was a key may come back as its state, which must then be hashable."""
    if type(value) is dict:
        return tuple((name, _key(item)) for name, item in value.items())
    return tuple(map(_key, value)) if type(value) in (list, tuple) else value
