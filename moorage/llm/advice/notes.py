"""What a reader should know beside the figures."""

from collections.abc import Iterator

from moorage.llm.advice import ranking
from moorage.llm.advice.engine import LATER, MEASURED, Flags
from moorage.llm.advice.launch import Launch
from moorage.llm.advice.memory import CONTEXT_BYTES
from moorage.llm.advice.ranking import Question, Ranked, Rejected
from moorage.llm.scheduler.support import OLDEST
from moorage.units import format_size

# The error of the cache's size, in bytes, is seldom more.
_MARGIN_BYTES = 2**30
# The model of speed cannot tell layouts apart that are this close.
_NEARLY = 0.9
_MUCH_QUICKER = 1.5


def _named(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def on_traffic(question: Question) -> Iterator[str]:
    load, length = question.load, question.engine.max_model_len
    for share, what in (
        (load.refused, "are left out, since their prompts reach"),
        (load.cut, "have their answers cut at"),
    ):
        if share:
            shown = f"{share:.0%}" if share >= 0.01 else "Under 1%"
            yield f"{shown} of the requests {what} --max-model-len, {length:,} tokens."


def on_order(ranked: list[Ranked]) -> Iterator[str]:
    best = ranked[0]
    near = [each for each in ranked if each.tokens_a_s >= _NEARLY * best.tokens_a_s]
    quickest = min(near, key=lambda each: each.pace.round_s)
    if (quicker := best.pace.round_s / quickest.pace.round_s) >= _MUCH_QUICKER:
        yield (
            "dp {}, tp {}, pp {} ".format(*quickest.layout)
            + f"serves {1 - quickest.tokens_a_s / best.tokens_a_s:.0%} less in all, and each "
            f"request {quicker:.1f} times as fast; prefer it if people wait for the answers."
        )
    if best.layout.pp > 1 and any(each.layout.pp < best.layout.pp for each in near):
        yield "Published pipelines were slower than modelled, so try the next layout too."


def on_lines(lines: Launch) -> Iterator[str]:
    if lines.scheduled:
        yield f"The scheduler needs vLLM {_named(OLDEST)} or later, with Moorage beside it."
    if lines.servers > 1:
        yield f"That is {lines.servers} servers, on ports from 8000; spread the requests over them."


def on_best(question: Question, flags: Flags, best: Ranked) -> Iterator[str]:
    engine, budget, gpu = question.engine, best.replica.budget, question.gpu
    if flags.version is None:
        later = ranking.judge(question._replace(engine=engine._replace(later=True)), best.layout)
        yield (
            f"The cache is sized as by vLLM {_named(MEASURED)}, which was measured. From "
            f"{_named(LATER)} (--vllm-version), "
            + (
                f"the first layout would not start: {later.reason}."
                if isinstance(later, Rejected)
                else f"the first layout should log {later.logged[0]:,} tokens."
            )
        )
    tight = engine._replace(utilization=engine.utilization - _MARGIN_BYTES / gpu.memory_bytes)
    if isinstance(ranking.start(question._replace(engine=tight), best.layout), Rejected):
        yield "It fits with under 1 GiB to spare; if vLLM does not start, lower --max-model-len."
    outside_bytes = CONTEXT_BYTES + (0 if engine.later else budget.graphs)
    if (1 - engine.utilization) * gpu.memory_bytes < outside_bytes:
        yield (
            f"--gpu-memory-utilization {engine.utilization:g} leaves less than the "
            f"{format_size(int(outside_bytes))} that vLLM takes beyond it, so it may not start."
        )
    if best.engine.max_model_len > (agreed := question.model.agreed_tokens):
        yield (
            f"Some releases of vLLM refuse more than {agreed:,} tokens, unless the config's "
            "max_position_embeddings and its YaRN factor both allow them."
        )
    if best.pace.host_bound:
        yield "The GPUs wait for vLLM's own work on the CPU, so a smaller GPU may do as well."
    if any(question.model.tower):
        yield "Requests are taken to be text. Large images need more memory, and more time."
    if gpu.capability < 7.5:
        yield f"vLLM's own builds no longer run on compute capability {gpu.capability}."
