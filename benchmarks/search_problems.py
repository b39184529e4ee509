"""Word problems of several steps, made from a seed, which a 135M model solves now and then."""

import random
from typing import NamedTuple

PEOPLE = [("Mia", "she"), ("Omar", "he"), ("Lena", "she"), ("Ravi", "he"), ("Ana", "she")]
THINGS = ["marbles", "stamps", "cards", "shells", "coins", "pencils", "stickers", "apples"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]


class Worked(NamedTuple):
    question: str
    solution: str
    answer: int


def worked_problem(seed: int, days: int | None = None) -> Worked:
    """Only sums: with differences among them the model solves next to nothing."""
    chance = random.Random(seed)
    (name, pronoun), things = chance.choice(PEOPLE), chance.choice(THINGS)
    count = chance.randint(3, 20)
    question, solution = [f"{name} has {count} {things}."], []
    for day in DAYS[: days or chance.randint(3, 5)]:
        gain = chance.randint(2, 9)
        event = f"On {day} {pronoun} gets {gain} more"
        question.append(f"{event}.")
        solution.append(f"{event}, so {pronoun} has {count} + {gain} = {count + gain} {things}.")
        count += gain
    question.append(f"How many {things} does {name} have now?")
    solution.append(f"The answer is {count}.")
    return Worked(" ".join(question), "\n".join(solution), count)


def conversation(question: str) -> list[dict[str, str]]:
    """The question after two worked examples, without which so small a model rambles."""
    turns = [{"role": "system", "content": "Solve the problem step by step."}]
    for example in (worked_problem(10**6, days=3), worked_problem(10**6 + 3, days=5)):
        turns.append({"role": "user", "content": example.question})
        turns.append({"role": "assistant", "content": example.solution})
    return [*turns, {"role": "user", "content": question}]
