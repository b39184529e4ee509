"""Dynamic Parallel Tree Search (Ding et al., 2025), with its authors' settings."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from moorage.policies.reasoning.tree import Ask, Node, Tree

# A path goes on while its score is above this share of the mean of those that went on.
_GOES_ON = 0.8


@dataclass(frozen=True)
class Dpts:
    slots: int = 4
    children: int = 4
    # The authors' votes: each solution weighs one, its lowest score, or its last.
    vote: Literal["majority", "lowest", "last"] = "lowest"

    needs_scores: ClassVar[bool] = True
    needs_similarity: ClassVar[bool] = False

    def kept(self, tree: Tree, parent: Node) -> list[Node]:
        """The children that stay in the search."""
        return parent.children

    def rounds(self, tree: Tree) -> Iterator[list[Ask]]:
        frontier: list[Node] = []
        paths = [tree.root]
        rollouts: Counter[Node] = Counter()
        went_on: list[float] = []

        def confidence(node: Node) -> float:
            # What is left of the UCB for a node that has no rollouts of its own.
            assert node.parent
            return node.score * math.sqrt(2 + rollouts[node.parent])

        while paths or frontier:
            fresh = heapq.nlargest(self.slots - len(paths), frontier, key=confidence)
            frontier = [node for node in frontier if node not in fresh]
            # Half of the slots exploit, and the best scores fill those.
            seated = paths + sorted(fresh, key=lambda node: -node.score)
            exploiting = seated[: max(len(paths), self.slots // 2)]
            for node in seated:
                if node.ended:
                    rollouts.update([*node.path(), tree.root])
            growing = [node for node in seated if not node.ended]
            if growing:
                yield [Ask(node, self.children) for node in growing]
            paths = []
            for node in growing:
                best, *others = sorted(self.kept(tree, node), key=lambda child: -child.score)
                frontier += others
                # The paper's early stop for a slot that exploits, and deep seek for the others.
                untried = node in exploiting and len(went_on) < 2
                if untried or (went_on and best.score > _GOES_ON * sum(went_on) / len(went_on)):
                    paths.append(best)
                    went_on.append(best.score)
                else:
                    frontier.append(best)

    def ballots(self, tree: Tree) -> list[tuple[Node, float]]:
        kept = (node for parent in tree.nodes for node in self.kept(tree, parent))
        voters = [node for node in kept if node.answer is not None]
        # An answer that was merged away is better than none.
        voters = voters or [node for node in tree.nodes if node.answer is not None]
        return [(node, self._weight(node)) for node in voters]

    def _weight(self, node: Node) -> float:
        if self.vote == "lowest":
            return min(step.score for step in node.path())
        return node.score if self.vote == "last" else 1.0
