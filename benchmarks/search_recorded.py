"""The problems whose trees benchmarks/search_record.py sampled from a real model.

A replay draws a step's children from those that were recorded, as often as the model gave them.
"""

import json
import lzma
import random
from itertools import accumulate, combinations
from pathlib import Path

TREES = Path(__file__).with_name("search_trees.json.xz")
VERSION = 1


class Step:
    def __init__(self, packed: list) -> None:
        self.count, self.tokens, score, self.finished, self.answer, cosines, children = packed
        self.score, self.children = score / 1000, list(map(Step, children))
        self.ladder = list(accumulate(child.count for child in self.children))
        self.cosines = {self: 1.0}
        for (one, other), cosine in zip(combinations(self.children, 2), cosines, strict=True):
            one.cosines[other] = other.cosines[one] = cosine / 100


class RecordedProblem:
    right_answer = 0

    def __init__(self, seed: int, recording: dict) -> None:
        self.seed, self.root = seed, Step(recording["trees"][seed])
        self.step_tokens = recording["step_tokens"]
        self.solution_tokens = recording["solution_tokens"]

    def child(self, parent: Step, chance: random.Random) -> Step:
        return chance.choices(parent.children, cum_weights=parent.ladder)[0]

    def similarity(self, one: Step, other: Step) -> float:
        return one.cosines[other]


def recorded_problems() -> list[RecordedProblem]:
    recording = json.loads(lzma.decompress(TREES.read_bytes()))
    if recording["version"] != VERSION:
        raise SystemExit(f"{TREES}: version {recording['version']}; this reads {VERSION}")
    return [RecordedProblem(seed, recording) for seed in range(len(recording["trees"]))]
