"""Reaches one answer first, then searches in waves that are as wide as the budget left allows.

A wave goes down the tree a level at a time, and shares its samples out by score, as REBASE does
(Wu et al., 2024). Steps that get none are parked. They are paid for, so they compete again in later
waves, when the better ones have had their turn.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from moorage.policies.reasoning.tree import Ask, Node, Tree, tally


@dataclass(frozen=True)
class Adaptive:
    sharpness: float = 10
    vote_sharpness: float = 5
    memory: float = 0.5
    wave_share: float = 0.5
    least_wave: int = 8
    revive: bool = True
    stop: bool = True
    twin: float = 0

    needs_scores: ClassVar[bool] = True
    needs_similarity: ClassVar[bool] = False

    def rounds(self, tree: Tree) -> Iterator[list[Ask]]:
        node = tree.root
        while not node.ended:
            yield [Ask(node, 1)]
            node = node.children[0]
        while not (self.stop and self._decided(tree)):
            yield from self._wave(tree)

    def _wave(self, tree: Tree) -> Iterator[list[Ask]]:
        affordable = tree.left_tokens / _length_tokens(tree, 0)
        wanted = max(
            self.least_wave, self.wave_share * tree.limits.budget_tokens / _length_tokens(tree, 0)
        )
        last = affordable < 1.5 * wanted
        spared_tokens = 0 if last else tree.left_tokens - wanted * _length_tokens(tree, 0)
        parked: defaultdict[int, list[Node]] = defaultdict(list)
        for node in tree.nodes[1:]:
            if self.revive and not node.ended and (self.revive == 2 or not node.children):
                parked[node.depth].append(node)
        level = [tree.root]
        most = math.inf
        asked = False
        while level:
            level += parked[level[0].depth]
            to_go_tokens = _length_tokens(tree, level[0].tokens) - level[0].tokens
            width = int(min(most, (tree.left_tokens - spared_tokens) / to_go_tokens))
            if width < 1 and not asked and level[0].depth == 0:
                # No fresh solution fits
                deep = [n for n in tree.nodes if not n.ended]
                level = [
                    max(
                        deep,
                        key=lambda n: (
                            _length_tokens(tree, n.tokens) - n.tokens <= tree.left_tokens,
                            self._value(n) if n.parent else 0,
                        ),
                    )
                ]
            width = max(1, width)
            known = len(tree.nodes)
            asked = True
            yield self._shares(tree, level, width)
            level = [node for node in tree.nodes[known:] if not node.ended]
            most = 2 * len(level)

    def _value(self, node: Node) -> float:
        total = weights = 0.0
        weight = 1.0
        for step in node.path():
            total += weight * step.score
            weights += weight
            weight *= self.memory
        return total / weights if weights else 1.0

    def _shares(self, tree, level: list[Node], width: int) -> list[Ask]:
        weights = [math.exp(self.sharpness * self._value(node)) for node in level]
        if self.twin:
            for i, n in enumerate(level):
                if n.parent and any(
                    o.score > n.score and tree.similarity(n, o) >= 0.75 for o in n.parent.children
                ):
                    weights[i] *= self.twin
        shares = [0] * len(level)
        queue = [
            (-w / (2 * len(n.children) + 1), at)
            for at, (w, n) in enumerate(zip(weights, level, strict=True))
        ]
        heapq.heapify(queue)
        for _ in range(width):
            _, at = heapq.heappop(queue)
            shares[at] += 1
            heapq.heappush(
                queue, (-weights[at] / (2 * (shares[at] + len(level[at].children)) + 1), at)
            )
        order = sorted(range(len(level)), key=lambda at: -weights[at])
        return [Ask(level[at], shares[at]) for at in order if shares[at]]

    def _decided(self, tree: Tree) -> bool:
        ballots = self.ballots(tree)
        if not ballots:
            return False
        first, second, *_ = [weight for weight, _ in tally(ballots)] + [0.0]
        spent_tokens = tree.limits.budget_tokens - tree.left_tokens
        to_come = len(ballots) * tree.left_tokens / spent_tokens
        return first - second > to_come * max(weight for _, weight in ballots)

    def ballots(self, tree: Tree) -> list[tuple[Node, float]]:
        return [
            (node, math.exp(self.vote_sharpness * (self._value(node) - 1)))
            for node in tree.nodes
            if node.answer is not None
        ]


def _length_tokens(tree: Tree, past_tokens: int) -> float:
    """How long a solution will be that has not ended by `past_tokens`."""
    longer = [node.tokens for node in tree.nodes if node.ended and node.tokens > past_tokens]
    return fmean(longer) if longer else past_tokens + tree.limits.step_tokens
