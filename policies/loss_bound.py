"""Lower bounds on loss, by which the search drops hopeless choices and partial plans.

The need for nodes is replaced by a reward for each node freed (a Lagrangian relaxation), which
leaves a knapsack over seconds alone. Any reward gives a true bound, and each is tight near some
deadlines, so several are used. Time is in ticks, with each save rounded down; a tick is a second
unless the deadline is long.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from moorage.policies.choices import Choices, Floats, Ints, Losses, Mask

_MOST_TICKS = 4096
# Rewards are tried this many at a time, in rounds that close in on the tightest.
_REWARDS = 16
_ROUNDS = 4
# The bounds are in floating point; this share of their terms keeps rounding from cutting a plan.
_SLACK = 1e-10
# Partial plans are judged this many at a time, to stay in the processor's cache.
_BATCH = 512
# A partial plan that strays from the best count of nodes is caught by a higher or a lower reward.
_FACTORS = (1, 0.7, 1.7)

Judge = Callable[[Ints, Ints, Losses], Mask]


class LossBound:
    """`least` bounds the loss at each tick, and is tightest from `first_s` on."""

    def __init__(self, choices: Choices, first_s: int, in_time: Callable[[], bool]) -> None:
        self._choices = choices
        self.tick_s = choices.deadline_s // _MOST_TICKS + 1
        self._ticks = choices.seconds // self.tick_s
        self._span = choices.deadline_s // self.tick_s + 1
        self._kill = choices.kills[choices.job]

        # Past the price at which kills alone free enough, a higher reward only loosens the bound.
        nodes, loss = choices.nodes[choices.kills], choices.loss[choices.kills]
        order = (loss / nodes).argsort()
        last = order[nodes[order].cumsum().searchsorted(choices.need)]
        rewards = np.append(0, loss[last] / nodes[last] * np.geomspace(1e-3, 1, _REWARDS))
        bounds = self._relaxed(rewards)
        for _ in range(_ROUNDS - 1):
            used = np.unique(bounds[:, first_s // self.tick_s :].argmax(axis=0))
            if len(used) > 2 * _REWARDS or not in_time():
                break
            below = np.unique(np.clip(np.append(used - 1, used), 0, len(rewards) - 2))
            parts = np.linspace(0, 1, max(2, _REWARDS // len(below)) + 1)[1:-1]
            more = (rewards[below, None] + np.diff(rewards)[below, None] * parts).ravel()
            rewards, bounds = np.append(rewards, more), np.vstack([bounds, self._relaxed(more)])
            order = rewards.argsort()
            rewards, bounds = rewards[order], bounds[order]
        self._rewards, self._bounds = rewards, bounds
        self._slack = _SLACK * (rewards[-1] * choices.nodes.sum() + 1e-300)
        self.least: Floats = np.maximum(bounds.max(axis=0) - self._slack, 0)

    def alive(self, ceilings: Floats) -> Mask:
        """The choices that a plan may hold which, at some tick, loses no more than its ceiling."""
        alive = np.zeros(len(self._ticks), dtype=np.bool_)
        for index, ticks, limits in self._by_reward(ceilings):
            # For each length of a choice: how the best of all other jobs does in the time left.
            rest = np.full(self._span, np.inf)
            for tick, limit in zip(ticks.tolist(), limits.tolist(), strict=True):
                beside = rest[: tick + 1]
                np.minimum(beside, self._bounds[index, tick::-1] - limit, out=beside)
            alive |= self._extra(self._rewards[index]) + rest[self._ticks] <= 0
        return alive

    def judges(self, ceilings: Floats, steps: Sequence[Ints], last: Ints) -> Iterator[Judge]:
        """For each step, which partial plans may still come in under a ceiling after it.

        A step is one job's entries. `last` are kills that may be added after all steps.
        """
        groups = list(self._by_reward(ceilings))
        rewards = self._rewards[[index for index, _, _ in groups]]
        table = np.full((len(groups), 1 + max(ticks[-1] for _, ticks, _ in groups)), np.inf)
        for row, (_, ticks, limits) in zip(table, groups, strict=True):
            row[ticks] = -limits
        table = np.minimum.accumulate(table[:, ::-1], axis=1)[:, ::-1]
        table, rewards = np.tile(table, (len(_FACTORS), 1)), np.outer(_FACTORS, rewards).ravel()
        table = table + np.minimum(self._costs(rewards, last), 0).sum(axis=1, keepdims=True)

        # The tables are made last step first and used first step first. Only a few are kept.
        stride = math.isqrt(len(steps)) + 1
        kept = {}
        for number in reversed(range(len(steps))):
            if number % stride == stride - 1 or number == len(steps) - 1:
                kept[number] = table
            if number >= stride:
                table = self._with(table, rewards, steps[number])
        for end in sorted(kept):
            block = [kept.pop(end)]
            for number in range(end, end - end % stride, -1):
                block.append(self._with(block[-1], rewards, steps[number]))
            while block:
                yield self._judge(block.pop(), rewards)

    def _judge(self, table: Floats, rewards: Floats) -> Judge:
        def hopeful(short: Ints, seconds: Ints, loss: Losses) -> Mask:
            ticks = seconds // self.tick_s
            keep: Mask = ticks < table.shape[1]
            for start in range(0, len(keep), _BATCH):
                part = slice(start, start + _BATCH)
                rest = table.take(ticks[part], axis=1, mode="clip")
                rest += rewards[:, None] * short[part].astype(np.float64)
                rest = rest.reshape(len(_FACTORS), -1, rest.shape[1]).max(axis=0)
                keep[part] &= rest.min(axis=0) + loss[part] <= 0
            return keep

        return hopeful

    def _by_reward(self, ceilings: Floats) -> Iterator[tuple[int, Ints, Floats]]:
        """Each tick that has a ceiling is judged by the reward that is tightest there."""
        ticks = np.flatnonzero(ceilings >= 0)
        tightest = self._bounds[:, ticks].argmax(axis=0)
        for index in np.unique(tightest).tolist():
            own = ticks[tightest == index]
            yield index, own, ceilings[own] * (1 + _SLACK) + self._slack

    def _costs(self, rewards: Floats, entries: Ints) -> Floats:
        return self._choices.loss[entries] - rewards[:, None] * self._choices.nodes[entries]

    def _extra(self, reward: float) -> Floats:
        """What each choice costs beyond the better of leaving its job and killing it."""
        cost = self._choices.loss - reward * self._choices.nodes
        return np.asarray(cost - np.minimum(cost[self._kill], 0))

    def _with(self, table: Floats, rewards: Floats, entries: Ints) -> Floats:
        """From the least cost after a job, by the ticks spent so far, to the least before it."""
        costs, ticks = self._costs(rewards, entries), self._ticks[entries]
        before: Floats = table + costs[:, ticks == 0].min(axis=1, keepdims=True, initial=np.inf)
        for column, tick in enumerate(ticks.tolist()):
            if 0 < tick < table.shape[1]:
                cells = before[:, :-tick]
                np.minimum(cells, table[:, tick:] + costs[:, column, None], out=cells)
        return before

    def _relaxed(self, rewards: Floats) -> Floats:
        """The bound for each reward and tick."""
        choices = self._choices
        saves = np.flatnonzero(choices.seconds)
        quickest = self._ticks[choices.kills[np.diff(choices.starts) > 2] + 1]
        most_saves = np.sort(quickest).cumsum().searchsorted(self._span)
        ticks = self._ticks[saves].astype(np.uint16)
        # Several saves of one job can share a tick.
        places = most_saves * (1 if self.tick_s == 1 else np.diff(choices.starts).max())
        first = np.sort(ticks).searchsorted(np.sort(ticks))
        leads = np.arange(len(saves)) - first < places

        # Of equally long saves, only the best can be taken: as many as any plan has room for.
        useful = np.zeros(len(choices.job), dtype=np.bool_)
        for reward in rewards:
            extra = self._extra(reward)[saves]
            order = extra.argsort()
            best = order[ticks[order].argsort(kind="stable")][leads]
            useful[saves[best[extra[best] < 0]]] = True
        savers = np.unique(choices.job[useful])
        others = np.delete(choices.kills, savers)
        fixed = rewards * choices.need + np.minimum(self._costs(rewards, others), 0).sum(axis=1)
        table = np.repeat(fixed[:, None], self._span, axis=1)
        for job in savers.tolist():
            table = self._with(table, rewards, np.arange(*choices.starts[job : job + 2]))
        return table[:, ::-1]
