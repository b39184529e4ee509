"""The kinds of state that can be saved. A checkpoint names the provider of each part of it."""

import copy
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from moorage.checkpoint.providers import dtypes, ndarrays
from moorage.checkpoint.providers.contract import Block, Bytes, Provider, Shard, keeps_own_bytes
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.objects import IN_PLACE_PROVIDERS, REBUILDING_PROVIDERS
from moorage.checkpoint.providers.values import COLLECTIONS, MAPPINGS, VALUE_PROVIDERS
from moorage.errors import BadInputError

_BUILT_IN: dict[str, Provider] = {
    provider.name: provider for provider in (*IN_PLACE_PROVIDERS, *REBUILDING_PROVIDERS)
}
_ARRAY_NODES = ("ndarray", "tensor", "numpy.scalar", "bytes", "bytearray")
_RESERVED = {*_BUILT_IN, *_ARRAY_NODES, *VALUE_PROVIDERS, *MAPPINGS, *COLLECTIONS, "list"}

_registered: dict[str, Provider] = {}
# The types met so far whose values are arrays.
_block_makers: dict[type, Callable[[Any], Block]] = {np.ndarray: ndarrays.NdarrayBlock}


def register(provider: Provider) -> None:
    """Teach Moorage a type. A later provider takes precedence, and replaces one of its name."""
    name = getattr(provider, "name", None)
    methods = (getattr(provider, method, None) for method in ("owns", "get", "put"))
    if isinstance(provider, type) or not (name and isinstance(name, str)):
        raise BadInputError(f"register({provider!r}): pass an instance that has a `name`")
    if not all(map(callable, methods)):
        raise BadInputError(f"register({name!r}): a provider has the methods owns, get and put")
    if name in _RESERVED:
        raise BadInputError(f"register({name!r}): that name is Moorage's; try 'yourpackage.Type'")
    _registered.pop(name, None)
    _registered[name] = provider


def users_provider_for(value: object) -> Provider | None:
    """It comes before all others, so that it can take over a subclass of an array or a dict."""
    for provider in reversed(_registered.values()):
        if provider.owns(value):
            return provider
    return None


def has_users_providers() -> bool:
    return bool(_registered)


def built_in_provider_for(value: object) -> Provider | None:
    return next((provider for provider in _BUILT_IN.values() if provider.owns(value)), None)


def provider_named(name: str) -> Provider | None:
    return _registered.get(name) or _BUILT_IN.get(name)


def needs_target(name: str) -> bool:
    """Whether the provider can only fill an object that the job has made."""
    return any(provider.name == name for provider in IN_PLACE_PROVIDERS)


def is_array(value: object) -> bool:
    return type(value) in _block_makers or _block_maker(value) is not None


def block_for(value: object) -> Block | None:
    """The value as a block that shares its memory, if it is an array of any kind."""
    if make := _block_makers.get(type(value)) or _block_maker(value):
        _block_makers[type(value)] = make
        return make(value)
    return None


def familiar_block_for(value: object) -> Block | None:
    """The quick way: for a type met before, and a value that no user's provider owns."""
    make = _block_makers.get(type(value))
    return make(value) if make and not (_registered and users_provider_for(value)) else None


def _block_maker(value: object) -> Callable[[Any], Block] | None:
    if isinstance(value, Block):
        return _own_block
    if isinstance(value, Shard):
        return _shard_block
    if isinstance(value, np.ndarray):
        return ndarrays.NdarrayBlock
    if keeps_own_bytes(value):
        return operator.methodcaller("__moorage_block__")
    # A program that has a tensor has imported torch.
    if isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        from moorage.checkpoint.providers.dtensors import dtensor_block

        return dtensor_block
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        from moorage.checkpoint.providers.tensors import TensorBlock

        return TensorBlock
    return None


def _own_block(block: Block) -> Block:
    if not hasattr(block, "saved_dtype"):
        raise UnsupportedError(f"{type(block).__name__} must call Block.__init__(shape, dtype)")
    return block


def _shard_block(shard: Shard) -> Block:
    block = block_for(shard.array)
    if block is None or block.saved_region:
        raise UnsupportedError(f"a Shard cannot hold a {type(shard.array).__name__}")
    block = copy.copy(block) if block is shard.array else block
    block.saved_region = shard.region()
    return block


def array_from_bytes(kind: str, data: Bytes, dtype: str, shape: list[int]) -> Any:
    """A new ndarray or tensor that uses `data` as its memory."""
    if kind == "ndarray":
        return ndarrays.from_bytes(data, dtype, shape)
    if kind != "tensor":
        raise UnsupportedError(f"it needs the provider {kind!r}; upgrade Moorage")
    dtypes.import_torch()
    from moorage.checkpoint.providers import tensors

    return tensors.from_bytes(data, dtype, shape)
