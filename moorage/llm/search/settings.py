"""All that decides a search's result, beside its problem, its strategy and its budget."""

import msgspec


class Settings(msgspec.Struct, frozen=True):
    # A digest of the whole file's questions and answers.
    problems: str
    model: str
    template: str
    prompt: str
    scorer: str
    # A digest of the file that has the user's own scorer.
    scorer_source: str | None
    embedder: str
    step_tokens: int
    solution_tokens: int
    temperature: float
    top_p: float
    seed: int
    # Of the strategies.
    revision: int
