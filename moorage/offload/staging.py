"""Host memory through which the CPU updates parameters that are on a device."""

import dataclasses

import torch

from moorage.offload.cache import private_memory
from moorage.offload.layout import MASTER
from moorage.offload.work import Pair, Part, gathering


class Staging:
    """One subgroup's gradients and weights, in their own dtypes."""

    def __init__(self, capacity: int) -> None:
        self.memory = torch.frombuffer(private_memory(8 * capacity), dtype=torch.float32)
        self._gradients, self._weights = self.memory.chunk(2)

    def stage(self, parts: list[Part]) -> tuple[list[Pair], list[Part], list[Pair]]:
        """What must come down, the same parts over the host's copies, and what then goes up."""
        down: list[Pair] = []
        up: list[Pair] = []
        staged = []
        for part in parts:
            update = part.update
            # Whole vectors, so that each element is rounded as the device would round it.
            room, size = slice(part.offset, part.padded_end), part.padded_end - part.offset
            gradient = self._gradients[room].view(update.gradient.dtype)[:size]
            weights = self._weights[room].view(update.weights.dtype)[:size]
            down += gathering(gradient[: part.size], update.gradient, part.start)
            pairs = list(gathering(weights[: part.size], update.weights, part.start))
            if update.may_have_changed or MASTER not in update.home.kind.names:
                down += pairs
            up += [(there, here) for here, there in pairs]
            copy = dataclasses.replace(update, weights=weights, gradient=gradient)
            staged.append(Part(copy, 0, size, part.offset))
        return down, staged, up
