"""This rank's piece of a parameter, and of what is laid out like it, under FSDP2 or without."""

from typing import Any

import torch

from moorage.checkpoint.targets import is_dtensor


def local_of(tensor: Any, parameter: Any) -> torch.Tensor:
    """The plain tensor that goes with this rank's piece of the parameter."""
    if is_dtensor(tensor) and not is_dtensor(parameter):
        tensor = tensor.full_tensor()
    elif is_dtensor(tensor):
        if tensor.placements != parameter.placements:
            tensor = tensor.redistribute(placements=parameter.placements)
        tensor = tensor._local_tensor
    elif is_dtensor(parameter):
        from moorage.checkpoint.providers.dtensors import locate

        shape, region = locate(tuple(parameter.shape), parameter.device_mesh, parameter.placements)
        tensor = tensor[
            (*(slice(at, at + n) for at, n in zip(region.offsets, shape, strict=True)),)
        ]
    # The result of a collective that may still be under way.
    local: torch.Tensor = tensor.wait() if hasattr(tensor, "wait") else tensor
    return local


def laid_out_like(parameter: Any, local: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # Not from_local, which would copy a shard that FSDP2 keeps on the CPU to the mesh's device.
    whole = torch.empty(parameter.shape, device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), local.dtype)
    spec = DTensorSpec(parameter.device_mesh, parameter.placements, meta)
    laid_out: torch.Tensor = torch.distributed.tensor.DTensor(local, spec, requires_grad=False)
    return laid_out
