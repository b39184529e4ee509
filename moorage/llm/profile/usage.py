"""How some steps spent their time."""

from dataclasses import astuple, dataclass, field

from moorage.llm.profile.steps import HOLDS, Steps


@dataclass
class Usage:
    steps: int = 0
    working_s: float = 0.0
    computed_tokens: int = 0
    recomputed_tokens: int = 0
    context_tokens: int = 0
    preemptions: int = 0
    # Summed over the steps.
    block_steps: int = 0
    # Summed over time.
    running_s: float = 0.0
    waiting_s: float = 0.0
    block_s: float = 0.0
    peak_blocks: int = 0
    # The working time in which a request waited, by the reason.
    held_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(HOLDS[1:], 0.0))

    @classmethod
    def of(cls, steps: Steps) -> "Usage":
        return cls(
            len(steps.took_s),
            float(steps.took_s.sum()),
            int(steps.tokens.sum()),
            int(steps.recomputed_tokens.sum()),
            int(steps.context_tokens.sum()),
            int(steps.preemptions.sum()),
            int(steps.blocks.sum()),
            float(steps.running @ steps.took_s),
            float(steps.waiting @ steps.took_s),
            float(steps.blocks @ steps.took_s),
            int(steps.blocks.max(initial=0)),
            {hold: float(steps.took_s[steps.held(hold)].sum()) for hold in HOLDS[1:]},
        )

    def __add__(self, other: "Usage") -> "Usage":
        pairs = list(zip(astuple(self), astuple(other), strict=True))
        both = Usage(*(mine + theirs for mine, theirs in pairs[:-2]))
        both.peak_blocks = max(self.peak_blocks, other.peak_blocks)
        both.held_s = {hold: self.held_s[hold] + other.held_s[hold] for hold in self.held_s}
        return both
