"""Checks of what users pass to a History."""

import contextlib
import itertools
import numbers
import operator
import os
import sys
from typing import Any, NamedTuple

from moorage.checkpoint.pool import BLOCK_BYTES, SMALLEST_POOL_BYTES
from moorage.errors import BadInputError
from moorage.protocol.history import MOST_LEVELS
from moorage.units import format_size, parse_size_bytes, printable

# An endless hint, such as a cycle, is cut off here.
_LONGEST_HINT = 1 << 22
_PLANS = ("flow", "greedy")


class Options(NamedTuple):
    directory: str
    cache_bytes: int
    # Each folder, and its size if one was given.
    levels: list[tuple[str, int | None]]
    device_bytes: int | None
    compress: bool
    plan: str | None
    readonly: bool


def checked_path(name: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str):
        raise BadInputError(f"{name}={printable(repr(path))}: not a folder's path")
    if not text or "\0" in text:
        raise BadInputError(f"{name}={text!r}: not a folder's path")
    return os.path.abspath(os.path.expanduser(text))


def checked_size(name: str, given: Any) -> int:
    size = given
    with contextlib.suppress(BadInputError):
        size = parse_size_bytes(given) if isinstance(given, str) else given
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if not isinstance(size, numbers.Integral) or int(size) < SMALLEST_POOL_BYTES:
        least = f"{SMALLEST_POOL_BYTES >> 10}K"
        raise BadInputError(
            f'{name}={printable(repr(given))}: not a size of at least {least}; write "256M"'
        )
    return int(size) - int(size) % BLOCK_BYTES


def checked_cache(cache: Any) -> int:
    size_bytes = checked_size("cache", cache)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size_bytes > memory_bytes:
        raise BadInputError(f"cache={cache!r}: this machine has {format_size(memory_bytes)}")
    return size_bytes


def checked_device_cache(size: Any) -> int | None:
    if size is None:
        return None
    return 0 if size in (0, "0") else checked_size("device_cache", size)


def checked_levels(levels: Any) -> list[tuple[str, int | None]]:
    is_list = isinstance(levels, list | tuple | None) and len(levels or ()) <= MOST_LEVELS
    if not is_list or any(map(_is_size, levels or ())):
        raise BadInputError(
            f"levels={printable(repr(levels))}: not a list of up to {MOST_LEVELS} folders; "
            'write ["/local"], or [("/local", "100G")]'
        )
    return [
        (checked_path("levels", level[0]), checked_size("levels", level[1]))
        if isinstance(level, list | tuple) and len(level) == 2
        else (checked_path("levels", level), None)
        for level in levels or ()
    ]


def _is_size(level: Any) -> bool:
    """As where the brackets round a folder and its size are missing."""
    with contextlib.suppress(BadInputError):
        return isinstance(level, str) and parse_size_bytes(level) >= 0
    return False


def checked_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise BadInputError(f"{name}={printable(repr(value))}: write True or False")
    return bool(value)


def checked_borrow(borrow: Any) -> str | None:
    if borrow not in (*_PLANS, True, False):
        raise BadInputError(f'borrow={printable(repr(borrow))}: write "flow", "greedy" or False')
    return str(borrow) if borrow in _PLANS else _PLANS[0] if borrow else None


def checked_comm(comm: Any) -> Any:
    """An mpi4py communicator, or None."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(comm, mpi.Intracomm) and comm != mpi.COMM_NULL:
        return comm
    if comm is None or (isinstance(comm, str) and comm == "self"):
        return None
    raise BadInputError(f"comm={printable(repr(comm))}: pass an mpi4py communicator, or None")


def checked_index(index: Any) -> int:
    try:
        if 0 <= (number := operator.index(index)) < 2**63:
            return number
    except TypeError:
        pass
    raise BadInputError(f"{printable(repr(index))} is no snapshot's index; use 0, 1, 2, ...")


def checked_order(order: Any) -> list[int]:
    """An index that no snapshot can have is only a wrong hint."""
    try:
        return list(map(operator.index, itertools.islice(order, _LONGEST_HINT)))
    except TypeError as error:
        raise BadInputError(
            f"hint({printable(repr(order), 60)}): not a sequence of indices; "
            "write reversed(range(steps))"
        ) from error
