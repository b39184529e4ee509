"""NumPy arrays."""

import ast
import functools
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from moorage.checkpoint.providers import Bytes, UnsupportedError

_SAFETENSORS = {
    "BOOL": "|b1", "U8": "|u1", "I8": "|i1", "U16": "<u2", "I16": "<i2", "U32": "<u4",
    "I32": "<i4", "U64": "<u8", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8",
}  # fmt: skip
_NAMES = {code: name for name, code in _SAFETENSORS.items()}


def _spell(dtype: np.dtype[Any]) -> str:
    if name := _NAMES.get(dtype.str):
        return name
    if not dtype.hasobject and dtype.kind in "biufcmMSUV":
        spelled = f"numpy:{dtype_to_descr(dtype)!r}"
        if _read(spelled) == dtype:
            return spelled
    raise UnsupportedError(f"an array of dtype {dtype} cannot be saved without pickle")


@functools.cache
def _read(spelled: str) -> np.dtype[Any]:
    if spelled in _SAFETENSORS:
        return np.dtype(_SAFETENSORS[spelled])
    dtype: np.dtype[Any] = descr_to_dtype(ast.literal_eval(spelled.removeprefix("numpy:")))
    if dtype.hasobject:  # Bytes from a file must never be taken for pointers.
        raise UnsupportedError(f"an array of dtype {dtype} cannot be read")
    return dtype


class Ndarrays:
    name = "ndarray"

    def describe(self, value: NDArray[Any]) -> tuple[str, list[int], int]:
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise UnsupportedError("a masked array would lose its mask; save .data and .mask")
        return _spell(value.dtype), list(value.shape), value.nbytes

    def identity(self, value: NDArray[Any]) -> object:
        return value.__array_interface__["data"][0], value.shape, value.strides, value.dtype

    def to_bytes(self, value: NDArray[Any]) -> Bytes:
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8)

    def from_bytes(self, data: Bytes, dtype: str, shape: list[int]) -> NDArray[Any]:
        return np.ndarray(shape, _read(dtype), buffer=data)

    def is_writable(self, value: NDArray[Any]) -> bool:
        return value.flags.writeable

    def assign(self, target: NDArray[Any], value: NDArray[Any]) -> None:
        np.copyto(target, value)
