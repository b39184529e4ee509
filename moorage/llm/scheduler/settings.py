"""What the environment asks of the scheduler. vLLM passes it no options of its own."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from moorage.errors import BadInputError
from moorage.units import printable

MODES = "enforce", "observe", "off"


class Settings(NamedTuple):
    mode: str = "enforce"
    record: Path | None = None
    # A replay's, which stands in for real time.
    modelled_clock: Callable[[], float] | None = None

    @property
    def clock(self) -> Callable[[], float]:
        return self.modelled_clock or time.monotonic

    @classmethod
    def from_environment(cls) -> "Settings":
        mode = os.environ.get("MOORAGE_LLM_ADMISSION", "")
        if mode.strip().lower() not in ("", *MODES):
            raise BadInputError(
                f"MOORAGE_LLM_ADMISSION={printable(mode)}: write enforce, observe or off"
            )
        record = os.environ.get("MOORAGE_LLM_RECORD")
        return cls(mode.strip().lower() or "enforce", Path(record).expanduser() if record else None)
