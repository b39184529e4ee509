"""Update a subgroup on the device, in memory that is borrowed for one step."""

import itertools

import torch

from moorage.offload import kernels
from moorage.offload.device import Device
from moorage.offload.layout import MASTER
from moorage.offload.work import Part, Planes, gather, scatter

# One going up, one being updated, one coming down.
_MOST_BUFFERS = 3
# For the gradients, a temporary, and FP32 weights.
_ROOMS = 3


class Workspace:
    def __init__(self, device: Device, memory: torch.Tensor, planes: int) -> None:
        self._device, self._rooms = device, memory[:_ROOMS].unbind()
        self.buffers = memory[_ROOMS:].view(-1, planes, memory.shape[1]).unbind()

    @classmethod
    def borrow(
        cls, device: Device, place: torch.device, capacity: int, planes: int
    ) -> "Workspace | None":
        """In the job's thread, whose allocations can use what its backward pass has freed."""
        # A page more for the allocator's rounding.
        fitting = (device.free_bytes() // (4 * capacity) - _ROOMS - 1) // planes
        for count in range(min(fitting, _MOST_BUFFERS), 0, -1):
            try:
                shape = _ROOMS + count * planes, capacity
                return cls(device, torch.empty(shape, dtype=torch.float32, device=place), planes)
            except torch.cuda.OutOfMemoryError:
                continue
        return None

    def update(self, parts: list[Part], planes: Planes) -> None:
        """For one thread at a time. It allocates nothing, so memory cannot run out half-way."""
        gradients, spare, wide = self._rooms
        weights = planes.get(MASTER, wide)
        with self._device.computing(sum(part.size for part in parts)):
            for part in parts:
                update = part.update
                if MASTER not in planes:
                    gather(part.of(weights), update.weights, part.start)
                elif update.may_have_changed:
                    rounded, now = spare.view(update.weights.dtype)[: 2 * part.size].chunk(2)
                    gather(now, update.weights, part.start)
                    master, mask = part.of(weights), part.of(gradients).view(torch.bool)
                    rooms = part.of(wide), mask[: part.size]
                    kernels.follow_weights(master, now, rounded.copy_(master), *rooms)
                gather(part.of(gradients), update.gradient, part.start)
            for run in _runs(parts):
                state = {name: run.of(plane) for name, plane in planes.items()}
                rooms = run.of(weights), run.of(gradients)
                kernels.stepwise(*rooms, state, run.update.terms, run.of(spare), self._device.root)
            for part in parts:
                scatter(part.of(weights), part.update.weights, part.start)


def _runs(parts: list[Part]) -> list[Part]:
    """Neighbours with the same terms share their launches, across the padding between them."""
    runs = parts[:1]
    for before, part in itertools.pairwise(parts):
        if part.offset == before.padded_end and part.update.terms == before.update.terms:
            runs[-1] = runs[-1]._replace(size=part.offset + part.size - runs[-1].offset)
        else:
            runs.append(part)
    return runs
