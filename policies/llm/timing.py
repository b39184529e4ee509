"""A server's own cost of a step, fitted to the steps that it has run.

It runs between steps and prices only what admission can save. The profile's `cost_fit` takes 25
rounds over thousands of steps, to predict all of a step's time.
"""

from collections import deque

import numpy as np
from scipy.optimize import nnls

from moorage.policies.llm.cost import StepCost

# The median of so many passes over a pause for compiling or collecting garbage.
_KEPT = 5
_LEAST_KINDS = 3
# Time that either could explain is put down to the step, and not to its decodes or their context.
_RIDGE = 0.02
# Of the quickest step. Attention can hide the weights' time, which is never nothing.
_LEAST_STEP_SHARE = 0.05


class Timings:
    """Keeps the latest few of each kind of step.

    A busy server's steps are all alike, and only the rare ones tell the terms apart.
    """

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, int, int], deque[tuple[float, int, int, float]]] = {}

    def add(self, took_s: float, prefill_tokens: int, decode_tokens: int, usage: float) -> None:
        """`usage`, the share of the cache in use, stands for the work of attention."""
        kind = prefill_tokens.bit_length(), (decode_tokens**2).bit_length(), int(6 * usage)
        if took_s > 0:
            if kind not in self._kinds:
                self._kinds[kind] = deque(maxlen=_KEPT)
            self._kinds[kind].append((took_s, prefill_tokens, decode_tokens, usage))

    def cost(self) -> StepCost:
        """`step_s` is only the part that fewer and fuller steps would save."""
        if len(self._kinds) < _LEAST_KINDS:
            return StepCost()
        steps = np.array([sorted(kind)[(len(kind) - 1) // 2] for kind in self._kinds.values()])
        took_s = steps[:, 0].copy()
        steps[:, 0] = 1
        # A kind that has been seen once may have been a pause.
        weights = np.sqrt([len(kind) for kind in self._kinds.values()])
        relative = steps * (weights / took_s)[:, None]
        ridge = np.diag(_RIDGE * relative.max(0))[2:]
        terms, _ = nnls(np.vstack([relative, ridge]), np.r_[weights, 0, 0])
        if not terms[1]:
            return StepCost()
        return StepCost(float(max(terms[0], _LEAST_STEP_SHARE * took_s.min())), float(terms[1]))
