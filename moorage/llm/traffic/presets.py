"""Synthetic traffic: seeded draws from a few round quantiles of each kind's lengths."""

from typing import NamedTuple

import numpy as np

from moorage.errors import BadInputError
from moorage.llm.traffic.requests import Traffic

DEFAULT_COUNT = 2000
_MOST = 10_000_000


class Shape(NamedTuple):
    """Lengths by the share of requests that are no longer. Prompt and output are independent."""

    prompt: dict[float, int]
    output: dict[float, int]


PRESETS = {
    # After Azure's conversation trace of 2023.
    "chat": Shape(
        {0: 10, 0.05: 180, 0.25: 400, 0.5: 1000, 0.75: 1200, 0.9: 2700, 0.95: 4000, 1: 4200},
        {0: 10, 0.05: 40, 0.25: 85, 0.5: 130, 0.75: 400, 0.95: 450, 0.99: 600, 1: 1000},
    ),
    # After Vidur's trace of arXiv summaries.
    "long-prompt": Shape(
        {0: 70, 0.05: 750, 0.25: 2000, 0.5: 2700, 0.75: 3400, 0.95: 3800, 1: 4000},
        {0: 30, 0.05: 60, 0.25: 115, 0.5: 170, 0.75: 240, 0.9: 370, 0.95: 740, 1: 4000},
    ),
    # arXiv 2605.19775 has most prompts at 50 to 150 tokens, and 45% of outputs over 5,000.
    # The other quantiles are assumed.
    "reasoning": Shape(
        {0: 20, 0.1: 50, 0.85: 150, 1: 500},
        {0: 300, 0.05: 1200, 0.25: 2600, 0.55: 5000, 0.85: 10_000, 0.97: 16_000, 1: 30_000},
    ),
}


def draw(name: str, count: int | None, seed: int) -> Traffic:
    """A larger count only adds requests."""
    count = count or DEFAULT_COUNT
    if count > _MOST:
        raise BadInputError(f"{count:,} requests are too many to draw; give at most {_MOST:,}")
    shares = np.random.default_rng(seed % 2**64).random((count, 2))
    prompts, outputs = (
        np.rint(np.exp(np.interp(share, list(knots), np.log(list(knots.values())))))
        for share, knots in zip(shares.T, PRESETS[name], strict=True)
    )
    return Traffic(name, prompts.astype(np.int64), outputs.astype(np.int64), synthetic=True)
