"""The kinds of state that can be saved. A checkpoint names the provider of each part of it."""

import sys
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from moorage.errors import CheckpointError

Bytes = NDArray[np.uint8]


class UnsupportedError(CheckpointError):
    """Says what is wrong with a value; the caller adds where in the state it is."""


class ArrayProvider(Protocol):
    """A kind of value that is a block of bytes, and is restored in place."""

    name: str

    def describe(self, value: Any) -> tuple[str, list[int], int]:
        """Its dtype as the manifest spells it, its shape and its size in bytes."""

    def identity(self, value: Any) -> object:
        """Equal for two values that are the same view of the same memory."""

    def to_bytes(self, value: Any) -> Bytes:
        """In C order, without a copy where that is possible."""

    def from_bytes(self, data: Bytes, dtype: str, shape: list[int]) -> Any: ...

    def is_writable(self, value: Any) -> bool: ...

    def assign(self, target: Any, value: Any) -> None: ...


def is_torch(value: object, kind: str) -> bool:
    """Whether it is a `torch.<kind>`. A program that has one has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def array_provider_for(value: object) -> ArrayProvider | None:
    if isinstance(value, np.ndarray):
        return array_provider("ndarray")
    return array_provider("tensor") if is_torch(value, "Tensor") else None


_loaded: dict[str, ArrayProvider] = {}


def array_provider(name: str) -> ArrayProvider:
    if name not in _loaded:
        _loaded[name] = _load(name)
    return _loaded[name]


def _load(name: str) -> ArrayProvider:
    if name == "ndarray":
        from moorage.checkpoint.providers.ndarrays import Ndarrays

        return Ndarrays()
    if name != "tensor":
        raise UnsupportedError(f"it needs the provider {name!r}; upgrade Moorage")
    try:
        from moorage.checkpoint.providers.tensors import Tensors
    except ImportError as error:
        raise UnsupportedError("it needs torch: pip install 'moorage[torch]'") from error
    return Tensors()
