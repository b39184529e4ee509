"""The profile's predictions against replays on vLLM's own scheduler that have each change.

Run: python benchmarks/serving_profile.py [--json], with a Python that has vLLM.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from moorage.llm import traffic
from moorage.llm.profile import study
from moorage.llm.replay.loading import load_vllm
from moorage.llm.replay.server import BLOCK_TOKENS, Policy, Server
from moorage.llm.replay.workload import prepare
from moorage.policies.llm.cost import StepCost

CHAT, LONG = "azure2023_conv.csv", "arxiv_summarization.csv"
DEAR = StepCost(7e-3, 250e-6)
# A source, its requests, their arrivals, and the server.
CASES = {
    "chat": (CHAT, 300, "all", Server()),
    "chat, arriving": (CHAT, 300, "6", Server(async_scheduling=True)),
    "chat, few places": (CHAT, 300, "all", Server(65536, max_num_seqs=16)),
    "long prompts, small batches": (LONG, 150, "all", Server(65536, 256, 256)),
    "long prompts, dear tokens": (LONG, 150, "all", Server(prefix_caching=False, cost=DEAR)),
    "reasoning": ("reasoning", 30, "all", Server(32768, prefix_caching=False, cost=DEAR)),
}


def measure(data: Path, seed: int) -> dict[str, Any]:
    rows = [
        row
        for name in CASES
        for policy in (Policy(), Policy(is_predictive=True))
        for row in _compare(name, policy, data, seed)
    ]
    figures: dict[str, Any] = {}
    for policy in ("stock", "predictive"):
        own = [row for row in rows if row["policy"] == policy]
        errors = [abs(row["predicted"] / row["replayed"] - 1) for row in own]
        figures |= {
            f"profile_{policy}_changes": len(own),
            f"profile_{policy}_check_error": max(row["check_error"] for row in own),
            f"profile_{policy}_median_error": statistics.median(errors),
            f"profile_{policy}_worst_error": max(errors),
        }
    return figures | {"profile_cases": rows}


def _compare(name: str, policy: Policy, data: Path, seed: int) -> list[dict[str, Any]]:
    load_vllm()
    from moorage.llm.replay.run import replay

    source, count, arrivals, server = CASES[name]
    source = source if source in traffic.PRESETS else str(data / source)
    lengths = traffic.load(source, count=count, seed=seed)
    workload = prepare(lengths, server.max_model_len, arrivals, seed)
    with tempfile.TemporaryDirectory() as folder:
        before = replay(workload, server, policy, record := Path(folder, "record.jsonl"))
        profile = study.read([str(record)], lambda share: None)
    study.model(profile, 20 << 30, lambda share: None)
    advice, rows = profile.runs[0].advice, []
    if advice is None or advice.check is None or not advice.what_ifs:
        raise SystemExit(f"{name}, {policy}: the profile gave no advice")
    for what_if in advice.what_ifs:
        change, engine = what_if.change, what_if.change.engine
        # A replay cannot swap, and a limit that was never reached would flatter the errors.
        if change.kind == "swap" or not change.matters:
            continue
        changed = server._replace(
            cache_tokens=engine.cache.blocks * BLOCK_TOKENS,
            max_num_seqs=engine.max_num_seqs,
            max_num_batched_tokens=engine.max_num_batched_tokens,
        )
        reserve = Policy(watermark=engine.watermark)
        after = replay(workload, changed, reserve if change.name == "watermark" else policy)
        figure = "latency" if what_if.throughput_ratio is None else "throughput"
        replayed = {
            "latency": after.latency_mean_s / before.latency_mean_s,
            "throughput": before.seconds / after.seconds,
        }
        rows.append(
            {
                "case": name,
                "policy": str(policy),
                "check_error": advice.check.error,
                "change": change.name,
                "figure": figure,
                "predicted": what_if.throughput_ratio or what_if.latency_ratio,
                "replayed": replayed[figure],
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/llm"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = measure(options.data, options.seed)
    if options.json:
        print(json.dumps(figures))
        return
    for row in figures.pop("profile_cases"):
        print(
            "{case:28} {policy:10} {change:13} {figure:10} predicted {predicted:.3f}, "
            "replayed {replayed:.3f} (check {check_error:.3f})".format(**row)
        )
    for name, value in figures.items():
        print(f"{name}: {value:.3g}")


if __name__ == "__main__":
    main()
