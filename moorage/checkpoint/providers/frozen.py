"""A private copy of a block, for a small array that the job may change at any moment."""

import ctypes
from typing import Self

import numpy as np

from moorage.checkpoint.providers.contract import Block


class FrozenBlock(Block):
    def __init__(self, data: bytes | bytearray, original: Block) -> None:
        self._data, self._identity = data, original.memory_identity()
        self.shape, self.size_bytes = original.shape, original.size_bytes
        self.saved_kind, self.saved_dtype = original.saved_kind, original.saved_dtype
        self.saved_region = original.saved_region

    @classmethod
    def of(cls, block: Block) -> Self:
        if address := block.host_address():
            return cls(ctypes.string_at(address, block.size_bytes), block)
        data = bytearray(block.size_bytes)
        if data:
            block.read(0, memoryview(data))
        return cls(data, block)

    @classmethod
    def of_bytes(cls, data: bytes) -> Self:
        return cls(data, Block([len(data)], np.uint8))

    def read(self, start: int, room: memoryview) -> None:
        room[:] = memoryview(self._data)[start : start + room.nbytes]

    def host_address(self) -> int:
        return np.frombuffer(self._data, np.uint8).ctypes.data

    def memory_identity(self) -> object:
        return self._identity
