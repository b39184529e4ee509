"""What a search asks of a model, wherever that runs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Request(NamedTuple):
    # The prompt and the solution so far.
    text: str
    most_tokens: int
    seed: int


class Reply(NamedTuple):
    text: str
    tokens: int
    # The model ended its solution.
    finished: bool
    # The mean over its tokens, if it is known.
    logprob: float | None


class Lost(NamedTuple):
    """Nothing came back, but the tokens may have been generated."""

    reason: str


class Refused(NamedTuple):
    """Asking again would not help, as with a text that is too long."""

    reason: str


Outcome = Reply | Lost | Refused


class Backend(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Outcome]:
        """Generates for no request twice: only the budget can grant that."""
