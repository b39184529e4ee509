"""Predictive admission against the watermark tuned for each traffic, in vLLM's own scheduler."""

from pathlib import Path
from typing import Any

from moorage.llm import traffic
from moorage.llm.replay.loading import load_vllm
from moorage.llm.replay.server import Policy, Server
from moorage.llm.replay.workload import prepare
from moorage.policies.llm.cost import StepCost

WATERMARKS = 0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5
COSTS = {"cheap": StepCost(7e-3, 25e-6), "dear": StepCost(7e-3, 250e-6)}
NEAR_CAPACITY = 0.9
# A source, its requests and the cache. The longest reasoning answers have 30,000 tokens.
CASES = {
    "chat": ("azure2023_conv.csv", 600, 16384),
    "long_prompt": ("arxiv_summarization.csv", 300, 16384),
    "reasoning": ("reasoning", 100, 65536),
}


def measure(data: Path, seed: int) -> dict[str, Any]:
    rows = [
        row
        for name in CASES
        for prefix_caching in (True, False)
        for row in _compare(name, prefix_caching, data, seed)
    ]
    return {
        "time_vs_best_watermark": max(row["time_vs_best_watermark"] for row in rows),
        "stock_vs_best_watermark": max(row["stock_vs_best_watermark"] for row in rows),
        "best_single_watermark_vs_best": min(
            map(max, zip(*(row.pop("sweep") for row in rows), strict=True))
        ),
        "preemptions": sum(row["preemptions"] for row in rows),
        "best_watermark_preemptions": sum(row["best_watermark_preemptions"] for row in rows),
        "stock_preemptions": sum(row["stock_preemptions"] for row in rows),
        **_near_capacity(data, seed),
        "admission_cases": rows,
    }


def _near_capacity(data: Path, seed: int) -> dict[str, float]:
    """What holding requests back does to their waits, where arrivals set the pace."""
    from moorage.llm.replay.run import replay

    first_token, latency = [], []
    for name in "chat", "long_prompt":
        source, count, cache_tokens = CASES[name]
        lengths = traffic.load(str(data / source), count=count // 2)
        for cost in COSTS.values():
            server = Server(cache_tokens, cost=cost)
            busy_s = replay(prepare(lengths, server.max_model_len), server, Policy()).seconds
            rate = NEAR_CAPACITY * len(lengths) / busy_s
            workload = prepare(lengths, server.max_model_len, str(rate), seed)
            stock, ours = (replay(workload, server, Policy(each)) for each in (False, True))
            first_token.append(ours.first_token_mean_s / stock.first_token_mean_s)
            latency.append(ours.latency_mean_s / stock.latency_mean_s)
    return {"first_token_vs_stock": max(first_token), "latency_vs_stock": max(latency)}


def _compare(name: str, prefix_caching: bool, data: Path, seed: int) -> list[dict[str, Any]]:
    load_vllm()
    from moorage.llm.replay.run import replay

    source, count, cache_tokens = CASES[name]
    source = source if source in traffic.PRESETS else str(data / source)
    server = Server(cache_tokens, prefix_caching=prefix_caching)
    workload = prepare(traffic.load(source, count=count, seed=seed), server.max_model_len)
    # With all requests queued at once, a watermark's steps do not depend on their cost.
    sweep = [replay(workload, server, Policy(watermark=share)) for share in WATERMARKS]
    rows = []
    for label, cost in COSTS.items():
        ours = replay(workload, server._replace(cost=cost), Policy(is_predictive=True))
        times_s = [cost.of(each.computed_tokens, each.steps) for each in sweep]
        best = times_s.index(min(times_s))
        rows.append(
            {
                "traffic": name,
                "prefix_caching": prefix_caching,
                "tokens": label,
                "time_vs_best_watermark": ours.seconds / times_s[best],
                "stock_vs_best_watermark": times_s[0] / times_s[best],
                "best_watermark": WATERMARKS[best],
                "preemptions": ours.preemptions,
                "best_watermark_preemptions": sweep[best].preemptions,
                "stock_preemptions": sweep[0].preemptions,
                "sweep": [time_s / times_s[best] for time_s in times_s],
            }
        )
    return rows
