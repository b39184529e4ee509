"""Moorage: start urgent Slurm jobs on time without throwing batch work away."""

from importlib import import_module
from typing import TYPE_CHECKING

from moorage.errors import CheckpointError

if TYPE_CHECKING:
    from moorage import gpu
    from moorage.checkpoint.checkpointer import Checkpointer
    from moorage.checkpoint.providers import register
    from moorage.checkpoint.providers.contract import Block, Provider, Shard
    from moorage.checkpoint.reader import load
    from moorage.history.history import History

    __version__: str

__all__ = [
    "Block",
    "CheckpointError",
    "Checkpointer",
    "History",
    "Provider",
    "Shard",
    "__version__",
    "gpu",
    "load",
    "register",
]

# Imported on first use: the daemons and the flusher import this package, and need no NumPy.
_HOMES = {
    "Checkpointer": "moorage.checkpoint.checkpointer",
    "History": "moorage.history.history",
    "load": "moorage.checkpoint.reader",
    "register": "moorage.checkpoint.providers",
    "Block": "moorage.checkpoint.providers.contract",
    "Provider": "moorage.checkpoint.providers.contract",
    "Shard": "moorage.checkpoint.providers.contract",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "gpu":
        return import_module("moorage.gpu")
    if name == "__version__":
        return import_module("importlib.metadata").version("moorage")
    raise AttributeError(f"module 'moorage' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
