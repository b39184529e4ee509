"""The modelled order of layouts against the four comparisons of arXiv 2605.19775."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import serving_advice_models as models

from moorage.llm import traffic
from moorage.llm.advice import architecture, engine, gpus, load, ranking, throughput
from moorage.llm.advice.roofline import ASSUMED, Rates
from moorage.llm.advice.sharding import Layout

DRAWS = 200
# A batch is followed so many tokens of each request at a time.
STRIDE = 128
# A share of a peak cannot be doubled, so those two have ranges of their own.
SHARES = {"bandwidth_share": (0.6, 0.95), "compute_share": (0.4, 0.8), "link_share": (0.5, 0.95)}


class Comparison(NamedTuple):
    config: models.Config
    # For 2,000 reasoning requests on 8 H200, the winner first.
    published_s: dict[Layout, int]


PUBLISHED = {
    "14B": Comparison(models.QWEN_14B, {Layout(8, 1, 1): 332, Layout(1, 4, 2): 1172}),
    "32B": Comparison(
        models.QWEN_32B, {Layout(4, 2, 1): 484, Layout(1, 8, 1): 686, Layout(8, 1, 1): 857}
    ),
    "405B": Comparison(models.LLAMA_405B, {Layout(1, 8, 1): 986, Layout(1, 1, 8): 7537}),
    "R1": Comparison(models.DEEPSEEK_R1, {Layout(1, 2, 4): 1663, Layout(1, 8, 1): 2047}),
}


def fit_links(path: Path) -> dict[str, float]:
    """Least squares on a ring's time: a latency, and its bytes at a share of the link."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    workers, size_bytes, took_ms = (
        np.array([float(row[column]) for row in rows])
        for column in ("num_workers", "size", "time_stats.all_reduce.median")
    )
    peak_s = 2 * (workers - 1) / workers * size_bytes / (gpus.find("H100").link_gb_s * 1e9)
    terms = np.column_stack([np.ones(len(rows)), peak_s])
    (latency_s, slowness), *_ = np.linalg.lstsq(terms, took_ms / 1000, rcond=None)
    return {"all_reduce_s": float(latency_s), "link_share": float(1 / slowness)}


def question(config: models.Config, rates: Rates) -> ranking.Question:
    """With vLLM's defaults."""
    model, gpu = architecture.read(config), gpus.find("H200")
    settled = engine.resolve(engine.Flags(), model, gpu)
    lengths = load.summarise(traffic.load("reasoning"), settled.max_model_len)
    return ranking.Question(model, settled, gpu, 8, 8, lengths, rates)


def name(layout: Layout) -> str:
    return "x".join(f"{kind.upper()}{n}" for kind, n in layout._asdict().items() if n > 1)


def ratios(asked: ranking.Question, comparison: Comparison, rates: Rates) -> list[float]:
    """Each loser's modelled time over the published winner's."""
    asked = asked._replace(rates=rates)
    winner, *losers = (ranking.judge(asked, layout).tokens_a_s for layout in comparison.published_s)
    return [winner / loser for loser in losers]


def batch_s(asked: ranking.Question, layout: Layout) -> float:
    """The paper timed a batch to its last token, where the advice is for an endless queue.

    Requests are dealt to the replicas in turn, and the earliest that fit run. None is recomputed.
    """
    requests, replica = traffic.load("reasoning"), ranking.judge(asked, layout).replica
    slowest_s = 0.0
    for first in range(layout.dp):
        lengths = requests.prompt_tokens[first :: layout.dp].copy()
        left, took_s = requests.output_tokens[first :: layout.dp].copy(), 0.0
        while len(left):
            held = np.cumsum(replica.cache.blocks_for(lengths + STRIDE))
            count = min(asked.engine.max_num_seqs, int((held <= replica.cache.blocks).sum()))
            now = asked.load._replace(contexts=lengths[:count] + STRIDE // 2)
            roofline = asked._replace(load=now).roofline(layout)
            took_s += STRIDE * throughput.pace(roofline, replica.stages, count).round_s
            lengths[:count] += STRIDE
            left[:count] -= STRIDE
            lengths, left = lengths[left > 0], left[left > 0]
        slowest_s = max(slowest_s, took_s)
    return slowest_s


def ranges(fitted: Rates) -> dict[str, tuple[float, float]]:
    return {key: SHARES.get(key, (value / 2, value * 2)) for key, value in fitted._asdict().items()}


def measure(all_reduces: Path, draws: int = DRAWS) -> dict[str, object]:
    links = fit_links(all_reduces)
    fitted = ASSUMED._replace(**links)
    questions = {model: question(each.config, fitted) for model, each in PUBLISHED.items()}

    def lost(rates: Rates) -> list[str]:
        return [m for m, asked in questions.items() if min(ratios(asked, PUBLISHED[m], rates)) <= 1]

    batches_s = {
        model: [batch_s(asked, layout) for layout in PUBLISHED[model].published_s]
        for model, asked in questions.items()
    }
    comparisons = {}
    for model, asked in questions.items():
        (winner, winner_s), *losers = PUBLISHED[model].published_s.items()
        ranked, _ = ranking.rank(asked)
        comparisons[model] = {
            "published_winner": name(winner),
            "first_of_all_layouts": name(ranked[0].layout),
            "batch_seconds": {
                name(layout): {"modelled": round(modelled_s), "published": published_s}
                for (layout, published_s), modelled_s in zip(
                    PUBLISHED[model].published_s.items(), batches_s[model], strict=True
                )
            },
            "times_slower": {
                name(loser): {"modelled": round(ratio, 2), "published": round(s / winner_s, 2)}
                for (loser, s), ratio in zip(
                    losers, ratios(asked, PUBLISHED[model], fitted), strict=True
                )
            },
        }
    one_changed = {
        f"{key}={value:.2g}": lost(fitted._replace(**{key: value}))
        for key, ends in ranges(fitted).items()
        for value in ends
    }
    low, high = np.log(list(ranges(fitted).values())).T
    drawn = np.exp(np.random.default_rng(0).uniform(low, high, (draws, len(low))))
    return {
        "winners": len(PUBLISHED) - len(lost(fitted)),
        "winners_first_of_all_layouts": sum(
            each["published_winner"] == each["first_of_all_layouts"]
            for each in comparisons.values()
        ),
        "winners_as_batches": sum(each[0] < min(each[1:]) for each in batches_s.values()),
        "winners_comparisons": comparisons,
        "winners_fitted": links,
        "winners_assumed": {k: v for k, v in fitted._asdict().items() if k not in links},
        "winners_lost_by_one_constant": {change: m for change, m in one_changed.items() if m},
        "winners_lost_without_launches_and_host": lost(fitted._replace(kernel_s=0, host_s=0)),
        "winners_kept_in_random_draws": float(np.mean([not lost(Rates(*each)) for each in drawn])),
    }
