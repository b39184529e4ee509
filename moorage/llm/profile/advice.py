"""Runs the recorded requests through the scheduler's model: as it was set, and as it might be."""

import math
from collections.abc import Callable
from typing import NamedTuple

from moorage.llm.profile.changes import WATERMARKS, Change, changes
from moorage.llm.profile.stretch import Stretch
from moorage.llm.record import Run
from moorage.policies.llm.batching import Engine, Load, Outcome, serve
from moorage.policies.llm.cost_fit import Fit

_FEWEST_REQUESTS = 5
# The model's worst error on the recorded run, up to which its advice is good, and rough.
GOOD, ROUGH = 0.10, 0.30
CHECKED = ("working_s", "steps", "computed_tokens", "latency_s")
# A smaller gain is not worth a restart, and within the model's error.
_WORTH = 0.05


class WhatIf(NamedTuple):
    change: Change
    outcome: Outcome
    # Against the model of the run as it was. None where arrivals set the pace.
    throughput_ratio: float | None
    latency_ratio: float

    @property
    def gain(self) -> float:
        if self.throughput_ratio is None:
            return 1 - self.latency_ratio
        return self.throughput_ratio - 1

    @property
    def helps(self) -> bool:
        return self.gain >= _WORTH


class Check(NamedTuple):
    """The model beside the record, for the requests that it was given."""

    stretch: Stretch
    load: Load
    pace: str
    engine: Engine
    recorded: Outcome
    modelled: Outcome

    def error_of(self, figure: str) -> float:
        recorded: float = getattr(self.recorded, figure)
        modelled: float = getattr(self.modelled, figure)
        return modelled / recorded - 1 if recorded else float(modelled > 0)

    @property
    def error(self) -> float:
        return max(abs(self.error_of(figure)) for figure in CHECKED)


class Advice(NamedTuple):
    # "good", "rough" or "withheld".
    trust: str
    # Why it is withheld: "requests", "steps", "cost" or "error".
    fault: str = ""
    check: Check | None = None
    what_ifs: tuple[WhatIf, ...] = ()

    @property
    def tried(self) -> list[WhatIf]:
        """Those that could have made a difference."""
        return [each for each in self.what_ifs if each.change.matters]


def advise(
    run: Run,
    stretch: Stretch | None,
    fit: Fit | None,
    swap_bytes_s: float,
    tell: Callable[[float], None],
) -> Advice:
    if stretch is None or len(stretch.requests) < _FEWEST_REQUESTS:
        return Advice("withheld", "requests")
    if fit is None:
        return Advice("withheld", "steps")
    engine = Engine(
        run.cache, run.max_num_seqs, run.max_num_batched_tokens, run.prefix_caching, run.watermark
    )
    load, pace = stretch.load()
    load = load._replace(sharing=_sharing(run, load, stretch))
    recorded = _recorded(stretch)

    def checked(watermark: float) -> Check:
        reserving = engine._replace(watermark=watermark)
        return Check(stretch, load, pace, reserving, recorded, serve(load, reserving, fit.cost))

    check = checked(run.watermark)
    if run.policy == "predictive" and stretch.usage.held_s["prediction"]:
        # Its sampled futures would take minutes. In effect it keeps a reserve, which is found here.
        others = (checked(share) for share in WATERMARKS if share > run.watermark)
        check = min([check, *others], key=_distance)
    base = check.modelled
    if fit.undetermined:
        return Advice("withheld", "cost", check)
    if check.error > ROUGH or not base.latency_s:
        return Advice("withheld", "error", check)

    what_ifs: dict[str, WhatIf] = {}
    candidates = changes(run, check.engine, base, stretch.usage, swap_bytes_s)
    for done, change in enumerate(candidates, 1):
        tell(done / (len(candidates) + 1))
        outcome = serve(load, change.engine, fit.cost) if change.matters else base
        faster = None if pace == "arrivals" else base.span_s / outcome.span_s
        what_if = WhatIf(change, outcome, faster, outcome.latency_s / base.latency_s)
        # Of several values for one setting, the best is kept.
        if change.name not in what_ifs or what_if.gain > what_ifs[change.name].gain:
            what_ifs[change.name] = what_if
    alone = max(what_ifs["cache_x2"].gain, what_ifs["seqs_x2"].gain, 0)
    if what_ifs["cache_seqs_x2"].gain < alone + _WORTH:
        del what_ifs["cache_seqs_x2"]
    if "cache" not in what_ifs["cache_x2"].outcome.limits:
        del what_ifs["cache_x4"]
    return Advice("good" if check.error <= GOOD else "rough", "", check, (*what_ifs.values(),))


def _distance(check: Check) -> float:
    return abs(check.error_of("steps")) + abs(check.error_of("computed_tokens"))


def _recorded(stretch: Stretch) -> Outcome:
    usage, count = stretch.usage, len(stretch.requests)
    return Outcome(
        steps=usage.steps,
        working_s=usage.working_s,
        span_s=stretch.last_s - stretch.first_s,
        wait_s=stretch.waited_s / count,
        latency_s=stretch.stayed_s / count,
        computed_tokens=usage.computed_tokens,
        recomputed_tokens=usage.recomputed_tokens,
        preemptions=usage.preemptions,
        peak_blocks=usage.peak_blocks,
        block_steps=usage.block_steps,
    )


def _sharing(run: Run, load: Load, stretch: Stretch) -> float:
    """The record does not say whose prefixes are the same, but shared blocks count once in it."""
    requests = load.requests
    blocks = run.cache.blocks_for([each.cached_tokens for each in requests]).tolist()
    cached = math.fsum(n * each.output_tokens for n, each in zip(blocks, requests, strict=True))
    if not cached:
        return 0.0
    halfway = [each.prompt_tokens + each.output_tokens // 2 for each in requests]
    apart = run.cache.blocks_for(halfway) @ [each.output_tokens for each in requests]
    return min(max(float(apart - stretch.usage.block_steps) / cached, 0), 1)
