"""Dense torch tensors. Imported only for a state or a checkpoint that holds one."""

import ctypes
import math

import torch

from moorage.checkpoint.providers import dtypes
from moorage.checkpoint.providers.contract import Block, Bytes
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.strides import elements_over, slices_over

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def from_bytes(data: Bytes, dtype: str, shape: list[int]) -> torch.Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtypes.read_torch(dtype), device="cpu")
    flat = torch.frombuffer(data, dtype=dtypes.read_torch(dtype))
    return flat if len(shape) == 1 else flat.view(shape)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    # Not reshape: a dimension of one may keep a stride that view(uint8) refuses.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


class TensorBlock(Block):
    """Never calls `numpy()`, which would stop the job's storage from ever being resized."""

    saved_kind = "tensor"
    # Asked once, and not at the call to save: the asking lets go of the GIL.
    _dense: bool | None = None

    def __init__(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in _PLAIN:
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise UnsupportedError(
                    f"a {type(tensor).__name__} is not a plain tensor; see moorage.register"
                )
            if torch.nn.parameter.is_lazy(tensor):
                raise UnsupportedError("the tensor has no data yet")
        if tensor.is_meta:
            raise UnsupportedError("the tensor has no data yet")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise UnsupportedError("sparse, quantized and nested tensors are not supported")
        # Detached, it keeps today's storage even if the parameter is given another.
        self.tensor = tensor.detach() if tensor.requires_grad else tensor
        self.shape, self.size_bytes = tuple(tensor.shape), tensor.nbytes
        self.saved_dtype = dtypes.spell_torch(tensor.dtype)

    def read(self, start: int, room: memoryview) -> None:
        if room.nbytes:
            torch.frombuffer(room, dtype=torch.uint8).copy_(self.bytes_at(start, room.nbytes))

    def bytes_at(self, start: int, size_bytes: int) -> torch.Tensor:
        """On the tensor's own device, and without a copy if it is dense."""
        if self._is_dense():
            return _bytes_of(self.tensor)[start : start + size_bytes]
        first, end, wanted = elements_over(start, size_bytes, self.tensor.itemsize)
        parts = [_bytes_of(self.tensor[index]) for index in slices_over(self.shape, first, end)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts))[wanted]

    def write(self, start: int, data: memoryview) -> None:
        if not data.nbytes:
            return
        tensor = self.tensor
        room = bytearray(data) if data.readonly else data
        if (address := self.host_address()) is not None:
            ctypes.memmove(
                address + start, ctypes.byref(ctypes.c_char.from_buffer(room)), data.nbytes
            )
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
            return
        self.write_tensor(start, torch.frombuffer(room, dtype=torch.uint8))

    def write_tensor(self, start: int, given: torch.Tensor) -> None:
        """As `write`, from bytes on any device."""
        with torch.inference_mode() if self.tensor.is_inference() else torch.no_grad():
            if self._is_dense():
                self.bytes_at(start, given.numel()).copy_(given)
            else:
                self._write_strided(start, given)

    def _write_strided(self, start: int, given: torch.Tensor) -> None:
        item_bytes = self.tensor.itemsize
        first, end, wanted = elements_over(start, given.numel(), item_bytes)
        # A copy is aligned, and holds the rest of an element that the range cuts through.
        whole = self.bytes_at(first * item_bytes, (end - first) * item_bytes).clone()
        whole[wanted] = given
        elements = whole.view(self.tensor.dtype)
        for index in slices_over(self.shape, first, end):
            target = self.tensor[index]
            count = math.prod(target.shape)
            target.copy_(elements[:count].view(target.shape))
            elements = elements[count:]

    def _is_dense(self) -> bool:
        if self._dense is None:
            # A conjugate or negated view looks contiguous, but its memory holds other values.
            tensor = self.tensor
            self._dense = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        return self._dense

    def host_address(self) -> int | None:
        return self.tensor.data_ptr() if self.tensor.is_cpu and self._is_dense() else None

    def memory_identity(self) -> object:
        tensor = self.tensor
        view = None if self._is_dense() else (tensor.stride(), tensor.is_conj(), tensor.is_neg())
        return tensor.data_ptr(), tensor.get_device(), self.shape, self.saved_dtype, view

    def can_be_written(self) -> bool:
        if self._is_dense():
            return True
        steps = zip(self.shape, self.tensor.stride(), strict=True)
        return all(stride or size == 1 for size, stride in steps)

    def takes_loose_writes(self) -> bool:
        return self.tensor.is_cpu and self._is_dense()
