"""The KV cache that vLLM builds in a replica's spare memory, and what it logs of it."""

import bisect
from collections import defaultdict
from typing import NamedTuple

from moorage.llm.advice import memory, sharding
from moorage.llm.advice.engine import Engine
from moorage.llm.advice.memory import FITTED, Budget, Overheads
from moorage.llm.advice.shapes import Model
from moorage.llm.advice.sharding import Layout, Stage
from moorage.policies.llm.cache import Cache, Group

BLOCK_TOKENS = Group().block_tokens


class Replica(NamedTuple):
    stages: list[Stage]
    budgets: list[Budget]
    # The place of the stage that has room for the fewest blocks, and a block's size there.
    tightest: int
    block_bytes: int
    cache: Cache

    @property
    def budget(self) -> Budget:
        return self.budgets[self.tightest]


def token_bytes(model: Model, tp: int, engine: Engine) -> int:
    """In one layer, on one GPU."""
    _, kv_heads, key_size, value_size, latent_size = model.attention
    # Every GPU has all of a latent, and at least one KV head.
    values = latent_size or max(1, kv_heads // tp) * (key_size + value_size)
    return values * engine.cache_dtype_bytes


def replica(
    model: Model, layout: Layout, engine: Engine, gpu_bytes: int, fitted: Overheads = FITTED
) -> Replica:
    stages, groups = sharding.stages(model, layout), _groups(model)
    budgets = [memory.budget(model, each, layout.tp, engine, gpu_bytes, fitted) for each in stages]
    page_bytes = BLOCK_TOKENS * token_bytes(model, layout.tp, engine)
    block_bytes = [
        page_bytes * max(sum(at in stage.places for at in places) for _, places in groups)
        for stage in stages
    ]
    blocks, tightest = min(
        (budget.cache / size, at)
        for at, (budget, size) in enumerate(zip(budgets, block_bytes, strict=True))
    )
    cache = Cache(max(0, int(blocks) - 1), tuple(Group(window=window) for window, _ in groups))
    return Replica(stages, budgets, tightest, block_bytes[tightest], cache)


def _groups(model: Model) -> list[tuple[int | None, list[int]]]:
    """Each group's window and layers. Groups are of one size, so the last ones may be padded."""
    by_window = defaultdict(list)
    for at, layer in enumerate(model.layers):
        by_window[layer.window].append(at)
    counts = [len(places) for places in by_window.values()]
    size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return [
        (window, places[first::step])
        for window, places in by_window.items()
        for step in (-(-len(places) // size),)
        for first in range(step)
    ]


def request_blocks(cache: Cache, tokens: int, pp: int, engine: Engine) -> int:
    """The most that vLLM allows for a request: a window grows by the prompt's chunks in flight."""
    in_flight = engine.max_num_batched_tokens * (pp + 1 if engine.later else 1)
    groups = tuple(
        group if group.window is None else group._replace(window=group.window + in_flight)
        for group in cache.groups
    )
    return int(Cache(cache.blocks, groups).blocks_for(tokens))


def longest_request(cache: Cache, pp: int, engine: Engine) -> int:
    """In tokens, up to --max-model-len."""
    lengths = range(1, engine.max_model_len + 1)
    return bisect.bisect(lengths, cache.blocks, key=lambda n: request_blocks(cache, n, pp, engine))


def logged(cache: Cache, pp: int, engine: Engine) -> tuple[int, float]:
    """vLLM's `GPU KV cache size` in tokens, and its `Maximum concurrency`."""
    # It counts the block that it keeps for itself.
    whole = cache._replace(blocks=cache.blocks + 1)
    concurrency = whole.blocks / request_blocks(whole, engine.max_model_len, pp, engine)
    if engine.later:
        return int(concurrency * engine.max_model_len), concurrency
    return whole.blocks // len(cache.groups) * BLOCK_TOKENS, concurrency
