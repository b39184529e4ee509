"""A config's values, checked as they are taken."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from moorage.errors import BadInputError
from moorage.units import printable

# The longest contexts are a hundredth of this.
_LARGEST = 1 << 30

T = TypeVar("T")


class Fields:
    """One object of config.json. Several keys are one value's spellings; null counts as absent."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values, self.path = values, path

    def over(self, defaults: Mapping[str, Any]) -> "Fields":
        return Fields({**defaults, **self.values}, self.path)

    def has(self, *keys: str) -> bool:
        return self._key(keys) is not None

    def count(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        key = self._key(keys)
        if key is None:
            if default is None:
                raise BadInputError(f"it has no {self.path}{keys[0]}")
            return default
        value = self.values[key]
        if not _is_number(value) or not least <= value <= _LARGEST or value % 1:
            raise self.wrong(key, f"a whole number from {least} to {_LARGEST:,}")
        return int(value)

    def factor(self, *keys: str) -> float:
        key = self._key(keys)
        if key is None:
            return 1
        if not _is_number(self.values[key]) or not 0 < self.values[key] <= _LARGEST:
            raise self.wrong(key, "a number above 0")
        return float(self.values[key])

    def flag(self, *keys: str, default: bool = False) -> bool:
        key = self._key(keys)
        if key is not None and self.values[key] not in (True, False):
            raise self.wrong(key, "true or false")
        return default if key is None else bool(self.values[key])

    def text(self, *keys: str) -> str:
        key = self._key(keys)
        if key is not None and not isinstance(self.values[key], str):
            raise self.wrong(key, "a string")
        return "" if key is None else str(self.values[key])

    def items(self, kind: type[T], *keys: str) -> list[T]:
        key = self._key(keys)
        value = [] if key is None else self.values[key]
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            raise self.wrong(key or "", f"a list of {'strings' if kind is str else kind.__name__}")
        return value

    def part(self, *keys: str) -> "Fields":
        key = self._key(keys)
        if key is not None and not isinstance(self.values[key], dict):
            raise self.wrong(key, "an object")
        return Fields(self.values[key] if key else {}, f"{self.path}{printable(key or keys[0])}.")

    def wrong(self, key: str, wanted: str) -> BadInputError:
        value = printable(json.dumps(self.values[key]), 40)
        return BadInputError(f"{self.path}{printable(key)} is {value}; it must be {wanted}")

    def _key(self, keys: tuple[str, ...]) -> str | None:
        return next((key for key in keys if self.values.get(key) is not None), None)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
