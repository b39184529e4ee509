"""Runs a strategy within its budget. Strategies only ask; every token is granted here."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moorage.policies.reasoning.tree import Limits, Node, Strategy, Tree, tally


class Draw(NamedTuple):
    """Leave to generate one continuation of `parent`."""

    parent: Node
    # How many the parent was granted before this one.
    sibling: int
    most_tokens: int
    whole: bool


class Drawn(NamedTuple):
    tokens: int
    # The model ended its solution.
    finished: bool
    answer: int | None
    score: float
    wording: int


class OverrunError(Exception):
    """More came back than was granted."""


class Search:
    """Call `draws` and `settle` in turn, until there are no draws."""

    def __init__(
        self, strategy: Strategy, limits: Limits, similarity: Callable[[Node, Node], float]
    ) -> None:
        self.tree = Tree(limits, similarity, limits.budget_tokens)
        self._strategy, self._rounds = strategy, strategy.rounds(self.tree)
        # The accounts are not the tree's, which the strategy can reach.
        self._limits, self._left_tokens = limits, limits.budget_tokens
        self._wanted: deque[tuple[Node, bool]] = deque()
        self._granted: list[Draw] = []
        self._siblings: Counter[Node] = Counter()
        # Those of the spent tokens that were for draws of which nothing came back.
        self.lost_tokens = 0

    @property
    def spent_tokens(self) -> int:
        """With what is reserved."""
        return self._limits.budget_tokens - self._left_tokens

    def draws(self) -> list[Draw]:
        """Reserves each draw's most. Those that do not fit wait for what the others give back."""
        assert not self._granted, "the last draws are not settled"
        if self._left_tokens and not self._wanted:
            for parent, samples, whole in next(self._rounds, ()):
                self._wanted += [(parent, whole)] * (0 if parent.ended else samples)
        while self._wanted and self._left_tokens:
            parent, whole = self._wanted[0]
            most = self._limits.solution_tokens - parent.tokens
            most = max(1, most if whole else min(most, self._limits.step_tokens))
            if most > self._left_tokens and self._granted:
                break
            most = min(most, self._left_tokens)
            self._wanted.popleft()
            self._left_tokens -= most
            self._granted.append(Draw(parent, self._siblings[parent], most, whole))
            self._siblings[parent] += 1
        return list(self._granted)

    def settle(self, results: Sequence[Drawn | None]) -> None:
        """In the order of the draws, which is that of the new nodes' numbers.

        None is a draw that was lost. It costs its most, and is tried again out of what is left.
        """
        nodes = self.tree.nodes
        for (parent, _, most, whole), drawn in zip(self._granted, results, strict=True):
            if drawn is None:
                self.lost_tokens += most
                self._wanted.append((parent, whole))
                continue
            if drawn.tokens > most:
                raise OverrunError(f"{drawn.tokens} tokens came where {most} were granted")
            # Even nothing costs a token, so every search ends.
            tokens = max(1, drawn.tokens)
            self._left_tokens += most - tokens
            tokens += parent.tokens
            ended = drawn.finished or tokens >= self._limits.solution_tokens
            answer = drawn.answer if drawn.finished else None
            depth = parent.depth + 1
            node = Node(
                len(nodes), parent, depth, tokens, drawn.score, ended, answer, drawn.wording
            )
            nodes.append(node)
            parent.children.append(node)
        self._granted = []
        self.tree.left_tokens = self._left_tokens

    def standings(self) -> list[tuple[float, Node]]:
        return tally(self._strategy.ballots(self.tree))
