"""The share of a preempted request that has to be computed again."""

# Where a cache may give it back, the first guess is low: only preemptions could correct a high one.
_HOPEFUL_SHARE = 0.01
_GUESS_TOKENS = 500
# Of the evidence, after each preemption and each admission. As it fades, hope is tried again.
_KEPT_AT_LOSS, _KEPT_AT_ADMISSION = 0.95, 0.995


class Losses:
    def __init__(self, may_recover: bool) -> None:
        self._guess = _HOPEFUL_SHARE if may_recover else 1
        self._lost_tokens = self._recomputed_tokens = 0.0

    @property
    def share(self) -> float:
        recomputed_tokens = self._recomputed_tokens + self._guess * _GUESS_TOKENS
        return recomputed_tokens / (self._lost_tokens + _GUESS_TOKENS)

    def admit(self, lost_tokens: int, found_tokens: int) -> None:
        """A request starts, which has lost so many tokens or none, and finds so many."""
        kept = _KEPT_AT_LOSS if lost_tokens else _KEPT_AT_ADMISSION
        self._lost_tokens = kept * self._lost_tokens + lost_tokens
        recomputed_tokens = max(lost_tokens - found_tokens, 0)
        self._recomputed_tokens = kept * self._recomputed_tokens + recomputed_tokens
