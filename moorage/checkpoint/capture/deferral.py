"""Which of a snapshot's tensors may be copied after the call: those that only a step writes to."""

from collections.abc import Container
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


def deferrable(snapshot: Snapshot, restless: Container[str]) -> dict[Block, Deferred]:
    """`restless` names the arrays that were caught changing during an earlier capture."""
    in_state = [each for each in snapshot.objects if isinstance(each, torch.optim.Optimizer)]
    if not (optimizers := {*in_state, *fence.habits}):
        return {}
    owned = _owned_by(optimizers, *_parameters_in(modules_of(snapshot)))
    found: dict[Block, Deferred] = {}
    for name, block in snapshot.blocks.items():
        if type(block) is TensorBlock and block.size_bytes and name not in restless:
            tensor = block.tensor
            match = owned.get(tensor.data_ptr())
            # A larger tensor that begins there, such as a flat buffer, holds other things too.
            if match and _covers(match[1], tensor) and (tensor.is_cpu or tensor.is_cuda):
                found[block] = Deferred(name, match[0], match[0]._version)
    return found


def modules_of(snapshot: Snapshot) -> list[torch.nn.Module]:
    return [
        each
        for each in snapshot.objects
        # A scripted module takes no hooks.
        if isinstance(each, torch.nn.Module) and not isinstance(each, torch.jit.ScriptModule)
    ]


def _covers(local: torch.Tensor, tensor: torch.Tensor) -> bool:
    return local is tensor or (local.shape == tensor.shape and local.stride() == tensor.stride())


def _parameters_in(modules: list[Any]) -> tuple[set[int], set[int]]:
    """The ids of all parameters, and of those that an Embedding's `max_norm` rewrites."""
    visible: set[int] = set()
    renormed: set[int] = set()
    seen = set()
    waiting = list(modules)
    while waiting:
        if (module := waiting.pop()) is None or id(module) in seen:
            continue
        seen.add(id(module))
        fields = module.__dict__
        waiting += fields["_modules"].values()
        visible.update(map(id, fields["_parameters"].values()))
        if fields.get("max_norm") is not None:
            renormed.update(map(id, fields["_parameters"].values()))
    return visible, renormed


def _owned_by(
    optimizers: set[Any], visible: set[int], renormed: set[int]
) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """By address: the optimizer's tensor, and the plain one that holds its bytes on this rank."""
    tensors: list[Any] = []
    unsafe = []
    for optimizer in optimizers:
        seen = fence.habits.get(optimizer) or fence.Habits()
        # A wrapper that never ran Optimizer.__init__ fires no hook; the optimizer inside it does.
        if not getattr(type(optimizer).step, "hooked", False):
            continue
        calm = visible if seen.still is None else seen.still
        for group in optimizer.param_groups:
            # Mid-step, the fence has been passed. A step in a CUDA graph never comes to it.
            if seen.is_stepping or group.get("capturable"):
                unsafe += group["params"]
                continue
            for parameter in group["params"]:
                is_calm = id(parameter) in calm and id(parameter) not in renormed
                (tensors if is_calm else unsafe).append(parameter)
                if isinstance(state := optimizer.state.get(parameter), dict):
                    tensors += state.values()
    owned = {}
    for tensor in tensors:
        if (local := _local(tensor)) is not None:
            owned[local.data_ptr()] = tensor, local
    for tensor in unsafe:
        if (local := _local(tensor)) is not None:
            owned.pop(local.data_ptr(), None)
    return owned


def _local(tensor: Any) -> torch.Tensor | None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        # A DTensor's own address is 0.
        tensor = getattr(tensor, "_local_tensor", None)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
    is_plain = tensor.layout == torch.strided and not tensor.is_inference()
    return tensor if is_plain else None
