"""Tries every layout: whether vLLM would start with it, and how fast it would serve."""

from typing import Literal, NamedTuple

from moorage.llm.advice import capacity, sharding, throughput
from moorage.llm.advice.capacity import Replica
from moorage.llm.advice.engine import Engine
from moorage.llm.advice.gpus import Gpu
from moorage.llm.advice.load import Load
from moorage.llm.advice.roofline import ASSUMED, Rates, Roofline
from moorage.llm.advice.shapes import Model
from moorage.llm.advice.sharding import Layout
from moorage.llm.advice.throughput import Pace
from moorage.units import format_size

Bound = Literal["capacity", "bandwidth", "compute", "interconnect"]
PARTS: tuple[Bound, ...] = ("bandwidth", "compute", "interconnect")
# The cache is the bound if twice as much of it would serve so much faster.
_WORTHWHILE = 1.1


class Question(NamedTuple):
    model: Model
    engine: Engine
    gpu: Gpu
    gpus: int
    gpus_per_node: int
    load: Load
    rates: Rates = ASSUMED

    def roofline(self, layout: Layout) -> Roofline:
        return Roofline(
            self.model, layout, self.engine, self.gpu, self.gpus_per_node, self.load, self.rates
        )


class Ranked(NamedTuple):
    layout: Layout
    replica: Replica
    # With the --max-model-len that this layout has.
    engine: Engine
    pace: Pace
    bound: Bound

    @property
    def tokens_a_s(self) -> float:
        return self.layout.dp * self.pace.tokens_a_s

    @property
    def logged(self) -> tuple[int, float]:
        return capacity.logged(self.replica.cache, self.layout.pp, self.engine)


class Rejected(NamedTuple):
    layout: Layout
    reason: str
    # The --max-model-len with which it would start, or 0.
    longest_tokens: int = 0


def rank(question: Question) -> tuple[list[Ranked], list[Rejected]]:
    """The fastest first."""
    verdicts = [judge(question, layout) for layout in sharding.layouts(question.gpus)]
    ranked = [verdict for verdict in verdicts if isinstance(verdict, Ranked)]
    ranked.sort(key=lambda each: -each.tokens_a_s)
    return ranked, [verdict for verdict in verdicts if isinstance(verdict, Rejected)]


def judge(question: Question, layout: Layout) -> Ranked | Rejected:
    started = start(question, layout)
    return started if isinstance(started, Rejected) else timed(question, layout, *started)


def start(question: Question, layout: Layout) -> tuple[Replica, Engine] | Rejected:
    model, engine, gpu = question.model, question.engine, question.gpu
    if (needs := model.quantisation) and gpu.capability < needs.capability:
        return Rejected(layout, f"{needs.method} needs compute capability {needs.capability}")
    if reason := sharding.objection(model, layout):
        return Rejected(layout, reason)
    replica = capacity.replica(model, layout, engine, gpu.memory_bytes)
    if not replica.cache.blocks:
        allowed = gpu.memory_bytes * engine.utilization
        weights, rest = replica.budget.weights, allowed - replica.budget.cache
        return Rejected(
            layout,
            f"{format_size(int(weights))} of weights and {format_size(int(rest - weights))} more "
            f"on a GPU, where vLLM may use {format_size(int(allowed))}",
        )
    longest = capacity.longest_request(replica.cache, layout.pp, engine)
    wanted = question.load.longest_tokens if engine.shortens else engine.max_model_len
    if longest < wanted:
        reason = f"its cache holds a request of {longest:,} tokens, and not one of {wanted:,}"
        return Rejected(layout, reason, longest)
    return replica, engine._replace(max_model_len=longest)


def timed(question: Question, layout: Layout, replica: Replica, engine: Engine) -> Ranked:
    roofline = question.roofline(layout)
    fitting, most = throughput.fitting(replica.cache, roofline), throughput.most_running(roofline)
    pace = throughput.pace(roofline, replica.stages, min(fitting, most))
    bound = "compute" if pace.host_bound else max(zip(pace.shares, PARTS, strict=False))[1]
    if fitting < most:
        roomier = throughput.pace(roofline, replica.stages, min(2 * fitting, most))
        if roomier.tokens_a_s >= _WORTHWHILE * pace.tokens_a_s:
            bound = "capacity"
    return Ranked(layout, replica, engine, pace, bound)
