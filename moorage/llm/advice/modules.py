"""Whether a quantisation's lists, such as `ignore`, name a matrix."""

import fnmatch
import re
from collections.abc import Iterable

from moorage.errors import BadInputError
from moorage.units import printable

# Where checkpoints keep their language model's layers.
_PREFIXES = ("model", "language_model.model", "model.language_model")
# Mixtral's, and those of checkpoints that join two matrices.
_OTHER_NAMES = {
    "gate_proj": ("w1", "gate_up_proj"),
    "up_proj": ("w3", "gate_up_proj"),
    "down_proj": ("w2",),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
}


def names(layer: int, matrix: str) -> list[str]:
    parent, _, last = matrix.rpartition(".")
    return [
        f"{prefix}.layers.{layer}.{parent}.{name}"
        for prefix in _PREFIXES
        for name in (last, *_OTHER_NAMES.get(last, ()))
    ]


class Modules:
    """Each entry is `re:` and an expression, a glob, or a run of a name's dotted parts."""

    def __init__(self, entries: Iterable[str]) -> None:
        # A list may name each of tens of thousands of experts.
        self._plain: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(_compiled(entry[3:]))
            elif "*" in entry:
                either = (fnmatch.translate(glob) for glob in (entry, f"{entry}.*"))
                self._patterns.append(_compiled("|".join(either)))
            else:
                self._plain.add(entry.strip("."))

    def include(self, spellings: Iterable[str]) -> bool:
        return any(
            any(pattern.match(name) for pattern in self._patterns) or self._has_run_of(name)
            for name in spellings
        )

    def _has_run_of(self, name: str) -> bool:
        parts = name.split(".") if self._plain else []
        return any(
            ".".join(parts[start:end]) in self._plain
            for start in range(len(parts))
            for end in range(start + 1, len(parts) + 1)
        )


def _compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInputError(
            f"its quantisation has a bad pattern, {printable(expression, 60)}: {error}"
        ) from None
