"""The server that a replay stands for, and the policies that it can run."""

import math
from typing import NamedTuple

from moorage.errors import BadInputError
from moorage.policies.llm.cache import Cache
from moorage.policies.llm.cost import StepCost
from moorage.units import printable

BLOCK_TOKENS = 16


class Server(NamedTuple):
    cache_tokens: int = 16384
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    prefix_caching: bool = True
    cost: StepCost = StepCost()
    # As on a GPU, a step is then scheduled before the one before it has ended.
    async_scheduling: bool = False

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_tokens // BLOCK_TOKENS)

    @property
    def max_model_len(self) -> int:
        """vLLM does not start unless one request of that length fits."""
        return self.cache.blocks * BLOCK_TOKENS


class Policy(NamedTuple):
    is_predictive: bool = False
    watermark: float = 0.0

    def __str__(self) -> str:
        if self.is_predictive:
            return "predictive"
        return f"watermark={self.watermark:g}" if self.watermark else "stock"

    @classmethod
    def parse(cls, text: str) -> "Policy":
        name, has_value, value = (part.strip() for part in text.lower().partition("="))
        if name in ("stock", "predictive") and not has_value:
            return cls(is_predictive=name == "predictive")
        try:
            share = float(value) if name == "watermark" else math.nan
        except ValueError:
            share = math.nan
        if not 0 <= share < 1:
            raise BadInputError(
                f"--policy={printable(text)}: write stock, predictive, or watermark=SHARE with a "
                "share from 0 to below 1, such as watermark=0.1"
            )
        return cls(watermark=share)
