"""Walk a state: freeze its plain values into a tree, and list the arrays that are to be copied.

The job waits for this, so it does as little for each array as it can.
"""

from collections import OrderedDict, deque
from typing import Any

import numpy as np

from moorage.checkpoint import providers
from moorage.checkpoint.providers.contract import Block, Provider, keeps_own_bytes
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.ndarrays import NdarrayBlock
from moorage.checkpoint.providers.values import COLLECTIONS, MAPPINGS, VALUE_PROVIDERS, is_json
from moorage.errors import CheckpointError
from moorage.units import printable

Path = tuple[object, ...]

# Well inside what Python and JSON readers can recurse through.
_DEEPEST = 100
_PLAIN_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "OrderedDict"}


def show(path: Path) -> str:
    return printable("state" + "".join(f"[{key!r}]" for key in path))


def check_root(state: object) -> None:
    if not isinstance(state, dict) and not hasattr(state, "load_state_dict"):
        raise CheckpointError(
            f"the state is a {type(state).__name__}; pass a dict, such as {{'model': model}}"
        )


class Snapshot:
    """`blocks` are still the job's own memory. `objects` gave their states to a provider."""

    def __init__(self, state: object) -> None:
        check_root(state)
        self.blocks: dict[str, Block] = {}
        self.objects: list[Any] = []
        self._asks_users = providers.has_users_providers()
        # Left as it is by an error, so that it then says where that was.
        self._path: list[object] = []
        try:
            self.tree = self._node(state, "")
        except Exception as error:
            fault = error if isinstance(error, UnsupportedError) else repr(error)
            raise CheckpointError(f"cannot save {show(tuple(self._path))}: {fault}") from error

    def _node(self, value: Any, name: str, depth: int = 0) -> Any:
        """`name` is the path so far, with a slash before each key."""
        if is_json(value):
            return value
        if depth > _DEEPEST:
            del self._path[4:]
            raise UnsupportedError(f"it contains itself, or is over {_DEEPEST} levels deep")
        if kind := _PLAIN_MAPPINGS.get(type(value)):
            return self._mapping(kind, value, name, depth + 1)
        if self._asks_users and (provider := providers.users_provider_for(value)):
            return self._object(provider, value, name, depth + 1)
        if block := providers.block_for(value):
            node = {"provider": block.saved_kind, "array": self._add(block, name)}
            if (region := block.saved_region) and region.placements:
                return node | {"placements": region.placements}
            return node | {"offloaded": True} if keeps_own_bytes(value) else node
        return self._other(value, name, depth + 1)

    def _other(self, value: Any, name: str, depth: int) -> Any:
        if type(value) in (list, tuple):
            return self._collection(value, name, depth)
        if isinstance(value, np.generic):
            scalar = NdarrayBlock(np.array(value))
            return {"provider": "numpy.scalar", "array": self._add(scalar, name)}
        if type(value) in (bytes, bytearray):
            text = NdarrayBlock(np.frombuffer(bytes(value), "S1"))
            return {"provider": type(value).__name__, "array": self._add(text, name)}
        for kind, plain in VALUE_PROVIDERS.items():
            if type(value) is plain.kind:
                return {"provider": kind, "text": plain.to_text(value)}
        if provider := providers.built_in_provider_for(value):
            return self._object(provider, value, name, depth)
        for kind, base in MAPPINGS.items():
            if isinstance(value, base):
                return self._mapping(kind, value, name, depth)
        if issubclass(type(value), (list, *COLLECTIONS.values())):
            return self._collection(value, name, depth)
        raise UnsupportedError(
            f"a {type(value).__qualname__} is not an array, a tensor, a plain value or a random "
            "generator; give it state_dict() and load_state_dict(), or see moorage.register"
        )

    def _object(self, provider: Provider, value: Any, name: str, depth: int) -> Any:
        self.objects.append(value)
        return {"provider": provider.name, "state": self._node(provider.get(value), name, depth)}

    def _mapping(self, kind: str, value: Any, name: str, depth: int) -> Any:
        path, node = self._path, self._node
        items = []
        path.append(None)
        for key, item in value.items():
            path[-1] = key
            items.append((node(key, name + "/key", depth), node(item, f"{name}/{key}", depth)))
        found = {"provider": kind, "items": items}
        # A torch module's state_dict carries its layers' versions here.
        if kind != "dict" and (metadata := getattr(value, "__dict__", {}).get("_metadata")):
            path[-1] = "_metadata"
            found["metadata"] = node(metadata, f"{name}/_metadata", depth)
        path.pop()
        return found

    def _collection(self, value: Any, name: str, depth: int) -> Any:
        members = []
        self._path.append(None)
        for index, item in enumerate(value):
            self._path[-1] = index
            members.append(item if is_json(item) else self._node(item, f"{name}/{index}", depth))
        self._path.pop()
        for kind, base in COLLECTIONS.items():
            if isinstance(value, base):
                node = {"provider": kind, "items": members}
                return node | {"maxlen": value.maxlen} if isinstance(value, deque) else node
        return members

    def _add(self, block: Block, path: str) -> str:
        name = path[1:] if path.isascii() else path[1:].encode(errors="replace").decode()
        if block.saved_region:
            name += block.saved_region.scope
        wanted, tries = name, 1
        while name in self.blocks or name == "__metadata__":
            tries += 1
            name = f"{wanted}#{tries}"
        self.blocks[name] = block
        return name
