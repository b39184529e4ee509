"""Reaches one answer first, then searches in waves that are as wide as the budget left allows.

A wave goes down the tree a level at a time, and shares its samples out by score, as REBASE does
(Wu et al., 2024). Steps that get none are parked. They are paid for, so they compete again in later
waves, when the better ones have had their turn.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from moorage.policies.reasoning.tree import Ask, Node, Tree, tally


@dataclass(frozen=True)
class Adaptive:
    """The defaults were chosen on the tuning problems of benchmarks/search.py."""

    # A value that is one standard deviation of the tree's scores higher weighs e to this power
    # more, among steps and in the vote. So it does not matter how widely a scorer spreads them.
    step_sharpness: float = 2.5
    vote_sharpness: float = 3.5
    # In a solution's value, each score counts this much of the next. That evens out noise.
    memory: float = 0.75
    # A wave takes this share of the budget, or else enough for this many solutions.
    wave_share: float = 0.3
    wave_solutions: int = 6

    needs_scores: ClassVar[bool] = True
    needs_similarity: ClassVar[bool] = False

    def rounds(self, tree: Tree) -> Iterator[list[Ask]]:
        node = tree.root
        while not node.ended:
            yield [Ask(node, 1)]
            node = node.children[0]
        while not self._is_decided(tree):
            yield from self._wave(tree)

    def ballots(self, tree: Tree) -> list[tuple[Node, float]]:
        """A solution that came twice is no more likely to be right, and votes once."""
        voters = _distinct(node for node in tree.nodes if node.answer is not None)
        return list(zip(voters, self._weights(tree, voters, self.vote_sharpness), strict=True))

    def _is_decided(self, tree: Tree) -> bool:
        """The lead would hold if the budget left went on as so far, and all for the runner-up."""
        totals = [weight for weight, _ in tally(self.ballots(tree))]
        first, second, *_ = *totals, 0.0, 0.0
        spent_tokens = tree.limits.budget_tokens - tree.left_tokens
        return first - second > sum(totals) * tree.left_tokens / spent_tokens

    def _wave(self, tree: Tree) -> Iterator[list[Ask]]:
        wave_tokens = max(
            self.wave_share * tree.limits.budget_tokens,
            self.wave_solutions * _to_go_tokens(tree, tree.root),
        )
        # Less than half a wave is not worth keeping back.
        kept_tokens = tree.left_tokens - wave_tokens if tree.left_tokens > 1.5 * wave_tokens else 0
        parked: defaultdict[int, list[Node]] = defaultdict(list)
        for node in tree.nodes[1:]:
            if not (node.ended or node.children):
                parked[node.depth].append(node)
        level, widest = [self._start(tree)], math.inf
        while level:
            level = _distinct(level + parked[level[0].depth])
            affordable = (tree.left_tokens - kept_tokens) / _to_go_tokens(tree, level[0])
            known = len(tree.nodes)
            yield self._shares(tree, level, max(1, int(min(widest, affordable))))
            level = [node for node in tree.nodes[known:] if not node.ended]
            # A few long solutions must not take over what those that ended have left.
            widest = 2 * len(level)

    def _start(self, tree: Tree) -> Node:
        """The root, or where no fresh solution fits, the best step from which one may."""
        if _to_go_tokens(tree, tree.root) <= tree.left_tokens:
            return tree.root
        steps = [node for node in tree.nodes if not node.ended]
        lengths = {node.tokens: node for node in steps}
        fits = {at: _to_go_tokens(tree, node) <= tree.left_tokens for at, node in lengths.items()}
        return max(steps, key=lambda node: (fits[node.tokens], self._value(node)))

    def _shares(self, tree: Tree, level: list[Node], samples: int) -> list[Ask]:
        """In proportion to weight, as Sainte-Laguë shares out seats. The best ask first."""
        weights = self._weights(tree, level, self.step_sharpness)
        shares = [0] * len(level)
        queue = [(-weight, at) for at, weight in enumerate(weights)]
        heapq.heapify(queue)
        for _ in range(samples):
            at = queue[0][1]
            shares[at] += 1
            heapq.heapreplace(queue, (-weights[at] / (2 * shares[at] + 1), at))
        order = sorted(range(len(level)), key=lambda at: -weights[at])
        return [Ask(level[at], shares[at]) for at in order if shares[at]]

    def _weights(self, tree: Tree, nodes: list[Node], sharpness: float) -> list[float]:
        if not nodes:
            return []
        mean = fmean(node.score for node in tree.nodes[1:])
        spread = math.sqrt(fmean((node.score - mean) ** 2 for node in tree.nodes[1:]))
        values = list(map(self._value, nodes))
        best = max(values)
        # Scores that differ by rounding alone are equal.
        return [math.exp(sharpness * (value - best) / max(spread, 1e-6)) for value in values]

    def _value(self, node: Node) -> float:
        scores = [step.score for step in node.path()] or [0]
        return fmean(scores, [self.memory**back for back in range(len(scores))])


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    return list({node.wording: node for node in nodes}.values())


def _to_go_tokens(tree: Tree, node: Node) -> float:
    """To a solution's end, going by those that have ended and were longer."""
    longer = [each.tokens for each in tree.nodes if each.ended and each.tokens > node.tokens]
    return fmean(longer) - node.tokens if longer else tree.limits.step_tokens
