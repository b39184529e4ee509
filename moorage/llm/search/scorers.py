"""The scorers, which say from 0 to 1 how promising a solution is so far."""

import math
import re
import runpy
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import xxhash

from moorage.errors import BadInputError
from moorage.llm.search.reward import RewardModel
from moorage.units import printable

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


class Step(NamedTuple):
    # From the solution's start to this step's end.
    solution: str
    text: str
    depth: int
    # The mean over this step's tokens, if it is known.
    logprob: float | None


# Takes the question, the new steps, and the search's earlier ones.
Scorer = Callable[[str, Sequence[Step], Sequence[Step]], list[float]]


def logprob(_question: str, steps: Sequence[Step], _earlier: Sequence[Step]) -> list[float]:
    """The geometric mean of the probabilities of the step's tokens."""
    # llama.cpp gives none for a part of a character.
    if any(step.logprob is None and step.text.strip("\ufffd") for step in steps):
        raise BadInputError("the server gives no log-probabilities; choose another --scorer")
    return [math.exp(min(0, step.logprob or 0)) for step in steps]


def agreement(_question: str, steps: Sequence[Step], earlier: Sequence[Step]) -> list[float]:
    """How far a solution has the numbers that the others of its depth have: their mean overlap."""
    depths = {step.depth for step in steps}
    peers = [*steps, *(step for step in earlier if step.depth in depths)]
    numbers = [set(_NUMBER.findall(step.solution)) for step in peers]
    scores = []
    for at, step in enumerate(steps):
        overlaps = [
            len(numbers[at] & theirs) / (len(numbers[at] | theirs) or 1)
            for other, theirs in enumerate(numbers)
            if other != at and peers[other].depth == step.depth
        ]
        scores.append(fmean(overlaps or [0.5]))
    return scores


_BUILT_IN: dict[str, Scorer] = {"logprob": logprob, "agreement": agreement}


def source_digest(spec: str) -> str | None:
    """Of a user's own scorer, so that an edited one is not taken for the same. It runs nothing."""
    place, _, function = spec.rpartition(":")
    if spec in _BUILT_IN or (spec.startswith("reward:") and function):
        return None
    if not (place.endswith(".py") and function.isidentifier()):
        raise BadInputError(
            f"--scorer={printable(spec)}: write logprob, agreement, reward:MODEL or "
            "FILE.py:FUNCTION"
        )
    try:
        return xxhash.xxh3_64_hexdigest(Path(place).read_bytes())
    except OSError as error:
        raise BadInputError(f"--scorer={printable(spec)}: {error.strerror}") from None


def load_scorer(spec: str, device: str | None, batch: int) -> Scorer:
    """`spec` has passed `source_digest`."""
    if spec in _BUILT_IN:
        return _BUILT_IN[spec]
    if spec.startswith("reward:"):
        return _checked(spec, RewardModel(spec.removeprefix("reward:"), device, batch))
    place, _, name = spec.rpartition(":")
    try:
        function = runpy.run_path(place).get(name)
    except Exception as error:
        raise _failed(spec, error) from None
    if not callable(function):
        raise BadInputError(f"--scorer={printable(spec)}: the file has no function {name}")
    return _checked(spec, function)


def _checked(spec: str, function: Callable[[str, list[str]], Iterable[float]]) -> Scorer:
    def score(question: str, steps: Sequence[Step], _earlier: Sequence[Step]) -> list[float]:
        try:
            scores = list(map(float, function(question, [step.solution for step in steps])))
        except Exception as error:
            raise _failed(spec, error) from None
        if len(scores) != len(steps) or not all(0 <= each <= 1 for each in scores):
            raise BadInputError(
                f"--scorer={printable(spec)}: it gave {printable(str(scores), 80)}, "
                f"not a number from 0 to 1 for each of {len(steps)} solutions"
            )
        return scores

    return score


def _failed(spec: str, error: Exception) -> BadInputError:
    place = spec.rpartition(":")[0]
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == place]
    where = f"line {lines[-1]}: " if lines else ""
    return BadInputError(
        f"--scorer={printable(spec)}: {where}{type(error).__name__}: {printable(str(error))}"
    )
