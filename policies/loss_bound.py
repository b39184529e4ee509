"""Lower bounds on what a partial plan will come to lose, by which the search drops hopeless ones.

The deadline is replaced by a price on each second, and jobs are taken as divisible (a Lagrangian
relaxation). Any price gives a true bound, and each is tight near one deadline, so several are used.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moorage.policies.frontier import Ints, Losses, Mask

Floats = NDArray[np.float64]

# Prices tried, as shares of the dearest that can matter: fine steps over twelve decades, and zero.
_PRICE_SHARES = np.append(0.8 ** np.arange(124), 0)
_SAMPLED_DEADLINES = 48
# Partial plans that a rough search keeps for each price. More finds better plans, more slowly.
_PROMISING = 32
# The bounds are in floating point; this slack keeps rounding from cutting a best plan.
_SLACK = 1 + 1e-9


class LossBound:
    """For jobs in the order of the search: their nodes, and their actions as (seconds, loss)."""

    def __init__(
        self,
        nodes: Sequence[int],
        actions: Sequence[Sequence[tuple[int, float]]],
        need: int,
        deadline_s: int,
    ) -> None:
        self._nodes = np.array(nodes, dtype=np.float64)
        self._need, self._deadline_s = need, deadline_s
        starts = np.cumsum([0, *map(len, actions[:-1])])
        seconds, loss = np.array([pair for job in actions for pair in job], dtype=np.float64).T
        dearest = max(((job[0][1] - b) / s for job in actions for s, b in job[1:]), default=0.0)

        def costs(price: float) -> Floats:
            return np.minimum.reduceat(loss + price * seconds, starts)

        prices = np.unique(dearest * _PRICE_SHARES)
        least = np.array([_Divisible(self._nodes, costs(p)).cost(-1, need) for p in prices])
        deadlines = np.append(0, np.geomspace(1, max(deadline_s, 1), _SAMPLED_DEADLINES).round())
        tightest = (least - np.outer(deadlines, prices)).argmax(axis=1)
        used = np.unique(tightest)
        self._prices, self._least = prices[used], least[used]
        self._reach_s = [deadlines[tightest == index].max() for index in used]
        self._relaxed = [_Divisible(self._nodes, costs(price)) for price in self._prices]

    def promising(self, done: int, short: Ints, seconds: Ints, loss: Losses) -> Mask:
        """The finished plans, and a few others for each deadline, once job `done` is decided."""
        keep: Mask = short == 0
        # Plans that take no time get places of their own, so that every deadline has a plan.
        for index, reach_s in [*enumerate(self._reach_s), (-1, 0)]:
            fit = np.flatnonzero(seconds <= reach_s)
            cost = self._at_least(index, done, short[fit], seconds[fit], loss[fit])
            keep[fit[cost.argsort(kind="stable")[:_PROMISING]]] = True
        return keep

    def ceilings(self, seconds: Ints, loss: Losses) -> dict[int, tuple[float, int]]:
        """What it takes to match known plans (quickest first, from 0 s): cost and seconds by price.

        A known plan stands until the next is possible. A plan that matches it loses no more, and
        takes no longer than that, so at any price it costs no more than that corner of the curve.
        """
        until_s = np.append(seconds[1:] - 1, self._deadline_s)
        crossover_s = np.diff(self._least) / np.diff(self._prices)  # falls as the price rises
        tightest = np.searchsorted(-crossover_s, -until_s)
        cost = (loss + self._prices[tightest] * until_s) * _SLACK + np.finfo(np.float64).tiny
        return {
            index: (cost[tightest == index].max(), until_s[tightest == index].max())
            for index in np.unique(tightest).tolist()
        }

    def hopeful(
        self,
        ceilings: dict[int, tuple[float, int]],
        done: int,
        short: Ints,
        seconds: Ints,
        loss: Losses,
    ) -> Mask:
        """The partial plans that may yet come in under one of the ceilings."""
        keep = np.zeros(len(short), dtype=np.bool_)
        for index, (cost, until_s) in ceilings.items():
            fit = np.flatnonzero(~keep & (seconds <= until_s))
            at_least = self._at_least(index, done, short[fit], seconds[fit], loss[fit])
            keep[fit] = at_least <= cost
        return keep

    def _at_least(self, index: int, done: int, short: Ints, seconds: Ints, loss: Losses) -> Floats:
        if self._need < len(short):  # then a look-up is quicker than a search for each
            rest = self._relaxed[index].cost(done, np.arange(self._need + 1))[short]
        else:
            rest = self._relaxed[index].cost(done, short)
        return np.asarray(loss + self._prices[index] * seconds + rest)


class _Divisible:
    """Jobs that can be taken in part, so that the cheapest nodes are simply taken first."""

    def __init__(self, nodes: Floats, cost: Floats) -> None:
        # A job of no nodes, which is never decided, starts every sum at zero.
        order = np.argsort(cost / nodes, kind="stable")
        self._job = np.append(len(nodes), order)
        self._nodes, self._cost = np.append(0, nodes[order]), np.append(0, cost[order])

    def cost(self, done: int, short: Ints | int) -> Floats:
        """Of freeing `short` nodes with the jobs after `done`, which must hold that many."""
        later = self._job > done
        return np.asarray(np.interp(short, self._nodes[later].cumsum(), self._cost[later].cumsum()))
