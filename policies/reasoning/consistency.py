"""Self-consistency (Wang et al., 2022): whole solutions, drawn apart, with one vote each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from moorage.policies.reasoning.tree import Ask, Node, Tree


@dataclass(frozen=True)
class SelfConsistency:
    needs_scores: ClassVar[bool] = False
    needs_similarity: ClassVar[bool] = False

    def rounds(self, tree: Tree) -> Iterator[list[Ask]]:
        while True:
            samples = max(1, tree.left_tokens // tree.limits.solution_tokens)
            yield [Ask(tree.root, samples, whole=True)]

    def ballots(self, tree: Tree) -> list[tuple[Node, float]]:
        return [(node, 1.0) for node in tree.root.children]
