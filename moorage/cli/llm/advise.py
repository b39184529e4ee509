"""`moorage llm advise`: which layout of GPUs serves a model best, and how to start it."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.errors import BadInputError
from moorage.units import format_count, format_size

if TYPE_CHECKING:
    from moorage.llm.advice.answer import Advice
    from moorage.llm.traffic import Traffic

_VllmCount = Annotated[str | None, typer.Option(metavar="N", help="vLLM's.")]
_VllmType = Annotated[str, typer.Option(metavar="TYPE", help="vLLM's.")]


def advise(
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="A config.json, its folder, or a name on the Hugging Face hub."
        ),
    ],
    gpu: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Such as H100-80GB, or memory=44G,bandwidth=864,tflops=362."
        ),
    ],
    gpus: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="How many in all.")] = 1,
    gpus_per_node: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="The most that a node has.")
    ] = 8,
    traffic: Annotated[
        str,
        typer.Option(
            metavar="TRACE", help="A file of request lengths, or chat, long-prompt or reasoning."
        ),
    ] = "chat",
    max_model_len: Annotated[
        str | None,
        typer.Option(metavar="N", help="vLLM's: 8192, 32K or auto. By default the model's own."),
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, typer.Option(metavar="SHARE", help="vLLM's: 0.9, and 0.92 in later releases.")
    ] = None,
    max_num_seqs: _VllmCount = None,
    max_num_batched_tokens: _VllmCount = None,
    dtype: _VllmType = "auto",
    kv_cache_dtype: _VllmType = "auto",
    quantization: Annotated[str | None, typer.Option(metavar="METHOD", help="vLLM's.")] = None,
    vllm_version: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Size the cache as this release does, not as 0.19."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank the data, tensor and pipeline layouts of a model, and print the lines for the best."""
    from moorage.llm.advice import answer
    from moorage.llm.advice.engine import Flags, parse_count, parse_version
    from moorage.llm.traffic import load

    if config == traffic == "-":
        raise BadInputError("the config and the traffic cannot both be standard input")
    flags = Flags(
        parse_count("--max-model-len", max_model_len),
        gpu_memory_utilization,
        parse_count("--max-num-seqs", max_num_seqs),
        parse_count("--max-num-batched-tokens", max_num_batched_tokens),
        dtype,
        kv_cache_dtype,
        None if quantization in ("", "None") else quantization,
        None if vllm_version is None else parse_version(vllm_version),
    )
    requests = load(traffic)
    advice = answer.advise(config, gpu, gpus, gpus_per_node, requests, flags)
    if as_json:
        print_json(advice)
    else:
        _print_question(advice, gpus, requests)
        _print_answer(advice)
    if not advice.layouts:
        raise typer.Exit(1)


def _print_question(advice: "Advice", gpus: int, requests: "Traffic") -> None:
    size = advice.parameters
    parameters = f"{size / 1e9:,.1f} billion" if size >= 1e9 else f"{size / 1e6:,.0f} million"
    quantised = f" in {advice.quantization}" if advice.quantization else ""
    print(
        f"{advice.architecture}, {parameters} parameters{quantised}, on {gpus} of {advice.gpu}\n"
        f"Up to {advice.max_model_len:,} tokens a request, in "
        f"{advice.gpu_memory_utilization:g} of each GPU's memory\n"
        f"Traffic: {requests.name}, "
        f"{'synthetic' if requests.synthetic else format_count(len(requests), 'request')}; "
        f"a mean of {advice.mean_prompt_tokens:,.0f} tokens in and "
        f"{advice.mean_output_tokens:,.0f} out"
    )


def _print_answer(advice: "Advice") -> None:
    if advice.layouts:
        _print_layouts(advice)
    if advice.rejected:
        rows = [(each.dp, each.tp, each.pp, each.reason) for each in advice.rejected]
        print_table("\nvLLM would not start with", ("dp", "tp", "pp", "because"), rows)
    if not advice.layouts:
        print("\nNo layout fits." + " Any one of these would make one:" * bool(advice.remedies))
        for flags in advice.remedies:
            print(f"  {flags}")
    elif share := advice.share:
        print(
            f"\nThe model is small: {share.gpu_mem} of the GPU caches {share.kv_cache_tokens:,} "
            f"tokens, and serves {share.output_tokens_per_second:,.0f} a second while the GPU's "
            "other jobs are idle."
        )
    if advice.layouts:
        print(f"\nTo start it, add your partition and --time to\n  {advice.sbatch}")
        print(f"Each server is\n  {advice.vllm}")
    if advice.notes:
        print("", *advice.notes, sep="\n")


def _print_layouts(advice: "Advice") -> None:
    rows = [
        [
            *(each.dp, each.tp, each.pp),
            format_size(each.weight_bytes),
            f"{each.kv_cache_tokens:,}",
            f"{each.concurrency:,.0f}",
            f"{each.output_tokens_per_second:,.0f}",
            f"{1000 * each.seconds_per_token:,.0f}",
            each.bound,
            f"{each.max_model_len:,}",
        ]
        for each in advice.layouts
    ]
    headers = ["dp", "tp", "pp", "weights\na GPU", "KV tokens\na replica", "requests\nat once"]
    headers += ["output\ntokens/s", "ms a\ntoken", "bound", "longest\nrequest"]
    shortened = any(each.max_model_len != advice.max_model_len for each in advice.layouts)
    end = None if shortened else -1
    title = "\nLayouts, best first (modelled, under full load)"
    print_table(title, headers[:end], (row[:end] for row in rows))
