"""DTensors, as FSDP and tensor parallelism make them: a local tensor and its place in a whole."""

import functools
import math
from typing import Any

from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from moorage.checkpoint.providers.contract import Block, Region, keeps_own_bytes
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.tensors import TensorBlock


def dtensor_block(tensor: DTensor) -> Block:
    local: Any = tensor._local_tensor
    # The result of a collective that may still be under way.
    local = local.wait() if hasattr(local, "wait") else local
    block: Block = local.__moorage_block__() if keeps_own_bytes(local) else TensorBlock(local)
    shape, block.saved_region = locate(
        tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements)
    )
    if not block.size_bytes:
        block.shape = shape
    elif shape != block.shape:
        raise UnsupportedError(f"its local shape is {block.shape}, and its placements give {shape}")
    return block


@functools.lru_cache(4096)
def locate(whole: tuple[int, ...], mesh: Any, placements: Any) -> tuple[tuple[int, ...], Region]:
    if any(placement.is_partial() for placement in placements):
        raise UnsupportedError("a DTensor with a Partial placement has no value yet; reduce it")
    if mesh.get_coordinate() is None:
        raise UnsupportedError("this rank is not in the DTensor's mesh; leave it out of the state")
    if not _gives_a_box(mesh, placements):
        raise UnsupportedError("this rank's piece of the DTensor is interleaved; redistribute it")
    shape, offsets = compute_local_shape_and_global_offset(whole, mesh, placements)
    if 0 in shape:
        offsets = (0,) * len(whole)
    first_rank = int(mesh.mesh.min())
    scope = f"@{first_rank}" * bool(first_rank)
    return tuple(shape), Region(whole, tuple(offsets), scope, _spell(placements))


def _gives_a_box(mesh: Any, placements: Any) -> bool:
    """FSDP over tensor parallelism strides its shards by just the splits that follow them."""
    for axis, placement in enumerate(placements):
        if (factor := getattr(placement, "split_factor", 1)) > 1:
            later = range(axis + 1, len(placements))
            splits = (mesh.size(n) for n in later if placements[n].is_shard(placement.dim))
            if factor != math.prod(splits):
                return False
    return True


def _spell(placements: Any) -> tuple[str, ...]:
    return tuple("R" if each.is_replicate() else f"S{each.dim}" for each in placements)


def from_local(local: Any, whole: tuple[int, ...], mesh: Any, placements: Any) -> DTensor:
    stride = tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))
    shape: Any = type(local.shape)(whole)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)


def placements_of_factor(parameter: DTensor, shape: tuple[int, ...]) -> list[Any]:
    """For optimizer state of another shape than its parameter's, such as Adafactor's."""

    def survives(placement: Any) -> bool:
        if placement.is_replicate() or len(shape) != parameter.ndim:
            return False
        return bool(shape[placement.dim] == parameter.shape[placement.dim])

    return [each if survives(each) else Replicate() for each in parameter.placements]


def layout_among(
    others: list[DTensor], whole: tuple[int, ...], spelled: list[str]
) -> tuple[Any, Any] | None:
    """A mesh and placements for a DTensor that the state lacks, if the others leave no doubt."""
    alike = {(each.device_mesh, each.placements) for each in others if each.shape == whole}
    as_saved = {layout for layout in alike if _spell(layout[1]) == tuple(spelled)}
    if len(as_saved) == 1:
        return as_saved.pop()
    meshes = {each.device_mesh for each in others if each.device_mesh.ndim == len(spelled)}
    if len(meshes) == 1:
        return meshes.pop(), [Replicate() if s == "R" else Shard(int(s[1:])) for s in spelled]
    return alike.pop() if len(alike) == 1 else None
