"""NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.checkpoint.providers import dtypes
from moorage.checkpoint.providers.contract import Block, Bytes
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.strides import elements_over, slices_over


def from_bytes(data: Bytes, dtype: str, shape: list[int]) -> NDArray[Any]:
    return np.ndarray(shape, dtypes.read_numpy(dtype), buffer=data)


def _bytes_of(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class NdarrayBlock(Block):
    saved_kind = "ndarray"

    def __init__(self, array: NDArray[Any]) -> None:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise UnsupportedError("a masked array would lose its mask; save .data and .mask")
        self._array = np.asarray(array)
        self.shape, self.size_bytes = array.shape, array.nbytes
        self.saved_dtype = dtypes.spell_numpy(array.dtype)

    def read(self, start: int, room: memoryview) -> None:
        if room.nbytes:
            first, end, wanted = elements_over(start, room.nbytes, self._array.itemsize)
            room[:] = self._elements(first, end)[wanted].data

    def write(self, start: int, data: memoryview) -> None:
        if not data.nbytes:
            return
        array, given = self._array, np.frombuffer(data, np.uint8)
        if array.flags.c_contiguous:
            _bytes_of(array)[start : start + given.size] = given
            return
        first, end, wanted = elements_over(start, given.size, array.itemsize)
        if (end - first) * array.itemsize != given.size:
            given, part = self._elements(first, end).copy(), given
            given[wanted] = part
        for index in slices_over(self.shape, first, end):
            target = array[index]
            target[...] = np.ndarray(target.shape, array.dtype, buffer=given)
            given = given[target.nbytes :]

    def _elements(self, first: int, end: int) -> Bytes:
        if self._array.flags.c_contiguous:
            return _bytes_of(self._array.reshape(-1)[first:end])
        parts = [_bytes_of(self._array[index]) for index in slices_over(self.shape, first, end)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def host_address(self) -> int | None:
        return self._array.ctypes.data if self._array.flags.c_contiguous else None

    def memory_identity(self) -> object:
        return self._array.ctypes.data, self.shape, self._array.strides, self.saved_dtype

    def can_be_written(self) -> bool:
        return self._array.flags.writeable

    def takes_loose_writes(self) -> bool:
        return self._array.flags.c_contiguous
