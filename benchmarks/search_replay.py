"""Runs a strategy on a problem whose steps come from a seed or a recording, through the budget."""

import random
from typing import NamedTuple

from moorage.policies.reasoning.budget import Drawn, Search
from moorage.policies.reasoning.tree import Limits, tally


class Outcome(NamedTuple):
    right: bool
    answered: bool
    tokens: int


class Replay:
    """One endless tree, grown on demand, so that every strategy meets the same luck."""

    def __init__(self, problem, seed: int) -> None:
        self.problem, self._seed, self._known = problem, seed, {"": problem.root}

    def _step(self, parent: str, sibling: int) -> str:
        name = f"{parent}/{sibling}"
        if name not in self._known:
            chance = random.Random(f"{self.problem.seed} {self._seed} {name}")
            self._known[name] = self.problem.child(self._known[parent], chance)
        return name

    def run(self, strategy, budget_tokens: int) -> Outcome:
        return outcome(self.search(strategy, budget_tokens), strategy)

    def search(self, strategy, budget_tokens: int) -> Search:
        problem, known = self.problem, self._known
        names, answers = [""], {problem.right_answer: 0, None: None}
        search = Search(
            strategy,
            Limits(budget_tokens, problem.step_tokens, problem.solution_tokens),
            lambda a, b: problem.similarity(known[names[a.number]], known[names[b.number]]),
        )
        while draws := search.draws():
            results = []
            for parent, sibling, most_tokens, whole in draws:
                name = self._step(names[parent.number], sibling)
                tokens = known[name].tokens
                while whole and not known[name].finished and tokens < most_tokens:
                    name = self._step(name, 0)
                    tokens += known[name].tokens
                step = known[name]
                finished = step.finished and tokens <= most_tokens
                answer = answers.setdefault(step.answer, len(answers)) if finished else None
                # A recorded step that is drawn twice is one object.
                tokens, wording = min(tokens, most_tokens), id(step)
                results.append(Drawn(tokens, finished, answer, step.score, wording))
                names.append(name)
            search.settle(results)
        return search


def outcome(search: Search, strategy) -> Outcome:
    """By that strategy's vote. The right answer has the number 0."""
    standings = tally(strategy.ballots(search.tree))
    right = bool(standings) and standings[0][1].answer == 0
    return Outcome(right, bool(standings), search.spent_tokens)
