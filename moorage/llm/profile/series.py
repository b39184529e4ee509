"""A run over time, in a bounded number of bins that widen as it goes on."""

import numpy as np

from moorage.llm.profile.steps import HOLDS, Floats, Steps

# A few pixels each.
_BINS = 256
_NARROWEST_S = 1e-3
_TOKENS = ("decode_tokens", "prefill_tokens", "recomputed_tokens")
_ROWS = (*_TOKENS, "blocks", "running", *HOLDS[1:], "preemptions", "peak_blocks")


class Series:
    def __init__(self) -> None:
        # When the first step began and the last one ended.
        self.began_s = self.ended_s = 0.0
        self._width_s = 0.0
        self._sums = np.zeros((len(_ROWS), _BINS))

    def add(self, steps: Steps) -> None:
        if not self._width_s:
            self.began_s = self.ended_s = float(steps.ended_s[0] - steps.took_s[0])
            self._width_s = _NARROWEST_S
        # A step counts towards every bin that it spans, so sums are read off a running total.
        moments = np.column_stack([steps.ended_s - steps.took_s, steps.ended_s]).ravel()
        moments = np.maximum.accumulate(np.maximum(moments, self.ended_s))
        self.ended_s = float(moments[-1])
        while self.ended_s - self.began_s > self._width_s * _BINS:
            self._widen()
        edges = self.began_s + self._width_s * np.arange(1, _BINS + 1)
        levels = [steps.blocks, steps.running, *(steps.waiting * steps.held(h) for h in HOLDS[1:])]
        amounts = [getattr(steps, name) for name in _TOKENS] + [x * steps.took_s for x in levels]
        for sums, amount in zip(self._sums, amounts, strict=False):
            so_far = np.repeat(np.concatenate([[0], np.cumsum(amount)]), 2)[1:-1]
            sums += np.diff(np.interp(edges, moments, so_far, left=0), prepend=0)
        bins = edges.searchsorted(moments).clip(max=_BINS - 1)
        np.add.at(self._sums[-2], bins[::2], steps.preemptions)
        np.maximum.at(self._sums[-1], bins, np.repeat(steps.blocks, 2))

    def _widen(self) -> None:
        pairs = self._sums.reshape(len(_ROWS), -1, 2)
        merged = np.vstack([pairs[:-1].sum(axis=2), pairs[-1].max(axis=1)])
        self._sums = np.hstack([merged, np.zeros_like(merged)])
        self._width_s *= 2

    @property
    def span_s(self) -> float:
        return self.ended_s - self.began_s

    @property
    def edges_s(self) -> Floats:
        """From `began_s`. The last bin has what is left: from half a width to one and a half."""
        count = max(1, round(self.span_s / self._width_s))
        return np.append(self._width_s * np.arange(count), max(self.span_s, _NARROWEST_S))

    def sums(self, name: str) -> Floats:
        starts = np.arange(len(self.edges_s) - 1)
        return np.add.reduceat(self._sums[_ROWS.index(name)], starts)

    def means(self, name: str) -> Floats:
        """Tokens a second; or blocks, or requests that run or wait for a reason, on average."""
        means: Floats = self.sums(name) / np.diff(self.edges_s)
        return means

    @property
    def peak_blocks(self) -> Floats:
        peaks = np.maximum.reduceat(self._sums[-1], np.arange(len(self.edges_s) - 1))
        # In the middle of a long step there is a mean, and no step begins or ends.
        highest: Floats = np.maximum(peaks, self.means("blocks"))
        return highest
