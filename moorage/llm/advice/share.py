"""The part of one GPU that is enough for a small model."""

import bisect
import math
from typing import NamedTuple

from moorage.llm.advice import capacity, ranking
from moorage.llm.advice.memory import CONTEXT_BYTES, GIB
from moorage.llm.advice.ranking import Question, Ranked

# Parts of a GPU's memory. A larger model keeps all of its arithmetic busy, so nobody gains.
_MOST_WEIGHTS, _MOST_OF_MEMORY = 1 / 8, 1 / 2
# What a share must give of the whole GPU's throughput.
_OF_THROUGHPUT = 0.9
# A job that passes its share is ended, so the model's error needs room.
_SPARE_BYTES, _SPARE_SHARE = GIB // 2, 0.05


class Share(NamedTuple):
    gib: int
    # vLLM's flags for it.
    utilization: float
    cache_bytes: int
    ranked: Ranked


def share(question: Question, whole: Ranked) -> Share | None:
    """For one replica of that layout. It counts all that nvidia-smi would show."""
    if whole.layout.tp * whole.layout.pp > 1 or not question.gpu.shareable:
        return None
    budget, block_bytes = whole.replica.budget, whole.replica.block_bytes
    if budget.weights > _MOST_WEIGHTS * question.gpu.memory_bytes:
        return None
    fixed_bytes = budget.weights + budget.activations + budget.libraries + budget.graphs
    # Releases differ in what they keep for a request, and the share is to serve them all.
    least_blocks = capacity.request_blocks(
        whole.replica.cache, whole.engine.max_model_len, 1, whole.engine._replace(later=True)
    )

    def within(gib: int) -> Share | None:
        usable_bytes = gib * GIB * (1 - _SPARE_SHARE) - _SPARE_BYTES - CONTEXT_BYTES
        cache_bytes = int(min(usable_bytes - fixed_bytes, budget.cache)) >> 20 << 20
        cache = whole.replica.cache._replace(blocks=cache_bytes // block_bytes - 1)
        if cache.blocks < least_blocks:
            return None
        replica = whole.replica._replace(cache=cache)
        ranked = ranking.timed(question, whole.layout._replace(dp=1), replica, whole.engine)
        if ranked.pace.tokens_a_s < _OF_THROUGHPUT * whole.pace.tokens_a_s:
            return None
        utilization = math.floor(1000 * usable_bytes / question.gpu.memory_bytes) / 1000
        return Share(gib, max(0.001, utilization), cache_bytes, ranked)

    sizes = range(1, int(question.gpu.memory_gib * _MOST_OF_MEMORY) + 1)
    least = bisect.bisect(sizes, False, key=lambda gib: within(gib) is not None)
    return within(sizes[least]) if least < len(sizes) else None
