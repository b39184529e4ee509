"""Whether a request starts now or waits, after PKAS: by sampled futures of the cache.

vLLM preempts the request that started last, so a newcomer risks only its own tokens. Waiting for
others to leave lowers that risk, and costs the steps in which its blocks lie idle.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Starting now is compared with starting when so many requests have left.
_DEPARTURES = 1, 2, 6, 18
# A request that waits chooses again with more knowledge, so a fixed delay understates the worth
# of waiting. From 0.2 to 0.5 the results on synthetic traffic are alike.
_IDLE_WEIGHT = 0.4
# Requests within sliding windows do not grow at all.
_LEAST_RATE = 1e-9


class Running(NamedTuple):
    # Those that its end would free.
    blocks: Floats
    blocks_per_token: Floats
    # A row for each sampled future, and a column for each request.
    remaining_tokens: Floats


class Newcomer(NamedTuple):
    blocks: float
    blocks_per_token: float
    # In each future.
    remaining_tokens: Floats
    # Those that a preemption has left in the prefix cache, which the others' growth takes first.
    left_blocks: int = 0


class Prices(NamedTuple):
    # Of a block that lies idle for a step, in a server with a queue.
    idle_s: float
    # Of computing a block, and the share of them that a preemption loses.
    block_s: float
    lost_share: float = 1


class Verdict(NamedTuple):
    """Starting now, against the best delay."""

    # The chance of being preempted.
    risk: float
    gain_s: float
    recompute_s: float

    @property
    def admits(self) -> bool:
        return self.gain_s >= self.recompute_s


RISKLESS = Verdict(0, 0, 0)


class Futures:
    """Of the running requests. Between two departures their blocks grow at a steady rate."""

    def __init__(self, running: Running) -> None:
        order = np.argsort(running.remaining_tokens, axis=1)
        self._departures = np.take_along_axis(running.remaining_tokens, order, 1)
        blocks, growth = running.blocks.take(order), running.blocks_per_token.take(order)
        # Until each departure: the blocks of those that have left, and the growth of the rest.
        self._freed = blocks.cumsum(1) - blocks
        self._rate = running.blocks_per_token.sum() - growth.cumsum(1) + growth
        self._most_grown = (self._rate * self._departures - self._freed).max(0)
        self._earliest, self._latest = self._departures.min(0), self._departures.max(0)
        counts = sorted({min(count, len(running.blocks)) for count in _DEPARTURES})
        later = self._departures[:, [count - 1 for count in counts]].T
        self._delays = np.vstack([np.zeros(len(order)), later])
        self._longest_delay = later.max()

    def __len__(self) -> int:
        return len(self._departures)

    def room_needed(self, blocks_per_token: float, tokens: float) -> float:
        """With so many blocks to spare, a newcomer runs no risk for so many tokens."""
        count = self._earliest.searchsorted(tokens) + 1
        until = np.minimum(self._departures[:, :count], tokens)
        grown = (self._rate[:, :count] + blocks_per_token) * until - self._freed[:, :count]
        return float(grown.max())

    def judge(self, newcomer: Newcomer, free_blocks: float, prices: Prices) -> Verdict:
        blocks, growth, length, left_blocks = newcomer
        # Most departures come when the cache cannot be full, or after the newcomer's own.
        horizon = length.max() + self._longest_delay
        count = self._earliest.searchsorted(horizon) + 1
        peaks = self._most_grown[:count] + growth * np.minimum(self._latest[:count], horizon)
        (tight,) = (peaks > free_blocks - blocks).nonzero()
        if not len(tight):
            return RISKLESS
        # By delay, future and departure: when the cache would be full.
        start = self._delays[:, :, None]
        spare = self._freed[:, tight] + (free_blocks - blocks)
        rate = np.maximum(self._rate[:, tight] + growth, _LEAST_RATE)
        full = np.maximum((spare + growth * start) / rate, start)
        full[full >= self._departures[:, tight]] = np.inf
        until_full = full.min(2) - self._delays
        is_preempted = until_full < length
        if not (preempted := np.count_nonzero(is_preempted[0])):
            return RISKLESS
        run_steps = np.minimum(until_full, length)
        grown = blocks + growth * run_steps
        lost_blocks = (is_preempted * grown).sum(1) / len(self)
        idle_steps = np.minimum(self._delays[1:], run_steps[0]).sum(1) / len(self)
        recompute_s = prices.block_s * prices.lost_share * (lost_blocks[0] - lost_blocks[1:])
        gain_s = _IDLE_WEIGHT * prices.idle_s * grown[0].sum() / len(self) * idle_steps
        if left_blocks:
            taken = np.minimum(self._rate[:, 0] * self._delays[1:], left_blocks)
            gain_s += prices.block_s * taken.sum(1) / len(self)
        best = (recompute_s - gain_s).argmax()
        return Verdict(int(preempted) / len(self), float(gain_s[best]), float(recompute_s[best]))
