"""What one step has to do to each parameter, and to each subgroup."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moorage.checkpoint.providers.strides import slices_over
from moorage.offload.layout import Home, Subgroup, in_vectors

# By name, a subgroup's pages as FP32.
Planes = dict[str, torch.Tensor]
# A target, and what is copied into it.
Pair = tuple[torch.Tensor, torch.Tensor]


class Terms(NamedTuple):
    step: float
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool


@dataclass(eq=False, slots=True)
class Update:
    """One parameter's. The tensors are plain, detached, and this rank's."""

    home: Home
    weights: torch.Tensor
    gradient: torch.Tensor
    terms: Terms
    # If so, a weight that its master does not round to takes the master's place.
    may_have_changed: bool = True


class Part(NamedTuple):
    """The elements of an update that lie in one subgroup."""

    update: Update
    start: int
    size: int
    offset: int

    @property
    def padded_end(self) -> int:
        return self.offset + in_vectors(self.size)

    def of(self, plane: torch.Tensor) -> torch.Tensor:
        return plane[self.offset : self.offset + self.size]


class Task(NamedTuple):
    subgroup: Subgroup
    parts: list[Part]


def tasks_for(updates: list[Update]) -> list[Task]:
    parts: dict[Subgroup, list[Part]] = {}
    for update in updates:
        for start, size, subgroup, offset in update.home.segments:
            parts.setdefault(subgroup, []).append(Part(update, start, size, offset))
    return [
        Task(subgroup, sorted(parts[subgroup], key=lambda part: part.offset))
        for subgroup in sorted(parts, key=lambda subgroup: subgroup.number)
    ]


def in_rounds(updates: list[Update]) -> list[list[Update]]:
    """Parameters that share memory are updated one after the other, as torch does it."""
    spans = sorted((*_span(each.weights), at) for at, each in enumerate(updates))
    clusters: list[list[int]] = []
    reach = 0
    for first, end, at in spans:
        if first >= reach:
            clusters.append([])
        clusters[-1].append(at)
        reach = max(reach, end)
    rounds: list[list[Update]] = [[] for _ in range(max(map(len, clusters), default=0))]
    for cluster in clusters:
        for turn, at in enumerate(sorted(cluster)):
            rounds[turn].append(updates[at])
    return rounds


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + reach_of(tensor) * tensor.itemsize


def reach_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last, with the gaps."""
    if not tensor.numel() or tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def gathering(flat: torch.Tensor, tensor: torch.Tensor, start: int) -> Iterator[Pair]:
    """The copies that fill `flat` with the tensor's elements from `start` on, in C order."""
    if tensor.is_contiguous():
        yield flat, tensor.view(-1)[start : start + len(flat)]
        return
    for index in slices_over(tuple(tensor.shape), start, start + len(flat)):
        piece = tensor[index]
        yield flat[: piece.numel()].view(piece.shape), piece
        flat = flat[piece.numel() :]


def gather(flat: torch.Tensor, tensor: torch.Tensor, start: int) -> torch.Tensor:
    for target, source in gathering(flat, tensor, start):
        target.copy_(source)
    return flat


def scatter(flat: torch.Tensor, tensor: torch.Tensor, start: int) -> None:
    for source, target in gathering(flat, tensor, start):
        target.copy_(source)
