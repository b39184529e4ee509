"""A simulated model and a noisy reward model, with all their chance drawn from a seed.

A solution has two to five steps of 100 tokens, the last one shorter, as on GSM8K and MATH. One
wrong step spoils it. Some mistakes are more tempting than others, so wrong answers agree too, and
the scorer has blind spots, so asking it more often does not make it right.
"""

import math
import random
from typing import NamedTuple

STEP_TOKENS = 100
SOLUTION_TOKENS = 1024
# How tempting each step's possible mistakes are.
MISTAKES = (0.55, 0.25, 0.12, 0.08)
# On the scorer's logit: a sound prefix against a spoilt one, noise, and its bias for one mistake.
# It then ranks a sound prefix above a spoilt one about four times in five.
SIGNAL, NOISE, BLIND_SPOT = 1.5, 1.0, 0.7
# Siblings mostly read alike to an embedder, whether or not their numbers agree.
USUAL_WORDING = {True: 0.95, False: 0.8}


class Step(NamedTuple):
    depth: int
    # Each mistake so far, as its step and its kind.
    mistakes: tuple[tuple[int, int], ...]
    wording: int
    tokens: int
    score: float
    finished: bool

    @property
    def answer(self) -> object:
        return self.mistakes


class SeededProblem:
    step_tokens, solution_tokens = STEP_TOKENS, SOLUTION_TOKENS
    right_answer = ()

    def __init__(self, seed: int) -> None:
        self.seed, chance = seed, random.Random(seed)
        self.steps = chance.randint(2, 5)
        ease = chance.gauss(1.0, 1.2)
        self.soundness = [_sigmoid(chance.gauss(ease, 1.0)) for _ in range(self.steps)]
        self.bias = {
            (depth, kind): chance.gauss(0, BLIND_SPOT)
            for depth in range(self.steps)
            for kind in range(len(MISTAKES))
        }
        self.root = Step(0, (), 0, 0, 1.0, False)

    def child(self, parent: Step, chance: random.Random) -> Step:
        mistakes, sound = parent.mistakes, chance.random() < self.soundness[parent.depth]
        if not sound:
            (kind,) = chance.choices(range(len(MISTAKES)), MISTAKES)
            mistakes += ((parent.depth, kind),)
        logit = SIGNAL / 2 + chance.gauss(0, NOISE)
        if mistakes:
            logit += self.bias[mistakes[0]] - SIGNAL
        wording = 0 if chance.random() < USUAL_WORDING[sound] else chance.randint(1, 3)
        finished = parent.depth + 1 == self.steps
        tokens = chance.randint(20, STEP_TOKENS) if finished else STEP_TOKENS
        return Step(parent.depth + 1, mistakes, wording, tokens, _sigmoid(logit), finished)

    def similarity(self, one: Step, other: Step) -> float:
        if one.wording != other.wording:
            return 0.6
        return 0.95 if one.mistakes == other.mistakes else 0.85


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))
