"""The whole advice, as `--json` prints it."""

import msgspec

from moorage.errors import BadInputError
from moorage.llm.advice import architecture, engine, gpus, load, notes, ranking, source
from moorage.llm.advice.engine import Flags
from moorage.llm.advice.launch import launch
from moorage.llm.advice.ranking import PARTS, Bound, Question, Ranked
from moorage.llm.advice.remedies import remedies
from moorage.llm.advice.share import share
from moorage.llm.traffic import Traffic
from moorage.units import printable

_PLACEHOLDER = "MODEL"


class Layout(msgspec.Struct):
    dp: int
    tp: int
    pp: int
    # Of one replica, as vLLM logs them.
    kv_cache_tokens: int
    max_concurrency: float
    max_model_len: int
    # On the GPU that has room for the fewest tokens.
    kv_cache_bytes: int
    weight_bytes: int
    # The traffic's requests that run at once, in all replicas together.
    concurrency: float
    output_tokens_per_second: float
    seconds_per_token: float
    bound: Bound
    time_shares: dict[str, float]


class Rejected(msgspec.Struct):
    dp: int
    tp: int
    pp: int
    reason: str


class Share(msgspec.Struct):
    gpu_mem: str
    kv_cache_tokens: int
    output_tokens_per_second: float


class Advice(msgspec.Struct, kw_only=True):
    layouts: list[Layout]
    rejected: list[Rejected]
    remedies: list[str] = []
    # With `share`, they ask for that.
    sbatch: str | None = None
    vllm: str | None = None
    share: Share | None = None
    architecture: str
    parameters: int
    quantization: str | None
    gpu: str
    max_model_len: int
    gpu_memory_utilization: float
    mean_prompt_tokens: float
    mean_output_tokens: float
    notes: list[str]


def advise(
    config: str, gpu_name: str, count: int, per_node: int, traffic: Traffic, flags: Flags
) -> Advice:
    gpu, found = gpus.find(gpu_name), source.find(config)
    try:
        model = architecture.read(found.config, flags.quantization)
    except BadInputError as error:
        raise BadInputError(f"{printable(config)}: {error}") from None
    settled = engine.resolve(flags, model, gpu)
    lengths = load.summarise(traffic, settled.max_model_len)
    question = Question(model, settled, gpu, count, per_node, lengths)
    ranked, rejected = ranking.rank(question)
    advice = Advice(
        layouts=list(map(_layout, ranked)),
        rejected=[Rejected(*each.layout, each.reason) for each in rejected],
        architecture=model.architecture,
        parameters=model.parameters,
        quantization=model.quantisation.method if model.quantisation else None,
        gpu=gpu.name,
        max_model_len=settled.max_model_len,
        gpu_memory_utilization=settled.utilization,
        mean_prompt_tokens=round(lengths.prompt_tokens, 1),
        mean_output_tokens=round(lengths.output_tokens, 1),
        notes=[*traffic.remarks(), *notes.on_traffic(question)],
    )
    if others := gpus.alternatives(gpu_name):
        advice.notes.append(f"The GPU is taken to be {gpu.name}, and not {' or '.join(others)}.")
    if ranked:
        advice.notes += notes.on_order(ranked)
        _add_lines(advice, found, flags, question, ranked[0])
    else:
        advice.remedies = remedies(question, rejected)
    return advice


def _add_lines(
    advice: Advice, found: source.Source, flags: Flags, question: Question, best: Ranked
) -> None:
    part, name = share(question, best), found.model or _PLACEHOLDER
    if part and question.gpus == 1:
        lines = launch(name, flags, question, part.ranked, part)
        tokens, _ = part.ranked.logged
        advice.share = Share(f"{part.gib}G", tokens, round(part.ranked.tokens_a_s, 1))
        advice.notes.append(
            "Where GPUs are not shared, write --gres=gpu:1 for --gpu-mem and --gpu-role, and "
            "drop vLLM's two flags for memory."
        )
    else:
        lines = launch(name, flags, question, best)
        if part:
            advice.notes.append(f"One replica needs only --gpu-mem={part.gib}G; see --gpus 1.")
    advice.sbatch, advice.vllm = lines.sbatch, lines.vllm
    advice.notes += [*notes.on_best(question, flags, best), *notes.on_lines(lines)]
    if found.model is None:
        advice.notes.append(f"For {_PLACEHOLDER}, write the model's name or its weights' folder.")
    if "auto_map" in found.config:
        advice.notes.append("The model brings code, so vLLM may ask for --trust-remote-code.")


def _layout(ranked: Ranked) -> Layout:
    tokens, concurrency = ranked.logged
    shares = zip((*PARTS, "bubbles"), ranked.pace.shares, strict=True)
    return Layout(
        *ranked.layout,
        kv_cache_tokens=tokens,
        max_concurrency=round(concurrency, 2),
        max_model_len=ranked.engine.max_model_len,
        kv_cache_bytes=int(ranked.replica.budget.cache),
        weight_bytes=int(ranked.replica.budget.weights),
        concurrency=round(ranked.layout.dp * ranked.pace.running, 1),
        output_tokens_per_second=round(ranked.tokens_a_s, 1),
        seconds_per_token=round(ranked.pace.round_s, 5),
        bound=ranked.bound,
        time_shares={part: round(share, 3) for part, share in shares},
    )
