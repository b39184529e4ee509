"""The sizes and mix of a run's batches, and a sample of them to fit and to plot."""

import numpy as np
from numpy.typing import NDArray

from moorage.llm.profile.steps import Floats, Steps

MIXES = ("decode", "mixed", "prefill")
# Class 0 has a size of 1, and class N the sizes above 2 ** (N - 1) and up to 2 ** N.
_CLASSES = 43
# Each class is sampled apart, since large steps are rare and take much of the time.
_SAMPLED = 200


class Batches:
    def __init__(self) -> None:
        # Seconds, by mix and class.
        self.by_tokens = np.zeros((len(MIXES), _CLASSES))
        self.by_requests = np.zeros((len(MIXES), _CLASSES))
        # Rows of tokens, context tokens, seconds and mix, in a random order within each class.
        self.sample = np.zeros((0, 4))
        self._lots = np.zeros(0)
        self._random = np.random.default_rng(0)

    def add(self, steps: Steps) -> None:
        mix = np.where(steps.prefills == 0, 0, np.where(steps.decodes == 0, 2, 1))
        rows = np.column_stack([steps.tokens, steps.context_tokens, steps.took_s, mix])
        real = steps.tokens > 0
        requests = steps.prefills + steps.decodes
        for seconds, sizes in ((self.by_tokens, steps.tokens), (self.by_requests, requests)):
            np.add.at(seconds, (mix[real], size_class(sizes[real])), steps.took_s[real])
        self.sample = np.vstack([self.sample, rows[real]])
        self._lots = np.append(self._lots, self._random.random(real.sum()))
        order = np.lexsort((self._lots, size_class(self.sample[:, 0])))
        kept = order[_ranks(size_class(self.sample[order, 0])) < _SAMPLED]
        self.sample, self._lots = self.sample[kept], self._lots[kept]

    def thinned(self, each_class: int) -> Floats:
        rows: Floats = self.sample[_ranks(size_class(self.sample[:, 0])) < each_class]
        return rows


def size_class(sizes: Floats) -> NDArray[np.int64]:
    classes: NDArray[np.int64] = np.ceil(np.log2(np.maximum(sizes, 1))).astype(np.int64)
    return classes


def _ranks(sorted_classes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(len(sorted_classes)) - sorted_classes.searchsorted(sorted_classes)
