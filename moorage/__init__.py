"""Moorage: start urgent Slurm jobs on time without throwing batch work away."""

from importlib import import_module
from typing import TYPE_CHECKING

from moorage.errors import CheckpointError

if TYPE_CHECKING:
    from moorage.checkpoint.checkpointer import Checkpointer
    from moorage.checkpoint.reader import load

    __version__: str

__all__ = ["CheckpointError", "Checkpointer", "__version__", "load"]

# Imported on first use: the daemons and the flusher import this package, and need no NumPy.
_HOMES = {"Checkpointer": "moorage.checkpoint.checkpointer", "load": "moorage.checkpoint.reader"}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "__version__":
        return import_module("importlib.metadata").version("moorage")
    raise AttributeError(f"module 'moorage' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
