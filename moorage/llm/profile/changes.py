"""The changes to a server that are worth modelling, with the flags that make them."""

import math
from typing import NamedTuple

from moorage.llm.profile.usage import Usage
from moorage.llm.record import Run
from moorage.policies.llm.batching import Engine, Outcome
from moorage.units import format_size

# vLLM otherwise keeps only prompts' blocks in host memory.
_ANSWERS_TOO = """'{"kv_connector_extra_config":{"offload_prompt_only":false}}'"""
# Of the requests that ran on average: so few seldom overflow the cache that those did.
_FEWER = 0.9
WATERMARKS = (0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3)


class Change(NamedTuple):
    # "cache", "batching", "both" or "swap".
    kind: str
    name: str
    title: str
    flags: str
    engine: Engine
    # False if it lifts a limit that was never reached.
    matters: bool


def changes(
    run: Run, engine: Engine, base: Outcome, usage: Usage, swap_bytes_s: float
) -> list[Change]:
    found = [_cache(run, engine, base, 2, "Twice"), _cache(run, engine, base, 4, "Four times")]
    seqs, tokens = engine.max_num_seqs, engine.max_num_batched_tokens
    found.append(_seqs(engine, "seqs_x2", "Twice the requests", 2 * seqs, "seqs" in base.limits))
    # Lifting one limit may only bring on the other.
    found.append(_both(found[0], _seqs(found[0].engine, "", "", 2 * seqs, "seqs" in base.limits)))
    fewer = int(_FEWER * usage.running_s / (usage.working_s or 1))
    if base.preemptions and 0 < fewer < seqs:
        found.append(_seqs(engine, "seqs_fewer", "Fewer requests", fewer, True))
    found.append(
        Change(
            "batching",
            "tokens_x2",
            "Twice the tokens a batch",
            f"--max-num-batched-tokens {2 * tokens}",
            engine._replace(max_num_batched_tokens=2 * tokens),
            "tokens" in base.limits,
        )
    )
    if base.preemptions and run.policy != "predictive":
        found += [
            Change(
                "batching",
                "watermark",
                f"Admitting only up to {1 - share:.0%} of the cache",
                f"--watermark {share}",
                engine._replace(watermark=share),
                True,
            )
            for share in WATERMARKS[1::2]
            if share != run.watermark
        ]
    if run.block_bytes or not base.preemptions:
        # Host memory gets a copy of every block, and must keep a victim's until it resumes.
        size_gib = math.ceil(2 * run.blocks * run.block_bytes / 2**30) or "GIB"
        found.append(
            Change(
                "swap",
                "swap",
                f"Loading from host memory at an assumed {format_size(int(swap_bytes_s))}/s",
                f"--kv-offloading-size {size_gib} --kv-transfer-config {_ANSWERS_TOO}",
                # Predictive admission learns that a preemption costs little, and keeps no reserve.
                engine._replace(
                    watermark=run.watermark, swap_block_s=run.block_bytes / swap_bytes_s
                ),
                base.preemptions > 0,
            )
        )
    return found


def _cache(run: Run, engine: Engine, base: Outcome, times: int, words: str) -> Change:
    # vLLM keeps one block for itself.
    blocks = times * (run.blocks + 1)
    flags = f"--num-gpu-blocks-override {blocks}"
    if run.block_bytes:
        flags = f"--kv-cache-memory-bytes {blocks * run.block_bytes}"
    # Predictive admission's reserve is for a sum's spread, which grows as the root of the sum.
    watermark = max(run.watermark, engine.watermark / math.sqrt(times))
    larger = engine._replace(cache=engine.cache._replace(blocks=blocks - 1), watermark=watermark)
    return Change(
        "cache", f"cache_x{times}", f"{words} the cache", flags, larger, "cache" in base.limits
    )


def _both(cache: Change, seqs: Change) -> Change:
    title, flags = "Twice the cache and the requests a batch", f"{cache.flags} {seqs.flags}"
    return Change("both", "cache_seqs_x2", title, flags, seqs.engine, cache.matters or seqs.matters)


def _seqs(engine: Engine, name: str, words: str, seqs: int, matters: bool) -> Change:
    flags = f"--max-num-seqs {seqs}"
    # vLLM refuses a batch with fewer tokens than requests.
    if seqs > engine.max_num_batched_tokens:
        flags += f" --max-num-batched-tokens {seqs}"
        engine = engine._replace(max_num_batched_tokens=seqs)
    changed = engine._replace(max_num_seqs=seqs)
    return Change("batching", name, f"{words} a batch", flags, changed, matters)
