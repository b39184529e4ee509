"""The profile in words, for the terminal and the page alike."""

import re
import time
from collections.abc import Sequence

from moorage.llm.profile.advice import CHECKED, Advice, Check, WhatIf
from moorage.llm.profile.digest import Digest
from moorage.llm.profile.study import Profile, RunProfile
from moorage.llm.profile.totals import Totals
from moorage.policies.llm.cost_fit import Fit
from moorage.units import format_count, format_size, format_time, printable

BOUNDS = {
    "cache": "capacity-bound",
    "seqs": "bound by --max-num-seqs",
    "tokens": "bound by --max-num-batched-tokens",
    "compute": "compute-bound",
    "other": "held back outside its cache and batches",
    "load": "underloaded",
    None: "idle",
}
HOLDS = {
    "cache": "the cache is full",
    "prediction": "the cache is predicted to fill",
    "seqs": "--max-num-seqs",
    "tokens": "the token budget",
    "other": "another reason",
}
FIGURES = {
    "working_s": "working time",
    "steps": "steps",
    "computed_tokens": "tokens computed",
    "latency_s": "mean latency",
    "wait_s": "mean wait",
    "preemptions": "preemptions",
    "recomputed_tokens": "tokens recomputed",
}
NOTHING = "The record has no steps: the server has not served anything yet."
_TERMS = {"step_s": "its constant", "token_s": "its tokens", "context_s": "its context"}
_KINDS = {"cache": "More cache", "batching": "Other batching", "swap": "Swapping"}


def share(part: float) -> str:
    return "under 1%" if 0 < part < 0.005 else f"{part:.0%}"


def change(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return "0%" if abs(ratio - 1) < 0.005 else f"{ratio - 1:+.0%}"


def seconds(time_s: float) -> str:
    """With three digits, since two such are compared."""
    if time_s >= 1000:
        return f"{time_s / 60:.1f} min" if time_s < 7200 else f"{time_s / 3600:.2f} h"
    if time_s >= 1:
        return f"{time_s:.{(time_s < 100) + (time_s < 10)}f} s"
    return f"{time_s * 1000:.{int(0 < time_s < 0.1)}f} ms"


def figure(name: str, value: float) -> str:
    return seconds(value) if name.endswith("_s") else f"{value:,}"


def some(notes: Sequence[str], most: int) -> list[str]:
    more = [f"And {len(notes) - most:,} more such notes; --json has them all."]
    return [*notes[:most], *(more if len(notes) > most else [])]


def totals(counts: Totals) -> list[tuple[str, str, str]]:
    """Each with the counter of vLLM's that it equals."""
    rows = (
        ("requests", counts.requests, "vllm:request_success_total"),
        ("requests aborted", counts.aborted, ""),
        ("prompt tokens", counts.prompt_tokens, "vllm:prompt_tokens_total"),
        ("of them cached", counts.cached_tokens, "vllm:prompt_tokens_cached_total"),
        ("generated tokens", counts.generated_tokens, "vllm:generation_tokens_total"),
        ("preemptions", counts.preemptions, "vllm:num_preemptions_total"),
        ("steps", counts.steps, ""),
        ("prefill tokens", counts.prefill_tokens, ""),
        ("decode tokens", counts.decode_tokens, ""),
        ("recomputed tokens", counts.recomputed_tokens, ""),
    )
    return [(name, f"{count:,}", counter) for name, count, counter in rows]


def started(found: RunProfile) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(found.run.started))


def _model(name: str) -> str:
    """vLLM names a model by its folder when it is offline, and a path's end says most."""
    if cached := re.search(r"/models--([^/]+)/snapshots/", name):
        name = cached[1].replace("--", "/")
    return printable(name if len(name) <= 80 else f"...{name[-77:]}")


def about(found: RunProfile) -> str:
    run = found.run
    vllm, lasted = f"vLLM {printable(run.vllm, 40)}", format_time(found.span_s)
    if run.modelled:
        return f"a replay on {vllm}'s scheduler, {lasted} of modelled time"
    return f"{_model(run.model)} on {vllm}, {lasted} of a run that started {started(found)}"


def cache_size(found: RunProfile) -> str:
    run = found.run
    if not run.blocks:
        return "none"
    sizes = [format_count(run.blocks, "block")]
    if len(run.groups) == 1 and run.groups[0].window is None:
        sizes.append(f"{run.blocks * run.groups[0].block_tokens:,} tokens")
    if run.block_bytes:
        sizes.append(f"{format_size(run.blocks * run.block_bytes)} a GPU")
    return ", ".join(sizes)


def settings(found: RunProfile) -> str:
    run = found.run
    return (
        f"Cache: {cache_size(found)}. A batch: up to {format_count(run.max_num_seqs, 'request')} "
        f"and {run.max_num_batched_tokens:,} tokens. Admission: {printable(run.policy, 40)}"
        f"{f', with a watermark of {run.watermark:g}' if run.watermark else ''}. "
        f"Prefix caching: {'on' if run.prefix_caching else 'off'}."
    )


def among(profile: Profile, main: RunProfile) -> str:
    if len(profile.runs) < 2:
        return ""
    alike = sum(each.verdict.bound == main.verdict.bound for each in profile.runs)
    return (
        f"That is the verdict on {alike:,} of {len(profile.runs):,} runs. The totals are of all, "
        f"and the rest is about run {profile.runs.index(main) + 1}."
    )


def evidence(found: RunProfile) -> str:
    verdict, totals = found.verdict, found.totals
    held = verdict.held_shares

    def waited(what: str, part: float) -> str:
        return f"Requests waited {what} in {share(part)} of its working time"

    cache = (
        f"was {share(verdict.mean_cache_share)} full on average and "
        f"{share(verdict.peak_cache_share)} at most"
    )
    lost = "Nothing was preempted."
    if totals.preemptions:
        lost = (
            f"After {format_count(totals.preemptions, 'preemption')}, "
            f"{share(verdict.recomputed_share)} of all tokens computed were recomputation."
        )
    if verdict.bound == "cache":
        waits = waited("for room in the KV cache", verdict.cache_held_share)
        return f"{waits}. The cache {cache}. {lost}"
    causes = {
        "seqs": waited(f"for one of its {found.run.max_num_seqs:,} places", held["seqs"]),
        "tokens": waited("for a batch's token budget", held["tokens"]),
        "compute": f"It worked {share(verdict.working_share)} of the time, and by the fit "
        f"{share(verdict.compute_share or 0)} of that went on computing tokens and reading their "
        f"context. Waiting was {share(verdict.waiting_share)} of requests' time",
        "other": waited("for such as an adapter, a grammar or a transfer", held["other"]),
        "load": f"It had work {share(verdict.working_share)} of the time, and waiting was "
        f"{share(verdict.waiting_share)} of requests' time",
    }
    return f"{causes[str(verdict.bound)]}. It is not capacity-bound: the cache {cache}. {lost}"


def cost(fit: Fit | None) -> str:
    if fit is None:
        return "The record has too few steps to fit their cost."
    terms = [1000 * fit.cost.step_s, 1000 * fit.cost.token_s, 1e6 * fit.cost.context_s]
    step, token, context = (f"{float(f'{round(term, 5):.3g}'):g}" for term in terms)
    words = (
        f"By the fit, a step takes {step} ms, plus {token} ms a token, plus {context} ms for "
        f"1,000 tokens of context; the median step is {fit.error:.1%} off."
    )
    return f"{words} But {_undetermined(fit)}." if fit.undetermined else words


def _undetermined(fit: Fit) -> str:
    terms = " or ".join(_TERMS[term] for term in fit.undetermined)
    return f"the steps are too few or too alike to tell what a step costs for {terms}"


def answers(advice: Advice) -> list[tuple[str, str]]:
    """For more cache, other batching and swapping: whether it would help, and by how much."""
    said = []
    for kind, name in _KINDS.items() if advice.what_ifs else ():
        tried = [each for each in advice.what_ifs if each.change.kind == kind]
        helpful = [each for each in tried if each.helps]
        if not tried:
            said.append((f"{name} was not modelled.", "The record does not give a block's size."))
        elif helpful:
            # The smaller cache comes first, and is the likelier to be had.
            best = helpful[0] if kind == "cache" else max(helpful, key=lambda each: each.gain)
            said.append((f"{name} would help.", f"{best.change.title}: {_effect(best)}."))
        elif any(each.change.matters for each in tried):
            best = max(tried, key=lambda each: each.gain)
            little = "hardly" if best.gain >= 0.01 else "not"
            said.append((f"{name} would {little} help.", f"{best.change.title}: {_effect(best)}."))
        else:
            never = {
                "cache": "No request lacks room.",
                "batching": "Neither limit on a batch is reached.",
                "swap": "Nothing is recomputed.",
            }
            said.append((f"{name} would not help.", never[kind]))
    for both in (each for each in advice.what_ifs if each.change.kind == "both"):
        said.insert(
            2, ("The two together would help more.", f"{both.change.title}: {_effect(both)}.")
        )
    return said


def _effect(what_if: WhatIf) -> str:
    latency = f"mean latency {change(what_if.latency_ratio)}"
    if what_if.throughput_ratio is None:
        return latency
    return f"throughput {change(what_if.throughput_ratio)}, {latency}"


def stand_in(found: RunProfile, check: Check) -> str:
    if found.run.policy != "predictive" or check.engine.watermark == found.run.watermark:
        return ""
    return (
        f"A watermark of {check.engine.watermark:g}, fitted to the record, stands for predictive "
        "admission."
    )


def pace(check: Check) -> str:
    return {
        "arrivals": "Arrivals set this server's pace, so no change raises its throughput: "
        "the gain is shorter waits.",
        "clients": f"The load came as from {format_count(check.load.clients or 0, 'client')}, each "
        "asking again once answered, and is modelled so.",
        "backlog": "The server worked off a backlog, so throughput is how soon it finishes.",
    }[check.pace]


def trust(found: RunProfile, advice: Advice) -> str:
    check = advice.check
    if check is None:
        lack = "requests have finished" if advice.fault == "requests" else "steps were timed"
        return f"No advice is given: too few {lack}."
    if advice.fault == "cost" and found.fit:
        return f"No advice is given: {_undetermined(found.fit)}. Record a more varied load."
    worst = max(CHECKED, key=lambda name: abs(check.error_of(name)))
    if advice.trust == "good":
        return (
            "The model reproduces the run's working time, steps, tokens and latency to within "
            f"{max(check.error, 0.001):.1%}."
        )
    miss = f"the model misses the recorded run's {FIGURES[worst]} by {check.error:.0%}"
    causes = (
        "Causes include too few requests, lost lines, speculative decoding, priorities, and a GPU "
        "or CPU that others use."
    )
    if found.digest and (part := found.digest.tally.unfinished_share) >= 0.02:
        causes = (
            f"Requests that had not finished, which it lacks, generated {part:.0%} of the tokens."
        )
    opening = "Take the advice as rough" if advice.trust == "rough" else "No advice is given"
    return f"{opening}: {miss}. {causes}"


def holds(found: RunProfile, digest: Digest) -> str:
    if not digest.held:
        return ""
    made = "made" if found.run.policy == "predictive" else "would have made"
    return (
        f"Predictive admission {made} a request wait {format_count(digest.held, 'time')}, "
        f"at a mean risk of preemption of {share(digest.risks / digest.held)}."
    )


def coverage(found: RunProfile, check: Check) -> str:
    stretch = check.stretch
    # A request's line comes before its last step's.
    if stretch.usage.steps + 1 >= found.usage.steps or found.digest is None:
        return ""
    began_s = found.digest.series.began_s
    return (
        f"Only the busiest stretch is modelled: {len(stretch.requests):,} requests, from "
        f"{seconds(max(0, stretch.first_s - began_s))} to {seconds(stretch.last_s - began_s)}."
    )


def caveats(advice: Advice) -> str:
    """What the model leaves out, for the changes that it favours."""
    notes = {
        "cache": "More cache must come from a higher --gpu-memory-utilization, a smaller "
        "--kv-cache-dtype or more GPUs, which moorage llm advise sizes; a step's cost is taken "
        "to stay the same.",
        "batching": "Larger batches take some memory from the cache, which is not modelled.",
        "swap": "Swapping is vLLM's offload of the cache to host memory; multiply its size by the "
        "engine's GPUs. Stores are taken to be free, and loads to stall the batch.",
    }
    kinds = {each.change.kind for each in advice.what_ifs if each.helps}
    larger = ("seqs_x2", "tokens_x2")
    if not any(each.helps and each.change.name in larger for each in advice.what_ifs):
        kinds.discard("batching")
    kinds |= {"cache", "batching"} if "both" in kinds else set()
    return " ".join(note for kind, note in notes.items() if kind in kinds)


def what_if_rows(advice: Advice, check: Check) -> tuple[list[str], list[list[str]]]:
    """Heads and rows, of which the first is the run as it was."""
    heads = ["throughput", "mean latency", "", "mean wait", "preemptions"]
    rows = [("As it ran", check.modelled, None, None)] + [
        (each.change.title, each.outcome, each.throughput_ratio, each.latency_ratio)
        for each in advice.tried
    ]
    cells = [
        [
            title,
            change(faster),
            seconds(outcome.latency_s),
            change(latency),
            seconds(outcome.wait_s),
            f"{outcome.preemptions:,}",
        ]
        for title, outcome, faster, latency in rows
    ]
    if check.pace == "arrivals":
        return ["", *heads[1:]], [[row[0], *row[2:]] for row in cells]
    return ["", *heads], cells


def run_rows(profile: Profile, most: int) -> tuple[list[str], list[list[str]]]:
    """Of the longest, if there are more."""
    heads = ["run", "engine", "started", "lasted", "requests", "generated", "preemptions"]
    shown = set(sorted(profile.runs, key=lambda each: -each.usage.working_s)[:most])
    rows = [
        [
            str(number),
            str(each.run.engine),
            "replay" if each.run.modelled else started(each),
            format_time(each.span_s),
            f"{each.totals.requests:,}",
            f"{each.totals.generated_tokens:,}",
            f"{each.totals.preemptions:,}",
            BOUNDS[each.verdict.bound],
        ]
        for number, each in enumerate(profile.runs, 1)
        if each in shown
    ]
    return [*heads, "verdict"], rows
