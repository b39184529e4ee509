"""DTensors, as FSDP and tensor parallelism make them: a local tensor and its place in a whole."""

import functools
from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from moorage.checkpoint.providers.contract import Block, Region
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.tensors import TensorBlock


def dtensor_block(tensor: DTensor) -> Block:
    local: Any = tensor._local_tensor
    # The result of a collective that may still be under way.
    block = TensorBlock(local.wait() if hasattr(local, "wait") else local)
    block.written_through = tensor
    shape, block.saved_region = _locate(
        tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements)
    )
    if not block.size_bytes:
        block.shape = shape
    elif shape != block.shape:
        raise UnsupportedError(f"its local shape is {block.shape}, and its placements give {shape}")
    return block


@functools.lru_cache(4096)
def _locate(whole: tuple[int, ...], mesh: Any, placements: Any) -> tuple[tuple[int, ...], Region]:
    if any(placement.is_partial() for placement in placements):
        raise UnsupportedError("a DTensor with a Partial placement has no value yet; reduce it")
    if mesh.get_coordinate() is None:
        raise UnsupportedError("this rank is not in the DTensor's mesh; leave it out of the state")
    shape, offsets = compute_local_shape_and_global_offset(whole, mesh, placements)
    if 0 in shape:
        offsets = (0,) * len(whole)
    first_rank = int(mesh.mesh.min())
    spelled = tuple("R" if each.is_replicate() else f"S{each.dim}" for each in placements)
    return tuple(shape), Region(whole, tuple(offsets), f"@{first_rank}" * bool(first_rank), spelled)
