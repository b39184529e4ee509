"""Lightning is published under two names, whose classes do not mix."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def preferred() -> Any:
    """The one that the script has imported, or else one that is installed."""
    imported = [name for name in _NAMES if sys.modules.get(name)]
    for name in imported or [name for name in _NAMES if find_spec(name.partition(".")[0])]:
        return import_module(name)
    raise ModuleNotFoundError(
        'moorage.lightning needs Lightning; run: pip install "moorage[lightning]"', name="lightning"
    )


def module_of(trainer: Any, name: str) -> Any:
    """A module of the package that this trainer comes from."""
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return import_module(f"{package}.{name}")
