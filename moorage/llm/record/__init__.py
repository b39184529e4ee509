"""The lines of a server's record, which docs/llm-record.md describes."""

from typing import Literal

import msgspec

from moorage.policies.llm.cache import Cache, Group

VERSION = 1
# Why a request was still waiting after a step had been scheduled.
Hold = Literal["", "cache", "prediction", "seqs", "tokens", "other"]


class Run(msgspec.Struct, tag_field="kind", tag="run", kw_only=True, frozen=True):
    """An engine has started. The times of the lines that follow count from `started`."""

    version: int = VERSION
    started: float
    model: str
    vllm: str
    # Its data-parallel rank.
    engine: int
    policy: str
    # Of a replay, whose times are modelled.
    modelled: bool
    blocks: int
    groups: tuple[Group, ...]
    # On one GPU.
    block_bytes: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool
    watermark: float

    @property
    def cache(self) -> Cache:
        return Cache(self.blocks, self.groups)


class Step(msgspec.Struct, tag_field="kind", tag="step", omit_defaults=True):
    """One batch, written when its output has come."""

    ended_s: float
    # Since it was scheduled, or since the step before it ended if that is later.
    took_s: float
    # Computed for the first time: of prompts, and of answers with their drafts.
    prefill_tokens: int = 0
    decode_tokens: int = 0
    # Computed again after a preemption.
    recomputed_tokens: int = 0
    # Of prompts, and never computed: found in the prefix cache, or loaded by a connector.
    cached_tokens: int = 0
    generated_tokens: int = 0
    # The batch's requests. Those that recompute count as prefills.
    prefills: int = 0
    decodes: int = 0
    # The sum of their lengths.
    context_tokens: int = 0
    # After scheduling.
    running: int = 0
    waiting: int = 0
    blocks: int = 0
    preemptions: int = 0
    hold: Hold = ""


class Finished(msgspec.Struct, tag_field="kind", tag="request", omit_defaults=True):
    """A request has left."""

    arrived_s: float
    ended_s: float
    prompt_tokens: int
    output_tokens: int
    max_tokens: int
    # vLLM's: stop, length, abort, error or repetition.
    reason: str
    # None if it never ran.
    admitted_s: float | None = None
    cached_tokens: int = 0
    preemptions: int = 0
    # In the order of arrival, which equal times would lose.
    number: int = 0


class Held(msgspec.Struct, tag_field="kind", tag="held"):
    """Why a request that fitted was made to wait, or under `observe` would have been."""

    at_s: float
    tokens: int
    # The chance of its being preempted, had it started.
    risk: float
    # What starting was expected to gain, and to cost.
    gain_s: float
    recompute_s: float


class Gap(msgspec.Struct, tag_field="kind", tag="gap"):
    """So many lines are missing here, since the disk was full or stalled."""

    lines: int


Line = Run | Step | Finished | Held | Gap
