"""Plain values that JSON cannot hold exactly, as text."""

import math
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any, NamedTuple


class ValueProvider(NamedTuple):
    kind: type
    to_text: Callable[[Any], str]
    from_text: Callable[[str], Any]


VALUE_PROVIDERS = {
    "int": ValueProvider(int, hex, lambda text: int(text, 16)),
    "float": ValueProvider(
        float,
        lambda value: struct.pack(">d", value).hex(),
        lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    ),
    "complex": ValueProvider(
        complex,
        lambda value: struct.pack(">dd", value.real, value.imag).hex(),
        lambda text: complex(*struct.unpack(">dd", bytes.fromhex(text))),
    ),
    "str": ValueProvider(
        str,
        lambda value: value.encode(errors="surrogatepass").hex(),
        lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
    ),
    "path": ValueProvider(
        PosixPath,
        lambda value: str(value).encode(errors="surrogatepass").hex(),
        lambda text: PosixPath(bytes.fromhex(text).decode(errors="surrogatepass")),
    ),
}

# Subclasses come before their bases, and any other subclass is saved as its base.
MAPPINGS: dict[str, type] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


def is_json(value: Any) -> bool:
    """Whether every JSON reader gets this very value back."""
    kind = type(value)
    if kind is int:
        return bool(abs(value) <= 2**53)
    if kind is float:
        return math.isfinite(value)
    if kind is str:
        return value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value)
    return value is None or kind is bool
