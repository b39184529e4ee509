"""Closes in on the least loss at each deadline from both sides, until they meet or time is up."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from moorage.policies.choices import Choices, Floats, Found, Ints, lower_edge
from moorage.policies.loss_bound import LossBound
from moorage.policies.search import search

# Up to this many saves, and partial plans, bounds cost more than they spare.
_FEW_SAVES = 40
_FEW = 6000
# These keep memory under 1 GB and time under a minute: partial plans at one step, and in all.
_MOST_AT_ONCE = 2_000_000
_MOST_IN_ALL = 40_000_000
# How far above the lower bound each search looks, as a share of it. The last looks everywhere.
_REACHES = (1e-4, 1e-3, 4e-3, 0.016, 0.064, np.inf)
# The prices of a second that the greedy plans try, as shares of the dearest that can matter.
_PRICE_SHARES = np.append(np.geomspace(1, 1e-6, 48), 0)


def best_plans(
    choices: Choices, first_s: int, in_time: Callable[[], bool]
) -> tuple[list[Found], Floats, bool]:
    """The plans, quickest first; a lower bound where each is last the best; and whether all meet.

    Only deadlines from `first_s` on are searched for.
    """
    useful = choices.useful()
    few = np.count_nonzero(choices.seconds[useful]) <= _FEW_SAVES
    if few and (plans := search(choices, useful, None, lambda count: count <= _FEW)):
        return plans, np.array([plan.loss for plan in plans], dtype=np.float64), True

    plans = lower_edge(list(_greedy_plans(choices)))
    bound = LossBound(choices, first_s, in_time)
    least = bound.least.copy()
    opens_s = np.maximum(np.arange(len(least)) * bound.tick_s, first_s)
    unproven = np.arange(len(least)) >= first_s // bound.tick_s
    weighed = 0

    def may_weigh(count: int) -> bool:
        nonlocal weighed
        weighed += count
        return count <= _MOST_AT_ONCE and weighed <= _MOST_IN_ALL and in_time()

    for reach in _REACHES:
        known = _loss_at(plans, opens_s)
        step = reach * np.maximum(bound.least, known / 100) if reach < np.inf else np.inf
        ceilings = np.where(unproven, np.minimum(known, bound.least + step), -1)
        alive = useful & bound.alive(ceilings)
        found = search(choices, alive, partial(bound.judges, ceilings), may_weigh)
        if found is None:
            break
        plans = lower_edge([*plans, *found])
        # A tick of many seconds is proven only if it is at its first.
        unproven &= _loss_at(plans, opens_s) > ceilings
        least = np.maximum(least, ceilings)
        if not unproven.any():
            break
    until_s = np.array([*(plan.seconds - 1 for plan in plans[1:]), choices.deadline_s])
    losses, ticks = _loss_at(plans, until_s), until_s // bound.tick_s
    proven = ~unproven[ticks] & (until_s >= first_s)
    return plans, np.where(proven, losses, np.minimum(losses, least[ticks])), not unproven.any()


def _loss_at(plans: list[Found], seconds: Ints) -> Floats:
    at = np.searchsorted([plan.seconds for plan in plans], seconds, side="right") - 1
    return np.array([plan.loss for plan in plans], dtype=np.float64)[at]


def _greedy_plans(choices: Choices) -> Iterator[Found]:
    """Put a price on each second, and take the jobs that then cost least for each node."""
    kills, ends = choices.kills, choices.starts[1:]
    nodes = choices.nodes[kills]
    gain = (choices.loss[kills][choices.job] - choices.loss) * (choices.seconds > 0)
    dearest = (gain / np.maximum(choices.seconds, 1)).max()
    for price in np.unique(2 * dearest * _PRICE_SHARES)[::-1]:
        cost = choices.loss + price * choices.seconds
        best = kills.copy()
        for offset in range(1, int((ends - kills).max())):
            rival = np.minimum(kills + offset, ends - 1)
            best = np.where(cost[rival] < cost[best], rival, best)
        order = (cost[best] / nodes).argsort(kind="stable")
        order = order[: nodes[order].cumsum().searchsorted(choices.need) + 1]
        spare = int(nodes[order].sum()) - choices.need
        taken = []
        for entry, size in zip(
            best[order][::-1].tolist(), nodes[order][::-1].tolist(), strict=True
        ):
            if size <= spare:
                spare -= size
            else:
                taken.append(entry)
        entries = np.sort(taken)
        yield _fitted(choices, entries, gain, choices.deadline_s)
        if price == 2 * dearest:
            yield _fitted(choices, entries, gain, 0)


def _fitted(choices: Choices, entries: Ints, gain: Floats, deadline_s: int) -> Found:
    """With kills in place of the saves that gain least for each second, until the rest fit."""
    seconds = choices.seconds[entries]
    order = (-gain[entries] / np.maximum(seconds, 1)).argsort(kind="stable")
    late = order[seconds[order].cumsum() > deadline_s]
    entries = entries.copy()
    entries[late] = choices.kills[choices.job[entries[late]]]
    return Found(int(choices.seconds[entries].sum()), choices.loss[entries].sum().item(), entries)
