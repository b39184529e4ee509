"""An optimizer whose state lives across host memory and disks. docs/offload.md is the manual."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from moorage.errors import OffloadError

if TYPE_CHECKING:
    from moorage.offload.adamw import OffloadedAdamW

__all__ = ["OffloadError", "OffloadedAdamW"]


def __getattr__(name: str) -> object:
    if name != "OffloadedAdamW":
        raise AttributeError(f"module 'moorage.offload' has no attribute {name!r}")
    if not find_spec("torch"):
        raise ModuleNotFoundError(
            'moorage.offload needs torch; run: pip install "moorage[torch]"', name="torch"
        )
    from moorage.offload.adamw import OffloadedAdamW

    return OffloadedAdamW
