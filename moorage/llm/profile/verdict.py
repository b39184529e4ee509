"""What bounds a server, from what its steps recorded."""

from typing import NamedTuple

from moorage.llm.profile.usage import Usage
from moorage.llm.record import Run
from moorage.policies.llm.cost import StepCost

# A limit binds if requests wait in this share of the working time,
_HELD = 0.10
# and waiting is this share of their time in the server: a moment behind a prompt does not count.
_WAITING = 0.05
# The cache also binds if this share of the working time goes on recomputing.
_WASTED = 0.05
# Larger batches can win only the steps' constant, so little once this share goes on the rest.
_SATURATED = 2 / 3


class Verdict(NamedTuple):
    # "cache", "seqs", "tokens", "compute", "other" or "load"; None without steps.
    bound: str | None = None
    # Of the time from the first step to the last.
    working_share: float = 0.0
    # Of the working time, in which a request waited for each reason.
    held_shares: dict[str, float] = {}  # noqa: RUF012
    # Of requests' time in the server.
    waiting_share: float = 0.0
    # Of the tokens that were computed.
    recomputed_share: float = 0.0
    # Of the cache's blocks, while working.
    mean_cache_share: float = 0.0
    peak_cache_share: float = 0.0
    # Of the working time, on tokens and context, by the fit; None if that is undetermined.
    compute_share: float | None = None

    @property
    def cache_held_share(self) -> float:
        """Predictive admission holds a request back because the cache would overflow."""
        return self.held_shares.get("cache", 0) + self.held_shares.get("prediction", 0)


def judge(run: Run, usage: Usage, span_s: float, cost: StepCost | None) -> Verdict:
    if not usage.working_s:
        return Verdict()
    working_s, compute_share = usage.working_s, None
    recomputed_share = usage.recomputed_tokens / max(1, usage.computed_tokens)
    wasted = recomputed_share
    if cost and (fitted_s := cost.of(usage.computed_tokens, usage.steps, usage.context_tokens)):
        compute_share = 1 - cost.step_s * usage.steps / fitted_s
        wasted = cost.token_s * usage.recomputed_tokens / fitted_s
    verdict = Verdict(
        "load",
        working_s / max(span_s, working_s),
        {hold: held_s / working_s for hold, held_s in usage.held_s.items()},
        usage.waiting_s / (usage.waiting_s + usage.running_s or 1),
        recomputed_share,
        usage.block_s / working_s / (run.blocks or 1),
        usage.peak_blocks / (run.blocks or 1),
        compute_share,
    )
    held = {"cache": verdict.cache_held_share}
    held |= {hold: verdict.held_shares[hold] for hold in ("seqs", "tokens", "other")}
    bound = "load"
    if sum(held.values()) >= _HELD and verdict.waiting_share >= _WAITING:
        bound = max(held, key=lambda hold: held[hold])
    elif wasted >= _WASTED:
        bound = "cache"
    if bound == "load" and (compute_share or 0) * verdict.working_share >= _SATURATED:
        bound = "compute"
    if bound == "tokens" and cost:
        full_s = cost.token_s * run.max_num_batched_tokens
        bound = "compute" if full_s >= _SATURATED * (full_s + cost.step_s) else bound
    return verdict._replace(bound=bound)
