"""Dense torch tensors. Imported only for a state or a checkpoint that holds one."""

import torch

from moorage.checkpoint.providers import Bytes, UnsupportedError

_SAFETENSORS = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip
_NAMES = {f"torch.{name}": spelled for spelled, name in _SAFETENSORS.items()}


def _read(spelled: str) -> torch.dtype:
    dtype = vars(torch).get(_SAFETENSORS.get(spelled, spelled.removeprefix("torch.")))
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"this release of torch has no dtype {spelled}")
    return dtype


class Tensors:
    name = "tensor"

    def describe(self, value: torch.Tensor) -> tuple[str, list[int], int]:
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedError(f"a {type(value).__name__} is not supported; use plain tensors")
        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            raise UnsupportedError("the tensor has no data yet")
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise UnsupportedError("sparse, quantized and nested tensors are not supported")
        dtype = str(value.dtype)
        return _NAMES.get(dtype, dtype), list(value.shape), value.numel() * value.element_size()

    def identity(self, value: torch.Tensor) -> object:
        view = value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
        return value.device, value.data_ptr(), view

    def to_bytes(self, value: torch.Tensor) -> Bytes:
        # A conjugate or negated view looks contiguous, but its memory holds other values.
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # Not reshape: a dimension of one may keep a stride that view(uint8) refuses.
        return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()

    def from_bytes(self, data: Bytes, dtype: str, shape: list[int]) -> torch.Tensor:
        if not data.size:
            return torch.empty(shape, dtype=_read(dtype), device="cpu")
        return torch.from_numpy(data).view(_read(dtype)).reshape(shape)

    def is_writable(self, value: torch.Tensor) -> bool:
        steps = zip(value.shape, value.stride(), strict=True)
        return not value.numel() or all(stride or size == 1 for size, stride in steps)

    def assign(self, target: torch.Tensor, value: torch.Tensor) -> None:
        with torch.inference_mode() if target.is_inference() else torch.no_grad():
            target.copy_(value)
