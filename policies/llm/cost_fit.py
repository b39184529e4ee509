"""Finds what a step costs from steps that were timed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from moorage.policies.llm.cost import StepCost

Floats = NDArray[np.float64]

_FEWEST_STEPS = 10
# A record counts in these.
_TICK_S = 1e-6
_ROUNDS = 25
# Steps without noise, as a replay's are, would seem to tell any two terms apart.
_LEAST_NOISE = 0.02
# A term is undetermined if its standard error is this share of a typical step.
_MOST_DOUBT = 0.1
# A step that takes so many times its due is a stall, and no noise.
_STALL = 3


class Fit(NamedTuple):
    cost: StepCost
    # The median step's distance from it, as a share.
    error: float
    # Fields of the cost that these steps cannot tell from the others.
    undetermined: tuple[str, ...]


def fit_cost(tokens: Floats, context_tokens: Floats, took_s: Floats) -> Fit | None:
    """No term is negative, and stalls such as a warm-up are ignored. None for too few steps."""
    timed = took_s >= _TICK_S
    if timed.sum() < _FEWEST_STEPS:
        return None
    terms = np.column_stack([np.ones_like(took_s), tokens, context_tokens])[timed]
    scales = np.maximum(terms.mean(axis=0), 1)
    # Errors count as shares of a step's time, since steps differ a hundredfold.
    shares = terms / scales / took_s[timed, None]
    # Or one step that was timed at next to nothing would outweigh the rest.
    weights = np.minimum(1, np.median(took_s[timed]) ** -1 * took_s[timed]) ** 2
    for round_ in range(_ROUNDS):
        root = np.sqrt(weights)
        found, _ = nnls(shares * root[:, None], root, maxiter=100)
        misses = np.abs(shares @ found - 1)
        noise = max(1.48 * float(np.median(misses)), _LEAST_NOISE)
        if round_ < _ROUNDS // 2:
            # Least absolute errors come near from any start; Cauchy's loss then drops outliers.
            weights = 1 / np.maximum(misses, 1e-3) / np.maximum(misses, 1) ** 2
        else:
            weights = 1 / (1 + (misses / (2.4 * noise)) ** 2) ** 2
    # Noise only ever delays, and queues follow the mean step, not the usual one.
    fitted = shares @ found
    if (usual := (fitted > 1 / _STALL) & (fitted < _STALL)).any():
        found *= np.mean(1 / fitted[usual])
    cost = StepCost(*map(float, found / scales))
    return Fit(
        cost, float(np.median(np.abs(shares @ found - 1))), _undetermined(shares, weights, noise)
    )


def _undetermined(shares: Floats, weights: Floats, noise: float) -> tuple[str, ...]:
    typical = np.average(shares, axis=0, weights=weights)
    columns = shares / np.where(typical > 0, typical, 1) * np.sqrt(weights)[:, None]
    doubts = noise * np.sqrt(np.diag(np.linalg.inv(columns.T @ columns + 1e-6 * np.eye(3))))
    return tuple(
        name
        for name, doubt, present in zip(StepCost._fields, doubts, typical, strict=False)
        if present and doubt > _MOST_DOUBT
    )
