"""How long a step of the engine takes."""

from typing import NamedTuple


class StepCost(NamedTuple):
    # Whatever the batch: mostly reading the weights.
    step_s: float = 7e-3
    # For each token that is computed, of a prompt or an answer.
    token_s: float = 25e-6
    # For each token that the batch's requests hold, which attention reads.
    context_s: float = 0.0

    def of(self, tokens: float, steps: float = 1, context_tokens: float = 0) -> float:
        return self.step_s * steps + self.token_s * tokens + self.context_s * context_tokens
