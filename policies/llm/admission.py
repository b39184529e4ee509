"""Whether a request starts now or waits, after PKAS: by sampled futures of the cache.

vLLM preempts the request that started last, so a newcomer risks only its own tokens. Waiting for
others to leave lowers that risk, and costs the steps in which its blocks lie idle.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.policies.llm.cost import StepCost

Floats = NDArray[np.float64]

# Starting now is compared with starting when so many requests have left.
_DEPARTURES = 1, 2, 4, 8
# A request that waits chooses again with more knowledge, so a fixed delay understates the worth
# of waiting. From 0.3 to 0.7 the results on synthetic traffic are alike.
_IDLE_WEIGHT = 0.5


class Batch(NamedTuple):
    """The running requests, and last the one that asks."""

    # Those that its end would free.
    blocks: Floats
    blocks_per_token: Floats
    # A row for each sampled future.
    remaining_tokens: Floats


class Prices(NamedTuple):
    # Of a block that lies idle for a step, in a server with a queue.
    idle_s: float
    # Of losing a block of the request that asks.
    recompute_s: float

    @classmethod
    def of(cls, cost: StepCost, cache_blocks: int, recomputed_tokens_per_block: float) -> "Prices":
        return cls(cost.step_s / cache_blocks, cost.token_s * recomputed_tokens_per_block)


class Verdict(NamedTuple):
    """Starting now, against the best delay."""

    # The chance of being preempted.
    risk: float
    gain_s: float
    recompute_s: float

    @property
    def admits(self) -> bool:
        return self.gain_s >= self.recompute_s


def judge(batch: Batch, free_blocks: float, prices: Prices) -> Verdict:
    if len(batch.blocks) == 1:
        return Verdict(0, 0, 0)
    future = _Future(batch, free_blocks)
    run_steps, lost_blocks = future.start_after(np.zeros((1, len(batch.remaining_tokens))))
    if not lost_blocks.any():
        return Verdict(0, 0, 0)
    counts = sorted({min(count, len(batch.blocks) - 1) for count in _DEPARTURES})
    delays = future.departures[:, [-count for count in counts]].T
    _, lost_later = future.start_after(delays)
    recompute_s = prices.recompute_s * (lost_blocks.mean() - lost_later.mean(1))
    grown_blocks = batch.blocks[-1] + batch.blocks_per_token[-1] * run_steps.mean()
    idle_steps = np.minimum(delays, run_steps).mean(1)
    gain_s = _IDLE_WEIGHT * prices.idle_s * grown_blocks * idle_steps
    best = np.argmax(recompute_s - gain_s)
    return Verdict(float((lost_blocks > 0).mean()), float(gain_s[best]), float(recompute_s[best]))


class _Future:
    """Between two departures the cache fills at a steady rate, so only those moments are seen."""

    def __init__(self, batch: Batch, free_blocks: float) -> None:
        others = batch.remaining_tokens[:, :-1]
        order = np.argsort(-others, axis=1)
        # The latest first, so that each running sum is over those still there.
        self.departures = np.take_along_axis(others, order, 1)
        self._blocks, self._growth = batch.blocks[-1], batch.blocks_per_token[-1]
        self._length = batch.remaining_tokens[:, -1]
        room = free_blocks + batch.blocks[:-1].sum() - self._blocks
        self._spare = room - batch.blocks.take(order).cumsum(1)
        self._rate = batch.blocks_per_token.take(order).cumsum(1) + self._growth

    def start_after(self, delays: Floats) -> tuple[Floats, Floats]:
        """For each row of delays and each future: the steps that it runs, and the blocks lost."""
        start = delays[:, :, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            full = np.maximum((self._spare + self._growth * start) / self._rate, start)
        until_full = full.min(2, where=full < self.departures, initial=np.inf) - delays
        is_preempted = until_full < self._length
        run_steps = np.minimum(until_full, self._length)
        return run_steps, is_preempted * (self._blocks + self._growth * run_steps)
