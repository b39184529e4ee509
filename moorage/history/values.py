"""A snapshot as bytes, by the checkpoint engine's providers, and back.

One array is just its bytes. Anything else is a tree: its arrays, and then their description.
"""

import contextlib
import math
import sys
from typing import Any

import msgspec
import numpy as np

from moorage.checkpoint import providers
from moorage.checkpoint.arena import ALIGN_BYTES
from moorage.checkpoint.layout import Part
from moorage.checkpoint.providers import dtypes
from moorage.checkpoint.providers.contract import Block, Bytes
from moorage.checkpoint.providers.frozen import FrozenBlock
from moorage.checkpoint.rebuild import Rebuilder
from moorage.checkpoint.snapshot import Snapshot
from moorage.errors import BadInputError
from moorage.history.frames import Form

# A form goes into the index, where a frame's are bounded together.
_LONGEST_DTYPE = 64
_GAP = FrozenBlock.of_bytes(bytes(ALIGN_BYTES))


class _Description(msgspec.Struct):
    tree: Any
    # By name, where each begins.
    arrays: dict[str, tuple[int, Form]]


def take_apart(value: Any) -> tuple[Form, Part]:
    part = Part("")
    block = providers.familiar_block_for(value)
    if block and len(block.saved_dtype) <= _LONGEST_DTYPE:
        part.append(block, 0, block.size_bytes)
        return form_of(block), part
    snapshot = Snapshot({"snapshot": value})
    ((_, tree),) = snapshot.tree["items"]
    arrays = {}
    for name, block in snapshot.blocks.items():
        part.append(_GAP, 0, -part.size_bytes % ALIGN_BYTES)
        arrays[name] = part.size_bytes, form_of(block)
        part.append(block, 0, block.size_bytes)
    if isinstance(tree, dict) and tree["provider"] in ("ndarray", "tensor"):
        form = arrays[tree["array"]][1]
        if len(form.dtype) <= _LONGEST_DTYPE:
            return form, part
    text = msgspec.json.encode(_Description(tree, arrays))
    arrays_bytes = part.size_bytes
    part.append(FrozenBlock.of_bytes(text), 0, len(text))
    largest = max((f for _, f in arrays.values()), key=lambda f: f.size_bytes, default=None)
    width = width_of(largest) if largest else 1
    return Form("tree", f"U{8 * width}", (arrays_bytes,), part.size_bytes), part


def form_of(block: Block) -> Form:
    tensor = getattr(block, "tensor", None) if block.saved_kind == "tensor" else None
    device = "" if tensor is None or tensor.is_cpu else str(tensor.device)
    return Form(block.saved_kind, block.saved_dtype, block.shape, block.size_bytes, device)


def width_of(form: Form) -> int:
    """The size of its numbers, as a power of two."""
    if form.kind == "tree":
        return int(form.dtype[1:]) // 8
    return math.gcd(form.size_bytes // (math.prod(form.shape) or 1), 8)


def new_room(form: Form) -> Any:
    """An array to read a snapshot into, for `finished` to make the value of."""
    if form.kind == "tree":
        return np.empty(form.size_bytes, np.uint8)
    if form.kind == "ndarray":
        return np.empty(form.shape, dtypes.read_numpy(form.dtype))
    dtype = dtypes.read_torch(form.dtype)
    return sys.modules["torch"].empty(form.shape, dtype=dtype, device=_device_for(form))


def finished(form: Form, room: Any) -> Any:
    if form.kind != "tree":
        return room
    description = msgspec.json.decode(room[form.shape[0] :].data, type=_Description)
    return _Tree(room, description.arrays).new(description.tree, ("snapshot",))()


def over(form: Form, data: Bytes) -> Any:
    """What `new_room` makes, with `data` as its memory unless that must be a device's."""
    if form.kind == "tree":
        return data
    array = providers.array_from_bytes(form.kind, data, form.dtype, [*form.shape])
    return array.to(_device_for(form)) if form.device else array


def checked_out(form: Form, out: Any) -> Block:
    if form.kind == "tree":
        raise BadInputError("out= needs a snapshot that is one array; leave it out")
    block = providers.block_for(out)
    if block is None or not block.can_be_written():
        raise BadInputError(f"out= is a {type(out).__name__} that cannot be written to")
    if (block.shape, block.saved_dtype) != (form.shape, form.dtype):
        raise BadInputError(
            f"out= is {block.saved_dtype} of {block.shape}, "
            f"but the snapshot is {form.dtype} of {form.shape}"
        )
    return block


def _device_for(form: Form) -> Any:
    """Where it came from, if this machine has that."""
    if form.device:
        with contextlib.suppress(RuntimeError, AssertionError, ImportError):
            return sys.modules["torch"].empty(0, device=form.device).device
    return "cpu"


class _Tree(Rebuilder):
    """The arrays lie in one buffer, and are there already."""

    verb = "read"

    def __init__(self, data: Bytes, arrays: dict[str, tuple[int, Form]]) -> None:
        self._data, self._arrays = data, arrays

    def stored(self, node: Any) -> Any:
        start, form = self._arrays[node["array"]]
        return over(form, self._data[start : start + form.size_bytes])
