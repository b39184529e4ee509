"""How the manifest spells dtypes: by safetensors' names, where it has them."""

import ast
import functools
import re
import sys
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from moorage.errors import CheckpointError

_NUMPY = {
    "BOOL": "|b1", "U8": "|u1", "I8": "|i1", "U16": "<u2", "I16": "<i2", "U32": "<u4",
    "I32": "<i4", "U64": "<u8", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8",
}  # fmt: skip
_TORCH = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip
_COMPLEX = {"numpy:'<c8'": "complex64", "numpy:'<c16'": "complex128"}
_FROM_NUMPY = {code: name for name, code in _NUMPY.items()}
_FROM_TORCH = {f"torch.{code}": name for name, code in _TORCH.items()}
SAFETENSORS = frozenset(_TORCH)


class UnsupportedError(CheckpointError):
    """Says what is wrong with a value; the caller adds where in the state it is."""


def describe(dtype: Any) -> tuple[str, str, int]:
    """The kind of array that has it, its spelling, and the size of an element."""
    if (torch := sys.modules.get("torch")) and isinstance(dtype, torch.dtype):
        return "tensor", spell_torch(dtype), dtype.itemsize
    dtype = np.dtype(dtype)
    return "ndarray", spell_numpy(dtype), dtype.itemsize


@functools.cache
def item_bytes(spelled: str) -> int:
    """Needs torch only for a rare dtype."""
    if spelled in SAFETENSORS or spelled.startswith("torch.complex"):
        bits = re.search(r"\d+", spelled)
        return int(bits[0]) // 8 if bits else 1
    if spelled.startswith("numpy:"):
        return read_numpy(spelled).itemsize
    return int(read_torch(spelled).itemsize)


def spell_numpy(dtype: np.dtype[Any]) -> str:
    if name := _FROM_NUMPY.get(dtype.str):
        return name
    if not dtype.hasobject and dtype.kind in "biufcmMSUV":
        spelled = f"numpy:{dtype_to_descr(dtype)!r}"
        if read_numpy(spelled) == dtype:
            return spelled
    raise UnsupportedError(f"an array of dtype {dtype} cannot be saved without pickle")


@functools.cache
def read_numpy(spelled: str) -> np.dtype[Any]:
    if spelled in _NUMPY:
        return np.dtype(_NUMPY[spelled])
    dtype: np.dtype[Any] = descr_to_dtype(ast.literal_eval(spelled.removeprefix("numpy:")))
    if dtype.hasobject:  # Bytes from a file must never be taken for pointers.
        raise UnsupportedError(f"an array of dtype {dtype} cannot be read")
    return dtype


@functools.cache
def spell_torch(dtype: Any) -> str:
    return _FROM_TORCH.get(str(dtype), str(dtype))


def name_in_torch(spelled: str) -> str | None:
    """Without importing torch. None for a NumPy dtype that torch lacks."""
    if spelled.startswith("torch."):
        return spelled.removeprefix("torch.")
    return _TORCH.get(spelled) or _COMPLEX.get(spelled)


@functools.cache
def read_torch(spelled: str) -> Any:
    torch = import_torch()
    dtype = vars(torch).get(_TORCH.get(spelled, spelled.removeprefix("torch.")))
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"this release of torch has no dtype {spelled}")
    return dtype


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError("it needs torch: pip install 'moorage[torch]'") from error
    return torch
