"""How long answers will be, learnt from those so far: a Kaplan-Meier estimate by prompt length.

Answers that are still growing, or were cut short, count as lasting at least that long. Without
them a server would learn only from the short ones, which finish first.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

# Four bins to a doubling, up to 16 million tokens.
_EDGES = np.unique(np.r_[0, np.round(2 ** (np.arange(24 * 4 + 1) / 4))])
_BINS = len(_EDGES) - 1
# Prompts are classed by two steps to a doubling.
_CLASSES = 48
# Before any answer has ended: a log-logistic spread, wide enough for chat and for reasoning.
_PRIOR_MEDIAN_TOKENS, _PRIOR_SHAPE = 400, 1.2
_PRIOR_SURVIVAL = 1 / (1 + (_EDGES / _PRIOR_MEDIAN_TOKENS) ** _PRIOR_SHAPE)
_PRIOR_HAZARD = 1 - _PRIOR_SURVIVAL[1:] / _PRIOR_SURVIVAL[:-1]
# In each bin, the prior weighs as so many answers, and all answers as so many of one class.
_PRIOR_WEIGHT, _POOLED_WEIGHT = 3, 8
# The table from a cumulative hazard back to a length.
_HAZARD_STEP, _HAZARD_STEPS = 1 / 64, 1024


class Answers(NamedTuple):
    prompt_tokens: Ints
    output_tokens: Ints
    # By itself, and not at a limit.
    has_ended: NDArray[np.bool_]


class Lengths:
    def __init__(self, answers: Answers) -> None:
        classes, rows = np.unique(_classes_of(answers.prompt_tokens), return_inverse=True)
        ended, entered = _counts(answers, rows, len(classes))
        pooled = (ended.sum(0) + _PRIOR_WEIGHT * _PRIOR_HAZARD) / (entered.sum(0) + _PRIOR_WEIGHT)
        by_class = (ended + _POOLED_WEIGHT * pooled) / (entered + _POOLED_WEIGHT)
        hazard = np.vstack([by_class, pooled])
        # A class that has not been seen gets the last row.
        self._row = np.full(_CLASSES, len(classes))
        self._row[classes] = np.arange(len(classes))
        self._cumulative = np.zeros((len(hazard), _BINS + 1))
        np.cumsum(-np.log1p(-hazard), axis=1, out=self._cumulative[:, 1:])
        levels = np.arange(_HAZARD_STEPS) * _HAZARD_STEP
        self._tokens = np.array([np.interp(levels, row, _EDGES) for row in self._cumulative])

    def remaining(
        self, prompt_tokens: ArrayLike, output_tokens: ArrayLike, luck: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """The tokens to come, for exponential draws with a column for each request."""
        rows = self._row[_classes_of(prompt_tokens)]
        bins, into = _place(output_tokens)
        start, end = self._cumulative[rows, bins], self._cumulative[rows, bins + 1]
        levels = (luck + (start + into * (end - start))) * (1 / _HAZARD_STEP)
        index = np.minimum(levels.astype(np.int64) + 1, _HAZARD_STEPS - 1)
        left: NDArray[np.float64] = self._tokens.take(index + rows * _HAZARD_STEPS) - output_tokens
        return np.maximum(left, 1, out=left)

    def whole(self, luck: NDArray[np.float64]) -> NDArray[np.float64]:
        """`remaining` before the first token, with a row for each class of prompt."""
        index = np.minimum((luck * (1 / _HAZARD_STEP)).astype(np.int64) + 1, _HAZARD_STEPS - 1)
        answers: NDArray[np.float64] = np.maximum(self._tokens[:, index], 1)[self._row]
        return answers


def class_of(prompt_tokens: int) -> int:
    """Prompts of one class have the same answers."""
    return min((prompt_tokens**2).bit_length(), _CLASSES - 1)


def _classes_of(prompt_tokens: ArrayLike) -> Ints:
    _, bit_lengths = np.frexp(np.square(prompt_tokens))
    return np.minimum(bit_lengths, _CLASSES - 1, dtype=np.int64)


def _place(tokens: ArrayLike) -> tuple[Ints, NDArray[np.float64]]:
    """The bin that holds the last token, and the share of it that has been passed."""
    bins = np.minimum(_EDGES[1:].searchsorted(tokens), _BINS - 1)
    return bins, (tokens - _EDGES[bins]) / (_EDGES[bins + 1] - _EDGES[bins])


def _counts(answers: Answers, rows: Ints, count: int) -> tuple[NDArray[np.float64], ...]:
    """For each class and bin: the answers that ended there, and those that could have."""
    bins, into = _place(answers.output_tokens)

    def tally(weights: ArrayLike) -> NDArray[np.float64]:
        sums = np.bincount(rows * _BINS + bins, weights, count * _BINS)
        return sums.reshape(count, _BINS).astype(np.float64)

    last = tally(np.ones(len(rows)))
    passed = last[:, ::-1].cumsum(1)[:, ::-1] - last
    return tally(answers.has_ended), passed + tally(np.where(answers.has_ended, 1, into))
