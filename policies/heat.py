"""How often a process uses each block of its memory, and which blocks to look at next.

A trial clears a page's accessed bit, waits for a window, and looks at it again. With a share `p` of
hits, the page is used -ln(1 - p) times a window. Every huge page is hit in a long window, so the
window is shortened until the blocks that compete for the fast tier differ.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# A block gives way only to one that is surely this much hotter.
HYSTERESIS = 1.5
# Standard deviations in the bounds on a block's heat.
_Z = 1.5
# The weight that earlier trials keep at each new look.
_KEPT = 0.7
# Trials at windows that differ by more than this do not add up.
_SAME_WINDOW = 1.6
# A block has changed if its new bounds are this far from its old ones.
_CHANGE = 1.5
# With this share of changed blocks in a look, the program has gone on to something else.
_NEW_PHASE = 0.1
# A hot block gets at least this much of an even share of its process's accesses.
_HOT = 0.5
_SATURATED, _FAINT, _BUSY, _SOME = 0.9, 0.6, 0.2, 0.1
# Neighbours speak for unseen blocks if they differ this much less often than by chance.
_COHERENT = 0.25
_LEAST_SAMPLE, _LEAST_HOT = 32, 8
# A look with less than this of the expected hits fell into a pause.
_LULL = 0.2


@dataclass(frozen=True)
class Heat:
    """One entry a block, in order of address. A block without trials is unknown."""

    hits: Floats
    trials: Floats
    # The block's accesses a second, if a trial's page is used once a window.
    scale: Floats
    seen_at: NDArray[np.float64]

    @classmethod
    def unknown(cls, count: int) -> Self:
        hits, trials, scale = np.zeros((3, count), np.float32)
        return cls(hits, trials, scale, np.zeros(count))

    def rearranged(self, old: Indices, new: Indices, count: int) -> "Heat":
        fresh = Heat.unknown(count)
        for name in ("hits", "trials", "scale", "seen_at"):
            getattr(fresh, name)[new] = getattr(self, name)[old]
        return fresh


@dataclass(frozen=True)
class Look:
    blocks: Indices
    hits: Floats
    trials: float
    scale: Floats


@dataclass(frozen=True)
class Bounds:
    """Accesses a second. A block that was never seen in use has a `low` of 0."""

    low: Floats
    high: Floats
    # The least heat of a hot block.
    hot: float

    @classmethod
    def even(cls, count: int, is_hot: bool) -> Self:
        """For memory that is taken to be in use, unmeasured."""
        heat = np.full(count, 1e9 if is_hot else 1e-9, np.float32)
        return cls(heat, heat, 1)


def is_lull(heat: Heat, look: Look) -> bool:
    """Whether hardly anything was used. That says little about which blocks matter."""
    if not (known := heat.trials > 0).any():
        return False
    rates = _estimate(heat.hits[known], heat.trials[known], heat.scale[known])
    sample = rates[:: max(1, len(rates) // 4096)]
    expected = look.trials * -np.expm1(-sample / look.scale.mean()).mean()
    return bool(look.hits.mean() < _LULL * expected)


def learn(heat: Heat, look: Look, among: Mask, now: float) -> tuple[Heat, float]:
    """The heat after a look, and the share of the known blocks in it that have changed.

    The look speaks only for the blocks that it was drawn `among`.
    """
    blocks = look.blocks
    hits, trials, scale = heat.hits[blocks], heat.trials[blocks], heat.scale[blocks]
    low, high = _interval(hits, trials, scale)
    new_low, new_high = _interval(look.hits, np.full_like(trials, look.trials), look.scale)
    changed = (new_low > high * _CHANGE) | (low > new_high * _CHANGE)
    # A program that only runs faster or slower has not changed.
    changed &= _are_hot(_estimate(hits, trials, scale), trials > 0) != _are_hot(
        _estimate(look.hits, np.full_like(trials, look.trials), look.scale), trials > 0
    )
    share = float(changed.sum() / max(_LEAST_SAMPLE, np.count_nonzero(trials)))
    if _has_left(low, _estimate(hits, trials, scale), look, trials > 0):
        share = 1
    alike = (scale < look.scale * _SAME_WINDOW) & (look.scale < scale * _SAME_WINDOW)
    kept = np.where(alike & ~changed, _KEPT, 0)
    after = Heat(heat.hits.copy(), heat.trials.copy(), heat.scale.copy(), heat.seen_at.copy())
    if share >= _NEW_PHASE:
        after, kept = forget(after, among), kept * 0
    after.hits[blocks] = hits * kept + look.hits
    after.trials[blocks] = total = trials * kept + look.trials
    after.scale[blocks] = (scale * trials * kept + look.scale * look.trials) / total
    after.seen_at[blocks] = now
    return after, share


def forget(heat: Heat, blocks: Mask) -> Heat:
    none = np.float32(0)
    return replace(
        heat, hits=np.where(blocks, none, heat.hits), trials=np.where(blocks, none, heat.trials)
    )


def bounds(heat: Heat) -> Bounds:
    """Where heat lies in long runs, a coarse sample speaks for the blocks in between."""
    low, high = _interval(heat.hits, heat.trials, heat.scale)
    known, hot_from, is_hot = _survey(heat)
    if len(known) < len(low) and _is_coherent(is_hot):
        gaps, left, right = _gaps(heat, known)
        agree = is_hot[left] == is_hot[right]
        gaps, left, right = gaps[agree], known[left[agree]], known[right[agree]]
        low[gaps] = np.minimum(low[left], low[right])
        high[gaps] = np.maximum(high[left], high[right])
    return Bounds(low, high, hot_from)


def choose(
    heat: Heat, among: Mask, is_fast: Mask, count: int, draws: np.random.Generator
) -> Indices:
    """Edges between hot and cold runs, unknown blocks, misplaced ones, and the longest unseen."""
    # Ties are drawn by lot, since a regular grid would fall in step with a strided program.
    order = np.where(heat.trials > 0, heat.seen_at, -2) + draws.random(len(among))
    known, hot_from, is_hot = _survey(heat)
    order[_misplaced(heat, known[among[known]], is_fast, hot_from)[: count // 2]] = -1
    if len(known) < len(among) and _is_coherent(is_hot):
        gaps, left, right = _gaps(heat, known)
        edges = gaps[(is_hot[left] != is_hot[right]) & among[gaps]]
        order[draws.permutation(edges)[: count // 2]] = -3
    candidates = np.flatnonzero(among)
    if len(candidates) > count:
        candidates = candidates[np.argpartition(order[candidates], count)[:count]]
    return np.sort(candidates)


def next_window(window_s: float, look: Look, fits: float) -> float:
    """`fits` is the share of these blocks that the fast tier can hold."""
    shares = look.hits / look.trials
    saturated = float(np.mean(shares >= _SATURATED))
    if saturated > min(fits, 0.5):
        return window_s / (4 if np.mean(shares == 1) > 0.9 else 2)
    # Saturated blocks are underrated, so that busy ones beside them would pass for hot.
    if saturated > _SOME and np.mean(shares[shares < _SATURATED]) > _BUSY:
        return window_s / 2
    if not is_faint(look):
        return window_s
    # Straight to where the hottest are no longer faint.
    too_short = math.log1p(-_FAINT) / math.log1p(-_top_share(look))
    return window_s * min(8.0, 2.0 ** math.ceil(math.log2(too_short)))


def is_faint(look: Look) -> bool:
    """Whether even the hottest blocks were often missed."""
    return 0 < _top_share(look) < _FAINT


def _top_share(look: Look) -> float:
    return float(np.sort(look.hits)[-max(1, len(look.hits) // 50) :].mean() / look.trials)


def _estimate(hits: Floats, trials: Floats, scale: Floats) -> Floats:
    return (-np.log1p(-hits / (trials + 0.5)) * scale).astype(np.float32)


def _interval(hits: Floats, trials: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """Wilson's, as rates. There is no upper bound for a block that was hit nearly every time."""
    middle = hits + _Z**2 / 2
    spread = _Z * np.sqrt(np.maximum(0, hits * (1 - hits / np.maximum(trials, 1))) + _Z**2 / 4)
    least, most = ((middle + way * spread) / (trials + _Z**2) for way in (-1, 1))
    low = np.where(hits >= 0.5, -np.log1p(-np.clip(least, 0, 0.999)) * scale, 0)
    bounded = hits < _SATURATED * trials
    high = np.where(bounded, -np.log1p(-np.clip(most, 0, 0.999)) * scale, np.inf)
    return low.astype(np.float32), high.astype(np.float32)


def _survey(heat: Heat) -> tuple[Indices, float, Mask]:
    """The known blocks, the least heat of a hot one, and which of them are hot."""
    known = np.flatnonzero(heat.trials)
    rates = _estimate(heat.hits[known], heat.trials[known], heat.scale[known])
    hot_from = _HOT * float(rates.mean()) if rates.any() else float(np.finfo(np.float32).max)
    return known, hot_from, rates >= hot_from


def _misplaced(heat: Heat, known: Indices, is_fast: Mask, hot_from: float) -> Indices:
    """Pairs that would change places if the estimates were sure, the most unequal first."""
    rates = np.zeros(len(is_fast), np.float32)
    rates[known] = _estimate(heat.hits[known], heat.trials[known], heat.scale[known])
    outside = known[~is_fast[known] & (rates[known] >= hot_from)]
    outside = outside[np.argsort(-rates[outside])]
    inside = known[is_fast[known]]
    inside = inside[np.argsort(rates[inside])][: len(outside)]
    pairs = np.column_stack([outside[: len(inside)], inside])
    return pairs[rates[pairs[:, 0]] > HYSTERESIS * rates[pairs[:, 1]]].ravel()


def _has_left(low: Floats, rates: Floats, look: Look, known: Mask) -> bool:
    """Whether the hot blocks have lost half of their part of the hits.

    Where hits are rare that shows long before any one block's change does.
    """
    is_hot = known & (low > _HOT * rates[known].sum() / max(1, known.sum()))
    chances = -np.expm1(-np.where(is_hot, low, rates) / look.scale)
    due = look.hits[known].sum() * chances[is_hot].sum() / max(chances[known].sum(), 1e-9)
    return bool(is_hot.sum() >= _LEAST_HOT and 2 * look.hits[is_hot].sum() < due - _LEAST_HOT)


def _are_hot(rates: Floats, among: Mask) -> Mask:
    return np.asarray(rates > _HOT * rates[among].sum() / max(1, among.sum()))


def _is_coherent(is_hot: Mask) -> bool:
    if len(is_hot) < _LEAST_SAMPLE:
        return False
    by_chance = 2 * is_hot.mean() * (1 - is_hot.mean())
    return bool(np.mean(is_hot[1:] != is_hot[:-1]) <= _COHERENT * by_chance)


def _gaps(heat: Heat, known: Indices) -> tuple[Indices, Indices, Indices]:
    """The unknown blocks, and the places in `known` of their two neighbours."""
    gaps = np.flatnonzero(heat.trials == 0)
    after = np.searchsorted(known, gaps)
    return gaps, np.maximum(after - 1, 0), np.minimum(after, len(known) - 1)
