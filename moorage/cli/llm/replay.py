"""`moorage llm replay`: what each admission policy would do with a trace."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.cli.progress import progress
from moorage.errors import BadInputError
from moorage.units import format_count, format_time, printable

if TYPE_CHECKING:
    from moorage.llm.replay.run import Outcome

_POLICIES = "stock", "watermark=0.02", "watermark=0.1", "predictive"
_MOST_CACHE_TOKENS = 64_000_000
_PRESET_REQUESTS = {"chat": 300, "long-prompt": 200, "reasoning": 50}


def replay(
    trace: Annotated[
        str,
        typer.Argument(
            metavar="TRACE",
            help="A file of request lengths, a server's record, or chat, long-prompt or reasoning.",
        ),
    ],
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Only this: stock, watermark=SHARE or predictive. May be repeated."
        ),
    ] = None,
    cache_tokens: Annotated[
        str, typer.Option(metavar="N", help="The KV cache, as vLLM logs its size.")
    ] = "16384",
    requests: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the first N, or N of a preset.")
    ] = None,
    arrivals: Annotated[
        str,
        typer.Option(
            metavar="all|trace|RATE", help="All at once, at the trace's times, or so many a second."
        ),
    ] = "all",
    step_ms: Annotated[float, typer.Option(metavar="MS", help="The cost of a step.")] = 7,
    token_ms: Annotated[float, typer.Option(metavar="MS", help="And of each token in it.")] = 0.025,
    max_num_seqs: Annotated[int, typer.Option(min=1, max=65536, metavar="N", help="vLLM's.")] = 256,
    max_num_batched_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="vLLM's.")] = 8192,
    enable_prefix_caching: Annotated[bool, typer.Option(help="vLLM's.")] = True,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For presets and arrivals.")] = 0,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record one policy, for `llm profile`.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a trace through vLLM's own scheduler under each policy, in modelled time."""
    from moorage.llm import traffic
    from moorage.llm.replay.loading import load_vllm
    from moorage.llm.replay.server import Policy, Server
    from moorage.llm.replay.workload import prepare
    from moorage.policies.llm.cost import StepCost

    policies = list(dict.fromkeys(map(Policy.parse, policy or _POLICIES)))
    _check(step_ms, token_ms, max_num_seqs, max_num_batched_tokens)
    if record:
        _check_record(record, len(policies))
    cost = StepCost(step_ms / 1000, token_ms / 1000)
    size = _parse_cache(cache_tokens)
    server = Server(size, max_num_seqs, max_num_batched_tokens, enable_prefix_caching, cost)
    lengths = traffic.load(trace, count=requests or _PRESET_REQUESTS.get(trace), seed=seed)
    workload = prepare(lengths, server.max_model_len, arrivals, seed)

    load_vllm()
    import vllm

    from moorage.llm.replay import run

    outcomes: list[Outcome] = []
    with progress("Replaying") as tell:

        def tell_of_all(share: float) -> None:
            tell((len(outcomes) + share) / len(policies))

        for each in policies:
            outcomes.append(run.replay(workload, server, each, record, tell_of_all))
    notes = [*lengths.remarks(), *workload.remarks(server.max_model_len)]
    count = len(workload.prompt_tokens)
    if as_json:
        facts = {"modelled": True, "vllm": vllm.__version__, "requests": count, "notes": notes}
        print_json(facts | {"cache_tokens": server.max_model_len, "policies": outcomes})
        return
    _print_outcomes(
        f"{printable(lengths.name)}: {format_count(count, 'request')} through vLLM "
        f"{vllm.__version__}'s scheduler, with a cache of {server.max_model_len:,} tokens.\n"
        f"Times are modelled, at {step_ms:g} ms a step and {token_ms:g} ms a token.\n",
        outcomes,
    )
    for note in notes:
        print(note)


def _check(step_ms: float, token_ms: float, seqs: int, batched_tokens: int) -> None:
    for flag, value in ("--step-ms", step_ms), ("--token-ms", token_ms):
        if not 1e-6 <= value <= 1e6:
            raise BadInputError(f"{flag}={value:g}: give a time from 0.000001 to 1000000")
    if batched_tokens < seqs:
        raise BadInputError(
            f"--max-num-batched-tokens={batched_tokens}: vLLM needs at least "
            f"--max-num-seqs, which is {seqs}"
        )


def _parse_cache(text: str) -> int:
    is_number = re.fullmatch(r"[0-9]{1,9}|[0-9]{1,3}(,[0-9]{3}){1,2}", text.strip())
    if not is_number or not 32 <= (tokens := int(text.replace(",", ""))) <= _MOST_CACHE_TOKENS:
        raise BadInputError(
            f"--cache-tokens={printable(text)}: give a number from 32 to {_MOST_CACHE_TOKENS:,}"
        )
    return tokens


def _check_record(record: Path, policies: int) -> None:
    if policies > 1:
        raise BadInputError("--record holds one replay: choose it with one --policy")
    if record.exists():
        raise BadInputError(f"--record={printable(str(record))}: it exists; name a new file")


def _print_outcomes(title: str, outcomes: "list[Outcome]") -> None:
    best_s = min(outcome.seconds for outcome in outcomes)
    headers = "policy", "time", "vs best", "tokens/s", "steps", "preempted", "recomputed"
    rows = [
        (
            outcome.policy,
            f"{outcome.seconds:,.1f} s",
            f"{outcome.seconds / best_s:.3f}",
            f"{outcome.output_tokens_per_s:,.0f}",
            f"{outcome.steps:,}",
            f"{outcome.preemptions:,}",
            f"{outcome.recomputed_tokens / outcome.computed_tokens:.1%}",
            format_time(outcome.first_token_mean_s),
            format_time(outcome.latency_mean_s),
        )
        for outcome in outcomes
    ]
    print_table(title, (*headers, "first token", "latency"), rows)
