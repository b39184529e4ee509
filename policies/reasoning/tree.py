"""The tree of partial solutions, as a strategy sees it: no text, only lengths and scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol


@dataclass(eq=False, slots=True)
class Node:
    """One step of a solution. The root is the question, and has the number 0."""

    number: int
    parent: "Node | None" = None
    depth: int = 0
    # Of the whole solution so far.
    tokens: int = 0
    # From 0 to 1.
    score: float = 1.0
    # The model stopped, or the solution is as long as one may be.
    ended: bool = False
    # Equivalent answers have one number.
    answer: int | None = None
    # Solutions that are the same so far, word for word, have one number.
    wording: int = 0
    children: list["Node"] = field(default_factory=list)

    def path(self) -> Iterator["Node"]:
        """From this step back to the first."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class Limits(NamedTuple):
    budget_tokens: int
    step_tokens: int
    solution_tokens: int


class Ask(NamedTuple):
    """For `samples` next steps from `parent`, or with `whole` for solutions to their end."""

    parent: Node
    samples: int
    whole: bool = False


@dataclass
class Tree:
    limits: Limits
    # The cosine between two siblings.
    similarity: Callable[[Node, Node], float]
    left_tokens: int
    nodes: list[Node] = field(default_factory=lambda: [Node(0)])

    @property
    def root(self) -> Node:
        return self.nodes[0]


class Strategy(Protocol):
    needs_scores: ClassVar[bool]
    needs_similarity: ClassVar[bool]

    def rounds(self, tree: Tree) -> Iterator[Sequence[Ask]]:
        """When it is resumed, all that it asked for is in the tree. It is not, without budget."""

    def ballots(self, tree: Tree) -> Iterable[tuple[Node, float]]:
        """The solutions that vote, with their weights."""


def tally(ballots: Iterable[tuple[Node, float]]) -> list[tuple[float, Node]]:
    """Each answer's weight and its heaviest solution, the winner first. A tie goes to the older."""
    totals: dict[int, float] = {}
    heaviest: dict[int, tuple[float, Node]] = {}
    for node, weight in ballots:
        if node.answer is not None:
            totals[node.answer] = totals.get(node.answer, 0) + weight
            if node.answer not in heaviest or weight > heaviest[node.answer][0]:
                heaviest[node.answer] = weight, node
    standings = [(total, heaviest[answer][1]) for answer, total in totals.items()]
    return sorted(standings, key=lambda standing: -standing[0])
