"""What a server did in all, counted as vLLM's Prometheus counters count it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from moorage.llm.profile.steps import Steps
from moorage.llm.record import Finished

_SUMMED = (
    "prefill_tokens", "decode_tokens", "recomputed_tokens", "generated_tokens", "cached_tokens",
    "preemptions",
)  # fmt: skip


class Totals(NamedTuple):
    requests: int = 0
    aborted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    recomputed_tokens: int = 0

    @property
    def computed_tokens(self) -> int:
        return self.prefill_tokens + self.decode_tokens + self.recomputed_tokens


def total(parts: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*parts, strict=True)))


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        # Of the requests that left with a first token, and of those that ran and had none.
        self._answered: Counter[str] = Counter()
        self._unanswered: Counter[str] = Counter()
        self._output_tokens = 0

    def add_steps(self, steps: Steps) -> None:
        self._counts.update({name: int(getattr(steps, name).sum()) for name in _SUMMED})
        self._counts["steps"] += len(steps.took_s)

    def add_request(self, request: Finished) -> None:
        self._counts["aborted" if request.reason == "abort" else "requests"] += 1
        self._output_tokens += request.output_tokens
        # An embedding is an answer without tokens.
        answered = request.output_tokens or request.reason not in ("abort", "error")
        if request.admitted_s is not None:
            sums = self._answered if answered else self._unanswered
            sums["prompt_tokens"] += request.prompt_tokens
            sums["cached_tokens"] += request.cached_tokens

    @property
    def unfinished_share(self) -> float:
        """Of the generated tokens: those of requests that have no line."""
        generated = self._counts["generated_tokens"]
        return max(0, generated - self._output_tokens) / (generated or 1)

    def totals(self) -> Totals:
        counts = dict(self._counts)
        counts["prompt_tokens"] = self._counts["prefill_tokens"] + self._counts["cached_tokens"]
        # vLLM counts a prompt at its first token, so never one that was abandoned halfway. Steps
        # have an unknown part of those, and requests' lines lack the ones still running: each
        # gives a lower bound, and one is exact unless a record has both kinds.
        for name in ("prompt_tokens", "cached_tokens"):
            counts[name] = max(self._answered[name], counts.get(name, 0) - self._unanswered[name])
        return Totals(**counts)
