"""Walk a state: freeze its plain values into a tree, and list the arrays that are to be copied."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from moorage.checkpoint.providers import (
    ArrayProvider,
    UnsupportedError,
    array_provider,
    array_provider_for,
)
from moorage.checkpoint.providers.objects import object_provider_for
from moorage.checkpoint.providers.values import COLLECTIONS, MAPPINGS, VALUE_PROVIDERS, is_json
from moorage.errors import CheckpointError
from moorage.units import printable

Path = tuple[object, ...]

# Well inside what Python and JSON readers can recurse through.
_DEEPEST = 100


def show(path: Path) -> str:
    return printable("state" + "".join(f"[{key!r}]" for key in path))


def check_root(state: object) -> None:
    if not isinstance(state, dict) and not hasattr(state, "load_state_dict"):
        raise CheckpointError(
            f"the state is a {type(state).__name__}; pass a dict, such as {{'model': model}}"
        )


class Source(NamedTuple):
    """An array that is still the job's own memory."""

    provider: ArrayProvider
    value: Any
    dtype: str
    shape: list[int]
    size_bytes: int


class Snapshot:
    def __init__(self, state: object) -> None:
        check_root(state)
        self.sources: dict[str, Source] = {}
        self.aliases: dict[str, str] = {}
        self._names_by_identity: dict[object, str] = {}
        self.tree = self._node(state, ())

    def _node(self, value: Any, path: Path) -> Any:
        if is_json(value):
            return value
        try:
            if len(path) > _DEEPEST:
                path = path[:4]
                raise UnsupportedError(f"it contains itself, or is over {_DEEPEST} levels deep")
            return self._describe(value, path)
        except UnsupportedError as error:
            raise CheckpointError(f"cannot save {show(path)}: {error}") from None

    def _describe(self, value: Any, path: Path) -> Any:
        if provider := array_provider_for(value):
            return {"provider": provider.name, "array": self._add(provider, value, path)}
        if isinstance(value, np.generic):
            name = self._add(array_provider("ndarray"), np.array(value), path)
            return {"provider": "numpy.scalar", "array": name}
        if type(value) in (bytes, bytearray):
            name = self._add(array_provider("ndarray"), np.frombuffer(bytes(value), "S1"), path)
            return {"provider": type(value).__name__, "array": name}
        for name, plain in VALUE_PROVIDERS.items():
            if type(value) is plain.kind:
                return {"provider": name, "text": plain.to_text(value)}
        if owner := object_provider_for(value):
            try:
                state = owner.get(value)
            except Exception as error:
                raise CheckpointError(f"cannot save {show(path)}: {error!r}") from error
            return {"provider": owner.name, "state": self._node(state, path)}
        return self._container(value, path)

    def _container(self, value: Any, path: Path) -> Any:
        node: dict[str, Any]
        for name, kind in MAPPINGS.items():
            if isinstance(value, kind):
                items = [
                    [self._node(key, (*path, "key")), self._node(item, (*path, key))]
                    for key, item in value.items()  # type: ignore[attr-defined]
                ]
                node = {"provider": name, "items": items}
                # A torch module's state_dict carries its layers' versions here.
                if metadata := getattr(value, "__dict__", {}).get("_metadata"):
                    node["metadata"] = self._node(metadata, (*path, "_metadata"))
                return node
        if not issubclass(type(value), (list, *COLLECTIONS.values())):
            raise UnsupportedError(
                f"a {type(value).__qualname__} is not an array, a tensor, a plain value or a "
                "random generator; give it state_dict() and load_state_dict()"
            )
        members = [self._node(item, (*path, index)) for index, item in enumerate(value)]
        for name, kind in COLLECTIONS.items():
            if isinstance(value, kind):
                node = {"provider": name, "items": members}
                return node | {"maxlen": value.maxlen} if isinstance(value, deque) else node
        return members

    def _add(self, provider: ArrayProvider, value: Any, path: Path) -> str:
        source = Source(provider, value, *provider.describe(value))
        name = wanted = "/".join(map(str, path)).encode(errors="replace").decode()
        while name in self.sources or name in self.aliases or name == "__metadata__":
            name = f"{wanted}#{len(self.sources) + len(self.aliases) + len(name)}"
        # Sources keep their values alive, so no address is seen twice by chance.
        first = self._names_by_identity.setdefault(provider.identity(value), name)
        if first == name or not source.size_bytes:
            self.sources[name] = source
        else:
            self.aliases[name] = first
        return name
