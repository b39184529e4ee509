"""One search of one problem: the texts behind the tree that its strategy sees."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from moorage.errors import MoorageError
from moorage.llm.search.answers import Answers
from moorage.llm.search.backend import Outcome, Refused, Reply, Request
from moorage.llm.search.results import Result
from moorage.llm.search.scorers import Scorer, Step
from moorage.llm.search.settings import Settings
from moorage.llm.search.tasks import Task
from moorage.policies.reasoning import STRATEGIES
from moorage.policies.reasoning.budget import Draw, Drawn, OverrunError, Search
from moorage.policies.reasoning.tree import Limits, Node


class Tools(NamedTuple):
    prompter: Callable[[str], str]
    # Each is None where no strategy of the run needs it.
    scorer: Scorer | None
    embedder: Callable[[Sequence[str]], list[NDArray[np.float32]]] | None


class Inquiry:
    """While it has `requests`, give their outcomes to `advance`. It ends in a result or fault."""

    def __init__(self, task: Task, settings: Settings, tools: Tools) -> None:
        self.task, self._tools, self._strategy = task, tools, STRATEGIES[task.strategy]
        limits = Limits(task.budget, settings.step_tokens, settings.solution_tokens)
        self._search = Search(self._strategy, limits, self._similarity)
        self._prompt, self._answers = tools.prompter(task.problem.question), Answers()
        # These three go by the nodes' numbers.
        self._steps = [Step("", "", 0, None)]
        self._seeds = [_seed(settings.seed, task.problem.number)]
        self._vectors = [np.zeros(0, np.float32)]
        self._wordings = {"": 0}
        self.fault: str | None = None
        self._draws: list[Draw] = []
        self.requests: list[Request] = []
        self._ask()

    @property
    def spent_share(self) -> float:
        return 1 - self._search.tree.left_tokens / self.task.budget

    def _ask(self) -> None:
        self._draws = [] if self.fault else self._search.draws()
        self.requests = [
            Request(
                self._prompt + self._steps[parent.number].solution,
                most_tokens,
                # By the place in the tree, so that strategies and budgets meet the same luck.
                _seed(self._seeds[parent.number], sibling),
            )
            for parent, sibling, most_tokens, _ in self._draws
        ]

    def advance(self, outcomes: Sequence[Outcome]) -> None:
        replies = {at: each for at, each in enumerate(outcomes) if isinstance(each, Reply)}
        steps = [self._step(self._draws[at].parent, reply) for at, reply in replies.items()]
        drawn: list[Drawn | None] = [None] * len(outcomes)
        for (at, reply), step, score in zip(
            replies.items(), steps, self._scores(steps), strict=True
        ):
            answer = self._answers.number(step.solution) if reply.finished else None
            wording = self._wordings.setdefault(step.solution, len(self._wordings))
            drawn[at] = Drawn(reply.tokens, reply.finished, answer, score, wording)
        try:
            self._search.settle(drawn)
        except OverrunError as error:
            raise MoorageError(
                f"the server does not keep to max_tokens, so no budget can hold: {error}"
            ) from None
        self._steps += steps
        self._seeds += [self.requests[at].seed for at in replies]
        if self._strategy.needs_similarity:
            assert self._tools.embedder
            self._vectors += self._tools.embedder([step.text for step in steps])
        for failure in outcomes:
            if isinstance(failure, Refused):
                self.fault = failure.reason
            # Its result would say more about the server than about the strategy.
            elif not isinstance(failure, Reply) and self._search.lost_tokens > self.task.budget / 2:
                self.fault = f"failed requests took over half of its budget; {failure.reason}"
        self._ask()

    def _step(self, parent: Node, reply: Reply) -> Step:
        solution = self._steps[parent.number].solution + reply.text
        return Step(solution, reply.text, parent.depth + 1, reply.logprob)

    def _scores(self, steps: list[Step]) -> list[float]:
        if not (steps and self._strategy.needs_scores):
            return [1.0] * len(steps)
        assert self._tools.scorer
        return self._tools.scorer(self.task.problem.question, steps, self._steps)

    def _similarity(self, one: Node, other: Node) -> float:
        return float(self._vectors[one.number] @ self._vectors[other.number])

    def result(self) -> Result:
        problem, search = self.task.problem, self._search
        answer = solution = None
        correct = None if problem.answer is None else False
        if standings := search.standings():
            _, best = standings[0]
            solution = self._steps[best.number].solution
            answer = self._answers.text(solution)
            if problem.answer is not None:
                correct = self._answers.is_right(solution, problem.answer)
        return Result(
            problem=problem.number,
            id=problem.id,
            strategy=self.task.strategy,
            budget=self.task.budget,
            tokens=search.spent_tokens,
            lost_tokens=search.lost_tokens,
            solutions=sum(node.answer is not None for node in search.tree.nodes),
            answer=answer,
            expected=problem.answer,
            correct=correct,
            solution=solution,
        )


def _seed(*parts: int) -> int:
    """Of 31 bits, which every server takes."""
    return xxhash.xxh32_intdigest(repr(parts).encode()) >> 1
