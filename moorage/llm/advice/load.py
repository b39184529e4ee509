"""What traffic looks like from inside a busy server."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.errors import BadInputError
from moorage.llm.traffic import Traffic

_SAMPLES = 1024


class Load(NamedTuple):
    # A request's means.
    prompt_tokens: float
    output_tokens: float
    longest_tokens: int
    # Samples: a running request's length at any moment, and a prompt token's place in its prompt.
    contexts: NDArray[np.int64]
    prompt_places: NDArray[np.int64]
    # Shares of the requests: those whose prompt is too long, and those whose answer is cut.
    refused: float
    cut: float


def summarise(traffic: Traffic, max_model_len: int) -> Load:
    served = traffic.prompt_tokens < max_model_len
    if not served.any():
        raise BadInputError(
            f"{traffic.name} has no prompt shorter than --max-model-len, {max_model_len} tokens"
        )
    prompts, wanted = traffic.prompt_tokens[served], traffic.output_tokens[served]
    outputs = np.minimum(wanted, max_model_len - prompts)
    return Load(
        float(prompts.mean()),
        float(outputs.mean()),
        int((prompts + outputs).max()),
        _passed(prompts, outputs),
        _passed(np.zeros_like(prompts), prompts),
        float(1 - served.mean()),
        float((outputs < wanted).sum() / len(traffic)),
    )


def _passed(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Even quantiles of all the lengths that requests pass, each growing from its start.

    A long answer is in the cache for longer, so the mean request understates what is held.
    """
    ends, starts = np.sort(starts + counts), np.sort(starts)
    knots = np.union1d(starts, ends)
    growing = np.searchsorted(starts, knots, "right") - np.searchsorted(ends, knots, "right")
    passed = np.concatenate(([0], np.cumsum(growing[:-1] * np.diff(knots))))
    wanted = (np.arange(_SAMPLES) + 0.5) / _SAMPLES * passed[-1]
    lengths: NDArray[np.int64] = np.ceil(np.interp(wanted, passed, knots)).astype(np.int64)
    return lengths
