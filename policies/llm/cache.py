"""vLLM's KV cache: one pool of blocks, of which a request takes some for each group of layers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Group(NamedTuple):
    """Layers that share a block table."""

    block_tokens: int = 16
    # Only so many of the latest tokens are kept: 1 for a recurrent state, None for all.
    window: int | None = None


class Cache(NamedTuple):
    # Those that requests can have. vLLM keeps one more for itself.
    blocks: int
    groups: tuple[Group, ...] = (Group(),)

    def blocks_for(self, tokens: ArrayLike) -> NDArray[np.int64]:
        """What a request with so many tokens holds while it decodes."""
        tokens = np.asarray(tokens, np.int64)
        held = np.zeros_like(tokens)
        for block_tokens, window in self.groups:
            blocks = -(-tokens // block_tokens)
            if window is not None:
                # A window seldom starts where a block does.
                blocks = np.minimum(blocks, -(-(window - 1) // block_tokens) + 1)
            held += blocks
        return held

    def blocks_of(self, tokens: int) -> int:
        """The same for one request, ten times as quickly."""
        return sum(
            -(-tokens // size) if window is None else -(-min(tokens, window - 1 + size) // size)
            for size, window in self.groups
        )

    def mean_blocks_for(self, tokens: NDArray[np.float64]) -> NDArray[np.float64]:
        """The same on average over a block, and so without steps."""
        held = np.zeros_like(tokens)
        for block_tokens, window in self.groups:
            kept = tokens if window is None else np.minimum(tokens, window)
            held += (kept - 1) / block_tokens + (1 if window else 0.5 + 0.5 / block_tokens)
        return held
