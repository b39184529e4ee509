"""The plots of one run."""

from xml.etree.ElementTree import Element

import numpy as np

from moorage.llm.profile import wording
from moorage.llm.profile.batches import MIXES, Batches, size_class
from moorage.llm.profile.digest import Digest
from moorage.llm.profile.report.frame import HALF, Axis, Frame, clock, counts, linear, logarithmic
from moorage.llm.profile.series import Series
from moorage.llm.profile.steps import Floats
from moorage.llm.profile.study import RunProfile
from moorage.pages import section
from moorage.pages.markup import Child, legend, tag
from moorage.units import format_time

_MIXES = {"decode": "decodes alone", "mixed": "both", "prefill": "prefills alone"}
# Of each class of size.
_DOTS = 60
_HALF_HEIGHT = 270


def sections(found: RunProfile, digest: Digest) -> list[Element]:
    series = digest.series
    return [
        section("Tokens", *_tokens(series)),
        section("The cache", *_cache(found, series), *_preemptions(found, series)),
        section(
            "Running and waiting",
            *_running(found, series),
            *_waiting(found, series),
            tag("p.note", holds) if (holds := wording.holds(found, digest)) else None,
        ),
        section("Batch balance", *_balance(digest.batches)),
        section("A step's time", tag("p", wording.cost(found.fit)), *_times(found, digest.batches)),
    ]


def _over_time(series: Series, up: Axis, layers: dict[str, Floats], height: int = 190) -> Frame:
    frame = Frame(clock(float(series.edges_s[-1])), up, height=height)
    frame.stack(series.edges_s, layers)
    return frame


def _top(layers: dict[str, Floats]) -> float:
    return float(np.sum(list(layers.values()), axis=0).max())


def _tokens(series: Series) -> list[Child]:
    layers = {kind: series.means(f"{kind}_tokens") for kind in ("decode", "prefill", "recomputed")}
    frame = _over_time(series, linear("tokens computed a second", _top(layers)), layers, 230)
    return [
        legend(decode="decode", prefill="prefill", recomputed="recomputed after a preemption"),
        frame.svg("Decode, prefill and recomputed tokens a second, over time"),
    ]


def _cache(found: RunProfile, series: Series) -> list[Child]:
    blocks = found.run.blocks or 1
    mean = series.means("blocks") / blocks
    up = Axis("blocks in use", 0, 1, {at: f"{at:.0%}" for at in (0, 0.25, 0.5, 0.75, 1)})
    frame = _over_time(series, up, {"used": mean, "peak": series.peak_blocks / blocks - mean})
    frame.limit(1, f"the whole cache: {wording.cache_size(found)}")
    each = format_time(float(series.edges_s[1]))
    return [
        legend(used=f"mean of each {each}", peak="peak"),
        frame.svg("The share of the cache's blocks in use, over time"),
    ]


def _preemptions(found: RunProfile, series: Series) -> list[Child]:
    if not found.totals.preemptions:
        return [tag("p.note", "Nothing was preempted.")]
    layers = {"recomputed": series.sums("preemptions")}
    up = counts(f"preemptions in each {format_time(float(series.edges_s[1]))}", _top(layers))
    return [_over_time(series, up, layers, 150).svg("Preemptions over time")]


def _running(found: RunProfile, series: Series) -> list[Child]:
    layers, limit = {"used": series.means("running")}, found.run.max_num_seqs
    # A limit that is far off would flatten the plot.
    is_near = _top(layers) > limit / 2
    frame = _over_time(
        series, linear("requests running", limit if is_near else _top(layers)), layers
    )
    if is_near:
        frame.limit(limit, f"--max-num-seqs {limit}")
    return [frame.svg("Requests running, over time")]


def _waiting(found: RunProfile, series: Series) -> list[Child]:
    layers = {hold: means for hold in wording.HOLDS if (means := series.means(hold)).any()}
    if not layers:
        return [tag("p.note", "No request had to wait after a batch was made.")]
    shares = found.verdict.held_shares
    meanings = {hold: f"{wording.HOLDS[hold]}: {wording.share(shares[hold])}" for hold in layers}
    frame = _over_time(series, linear("requests waiting", _top(layers)), layers)
    return [
        legend(**meanings),
        frame.svg("Requests waiting, by the reason, over time"),
        tag("p.note", "The colour says why the queue's head waits. Shares are of working time."),
    ]


def _balance(batches: Batches) -> list[Child]:
    whole_s = batches.by_tokens.sum()
    if not whole_s:
        return [tag("p.note", "No batch had a token.")]
    shares = dict(zip(MIXES, batches.by_tokens.sum(axis=1) / whole_s, strict=True))
    return [
        tag("p", "Where the working time went, by a batch's size and what it mixed."),
        legend(**{mix: f"{words}: {wording.share(shares[mix])}" for mix, words in _MIXES.items()}),
        tag(
            "div.pair",
            _histogram(batches.by_tokens / whole_s, "tokens"),
            _histogram(batches.by_requests / whole_s, "requests"),
        ),
    ]


def _histogram(shares: Floats, unit: str) -> Element:
    classes = max(int(shares.sum(axis=0).nonzero()[0][-1]) + 1, 6)
    every = 1 + classes // 17
    ticks = {float(at): f"{2**at}" if at < 10 else f"{2 ** (at - 10)}k" for at in range(classes)}
    across = Axis(f"{unit} in a batch, up to", -0.5, classes - 0.5, dict([*ticks.items()][::every]))
    up = linear("share of working time", float(shares.sum(axis=0).max()), "{:.0%}".format)
    frame = Frame(across, up, HALF, 230)
    for at in range(classes):
        low = 0.0
        for mix, part in zip(MIXES, shares[:, at].tolist(), strict=True):
            if part:
                meaning = f"up to {2**at:,} {unit}, {_MIXES[mix]}: {part:.1%}"
                frame.bar(mix, at, low, low + part, meaning)
            low += part
    return frame.svg(f"The share of working time by the {unit} in a batch")


def _times(found: RunProfile, batches: Batches) -> list[Child]:
    sample = batches.thinned(_DOTS)
    sample = sample[sample[:, 2] > 0]
    if not len(sample):
        return []
    tokens, context, took_ms, mixes = (sample * [1, 1, 1000, 1]).T
    fitted_ms = took_ms
    if fit := found.fit:
        terms = fit.cost.step_s + fit.cost.token_s * tokens + fit.cost.context_s * context
        fitted_ms = np.maximum(1000 * terms, took_ms.min() / 10)
    up = logarithmic("ms a step", np.concatenate([took_ms, fitted_ms]))

    def scatter(across: Axis, values: Floats) -> Frame:
        frame = Frame(across, up, HALF, _HALF_HEIGHT)
        for code, mix in enumerate(MIXES):
            frame.dots(mix, np.column_stack([values, took_ms])[mixes == code].tolist())
        return frame

    by_tokens = scatter(logarithmic("tokens in the batch", tokens), tokens)
    if fit is None:
        return [legend(**_MIXES), tag("div.pair", by_tokens.svg("Steps' time against tokens"))]
    classes = size_class(tokens)
    middles = [
        (np.median(tokens[classes == c]), np.median(context[classes == c]))
        for c in np.unique(classes)
    ]
    along = np.geomspace(tokens.min(), tokens.max(), 60)
    usual = np.interp(along, *np.transpose(middles))
    by_tokens.line(
        "fit", [(x, 1000 * fit.cost.of(x, 1, c)) for x, c in zip(along, usual, strict=True)]
    )
    by_fit = scatter(up._replace(title="ms by the fit, with the step's own context"), fitted_ms)
    by_fit.line("fit", [(up.low, up.low), (up.high, up.high)])
    return [
        legend(**_MIXES, fit="the fit"),
        tag(
            "div.pair",
            by_tokens.svg("Steps' time against their tokens, with the fit"),
            by_fit.svg("Steps' time against what the fit gives for them"),
        ),
        tag(
            "p.note", "A sample of each size. On the left, the fit is at that size's usual context."
        ),
    ]
