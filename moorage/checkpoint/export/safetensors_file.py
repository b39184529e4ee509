"""Write a value's arrays as one safetensors file."""

import functools
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from moorage.checkpoint.export.selection import Unread, name_of
from moorage.checkpoint.providers.dtypes import SAFETENSORS
from moorage.checkpoint.snapshot import Path
from moorage.checkpoint.transfer import Transfer
from moorage.errors import BadInputError
from moorage.units import printable

_DTYPES = {name: name for name in SAFETENSORS} | {"torch.complex64": "C64", "numpy:'<c8'": "C64"}
_METADATA = "__metadata__"


def write(out: BinaryIO, value: Any, transfer: Transfer, step: int) -> tuple[int, list[str]]:
    """The format has no aliases, so tied arrays are written under each of their names."""
    arrays, left_out = _named(value)
    # Transformers refuses a file that does not give its format.
    entries: dict[str, object] = {_METADATA: {"format": "pt", "step": str(step)}}
    starts, end = {}, 0
    # Widest elements first, so that each array is aligned.
    for name, array in sorted(arrays.items(), key=lambda pair: -pair[1].cover.item_bytes):
        starts[name], end = end, end + array.cover.size_bytes
        dtype, shape = _DTYPES[array.dtype], array.cover.box.shape
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (starts[name], end)}
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    origin = out.write(struct.pack("<Q", len(header)) + header)

    def put(first: int, start: int, data: memoryview) -> None:
        out.seek(first + start)
        out.write(data)

    for name, array in arrays.items():
        transfer.into(functools.partial(put, origin + starts[name]), array.cover)
    transfer.fill()
    return len(arrays), left_out


def _named(value: Any) -> tuple[dict[str, Unread], list[str]]:
    arrays: dict[str, Unread] = {}
    left_out = []
    for path, leaf in _leaves(value, ()):
        name = wanted = name_of(path or ("tensor",)).encode(errors="replace").decode()
        if not isinstance(leaf, Unread):
            left_out.append(name)
            continue
        if leaf.dtype not in _DTYPES:
            raise BadInputError(
                f"{printable(name)}: safetensors has no dtype {printable(leaf.dtype)}; "
                "choose another part with --key, or write a .pt file"
            )
        tries = 1
        while name in arrays or name == _METADATA:
            name = f"{wanted}#{(tries := tries + 1)}"
        arrays[name] = leaf
    if not arrays:
        raise BadInputError("there is no array to export; a .pt file holds plain values too")
    return arrays, left_out


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """A container without any array is one leaf."""
    if not isinstance(value, dict | list | tuple | deque):
        yield path, value
        return
    members = value.items() if isinstance(value, dict) else enumerate(value)
    leaves = [leaf for key, item in members for leaf in _leaves(item, (*path, key))]
    if any(isinstance(leaf, Unread) for _, leaf in leaves):
        yield from leaves
    elif leaves:
        yield path, value
