"""A fault in a settings file, and the error that carries all of them."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moorage.errors import BadInputError

# Tables and keys by name, and the tables of an array by index.
KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Fault:
    line: int | None
    key: str | None
    message: str
    # The valid key or value that was probably meant.
    nearest: str | None = None

    def shown(self, source: str) -> str:
        place = f"{source}:{self.line}" if self.line else source
        return ": ".join(filter(None, (place, self.key, self.message)))


class FaultsError(BadInputError):
    def __init__(self, source: str, faults: Sequence[Fault]) -> None:
        self.faults = sorted(faults, key=lambda fault: fault.line or 0)
        super().__init__("\n".join(fault.shown(source) for fault in self.faults))


def dotted(path: KeyPath) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).removeprefix(".")


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_spelling = {_letters(name): name for name in valid}
    close = difflib.get_close_matches(_letters(word), by_spelling, 1, cutoff)
    return by_spelling[close[0]] if close else None


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))
