"""Which of a snapshot's tensors may be copied after the call: those that only a step writes to."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch

from moorage.checkpoint.capture import fence
from moorage.checkpoint.providers.contract import Block
from moorage.checkpoint.providers.tensors import TensorBlock
from moorage.checkpoint.snapshot import Snapshot


class Deferred(NamedTuple):
    name: str
    # The optimizer's own tensor, and its count of writes at the call.
    owned: torch.Tensor
    version: int


def deferrable(
    snapshot: Snapshot, restless: Container[str]
) -> tuple[dict[Block, Deferred], list[Any]]:
    """And the modules that hold parameters. `restless` names what changed in an earlier copy."""
    in_state = [each for each in snapshot.objects if isinstance(each, torch.optim.Optimizer)]
    if not (optimizers := {*in_state, *fence.habits}):
        return {}, []
    modules = _with_parameters([o for o in snapshot.objects if isinstance(o, torch.nn.Module)])
    owned = _owned_by(optimizers, modules)
    found: dict[Block, Deferred] = {}
    for name, block in snapshot.blocks.items():
        if type(block) is TensorBlock and block.size_bytes and name not in restless:
            tensor = block.tensor
            match = owned.get(tensor.data_ptr())
            # A larger tensor that begins there, such as a flat buffer, holds other things too.
            if match and _covers(match[1], tensor) and (tensor.is_cpu or tensor.is_cuda):
                found[block] = Deferred(name, match[0], match[0]._version)
    return found, modules


def _covers(local: torch.Tensor, tensor: torch.Tensor) -> bool:
    return local is tensor or (local.shape == tensor.shape and local.stride() == tensor.stride())


def _with_parameters(waiting: list[Any]) -> list[Any]:
    found, seen = [], set()
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            waiting += module.__dict__["_modules"].values()
            if len(module.__dict__["_parameters"]):
                found.append(module)
    return found


def _ids_in(modules: Iterable[Any]) -> set[int]:
    return {id(each) for module in modules for each in module.__dict__["_parameters"].values()}


def _calm(optimizer: Any, seen: fence.Habits, modules: list[Any]) -> Container[int]:
    """The ids of the parameters that only steps seem to write to."""
    if seen.still is not None:
        return seen.still
    if seen.has_stepped:
        return ()  # The next step will show.
    fence.note_versions(optimizer, seen)
    return _ids_in(modules)


def _owned_by(
    optimizers: set[Any], modules: list[Any]
) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """By address: the optimizer's tensor, and the plain one that holds its bytes on this rank."""
    renormed = _ids_in(m for m in modules if m.__dict__.get("max_norm") is not None)
    tensors: list[Any] = []
    unsafe = []
    for optimizer in optimizers:
        # A wrapper that never ran Optimizer.__init__ fires no hook; the optimizer inside it does.
        if not getattr(type(optimizer).step, "hooked", False):
            continue
        seen = fence.habits.setdefault(optimizer, fence.Habits())
        calm = _calm(optimizer, seen, modules)
        for group in optimizer.param_groups:
            if _may_miss_the_fence(group, seen):
                unsafe += group["params"]
                continue
            for parameter in group["params"]:
                state, key = optimizer.state.get(parameter), id(parameter)
                # One that the optimizer never updates, as in a target network, is someone else's.
                is_trained = parameter.requires_grad and (state or key in seen.updated)
                is_calm = is_trained and key in calm and key not in renormed
                (tensors if is_calm else unsafe).append(parameter)
                if isinstance(state, dict):
                    tensors += state.values()
    owned = {}
    for tensor in tensors:
        if (local := _local(tensor)) is not None:
            owned[local.data_ptr()] = tensor, local
    for tensor in unsafe:
        if (local := _local(tensor)) is not None:
            owned.pop(local.data_ptr(), None)
    return owned


def _may_miss_the_fence(group: dict[str, Any], seen: fence.Habits) -> bool:
    """Mid-step it has been passed. A CUDA graph, maybe recorded earlier, never comes to it."""
    if seen.is_stepping or seen.is_graphed or group.get("capturable"):
        return True
    return not seen.has_stepped and any(parameter.is_cuda for parameter in group["params"])


def _local(tensor: Any) -> torch.Tensor | None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        # A DTensor's own address is 0.
        tensor = getattr(tensor, "_local_tensor", None)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
    is_plain = tensor.layout == torch.strided and not tensor.is_inference()
    return tensor if is_plain else None
