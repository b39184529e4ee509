"""What the gate has learnt of this server: its answers' lengths, its costs and its losses."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.llm.record import Run, Step
from moorage.policies.llm.admission import Batch, Prices
from moorage.policies.llm.cost import StepCost
from moorage.policies.llm.lengths import Answers, Lengths
from moorage.policies.llm.timing import Timings

# Older answers are forgotten, so that it follows a change of traffic.
_KEPT_ANSWERS = 2048
# Both fits are made anew after so many steps, and the lengths' when the answers grow by a share.
_REFIT_STEPS, _REFIT_SHARE = 256, 0.05
# A large batch's own spread averages out, so it needs fewer futures.
_DRAWS, _LEAST_FUTURES, _MOST_FUTURES = 4096, 16, 128
_LOSS_MEMORY = 0.95
# Its prompt, the least and the most of its answer, and the blocks that it shares.
_FACTS = struct.Struct("4q")


class Forecast:
    def __init__(self, run: Run) -> None:
        self._cache, self._max_model_len = run.cache, run.max_model_len
        self._luck = _stratified_exponentials(_MOST_FUTURES, run.max_num_seqs + 1)
        # Packed, since joining bytes is the quickest way from objects to an array.
        self._facts: dict[str, bytes] = {}
        self._answers = np.zeros((_KEPT_ANSWERS, 3), np.int64)
        self._answered = self._steps = 0
        self._lengths: Lengths | None = None
        self._lengths_due = self._cost_due = self._answers_due = 0
        self._timings, self.cost = Timings(), StepCost()
        # The prefix cache, or a connector, gives back part of what a preemption took.
        self._lost_tokens = 1000.0
        self._recomputed_tokens = self._lost_tokens / (2 if run.prefix_caching else 1)

    def note(self, request: Any, shared_blocks: int) -> None:
        prompt, sampling = request.num_prompt_tokens, request.sampling_params
        most = min(request.max_tokens, self._max_model_len - prompt)
        least = most if sampling is None or sampling.ignore_eos else sampling.min_tokens
        self._facts[request.request_id] = _FACTS.pack(prompt, min(least, most), most, shared_blocks)

    def leave(self, request: Any, has_ended: bool) -> None:
        if facts := self._facts.pop(request.request_id, None):
            prompt, least, most, _ = _FACTS.unpack(facts)
            # An answer whose length was dictated says nothing of others.
            if least < most and request.num_output_tokens:
                answer = prompt, request.num_output_tokens, has_ended
                self._answers[self._answered % _KEPT_ANSWERS] = answer
                self._answered += 1

    def resume(self, lost_tokens: int, recomputed_tokens: int) -> None:
        self._lost_tokens = _LOSS_MEMORY * self._lost_tokens + lost_tokens
        self._recomputed_tokens = _LOSS_MEMORY * self._recomputed_tokens + recomputed_tokens

    def step(self, step: Step) -> None:
        self._steps += 1
        prefill_tokens = step.prefill_tokens + step.recomputed_tokens
        usage = step.blocks / self._cache.blocks
        self._timings.add(step.took_s, prefill_tokens, step.decode_tokens, usage)

    def outlook(self, requests: Sequence[Any]) -> tuple[Batch, Prices]:
        """For the running requests, and last the one that asks."""
        packed = b"".join([self._facts[request.request_id] for request in requests])
        prompt, least, most, shared = np.frombuffer(packed, np.int64).reshape(-1, 4).T
        output = np.array([request.num_output_tokens for request in requests])
        lengths = self._refit(prompt, output, least < most)
        futures = min(max(_DRAWS // len(requests), _LEAST_FUTURES), _MOST_FUTURES)
        remaining = lengths.remaining(prompt, output, self._luck[:futures, : len(requests)])
        np.maximum(remaining, least - output, out=remaining)
        np.minimum(remaining, most - output, out=remaining)
        tokens, ahead = prompt + output, remaining.mean(0) + 1
        blocks, later = self._cache.mean_blocks_for(np.stack([tokens, tokens + ahead]))
        batch = Batch(np.maximum(blocks - shared, 1), (later - blocks) / ahead, remaining)
        recomputed_share = self._recomputed_tokens / self._lost_tokens
        tokens_per_block = (tokens[-1] + ahead[-1]) / later[-1]
        return batch, Prices.of(self.cost, self._cache.blocks, recomputed_share * tokens_per_block)

    def _refit(
        self, prompt: NDArray[np.int64], output: NDArray[np.int64], is_free: NDArray[np.bool_]
    ) -> Lengths:
        # At first both are due sooner, since each step then tells much.
        due = self._steps + min(self._steps // 4 + 1, _REFIT_STEPS)
        if self._steps >= self._cost_due:
            self.cost, self._cost_due = self._timings.cost(), due
        is_due = self._steps >= self._lengths_due or self._answered > self._answers_due
        if self._lengths is None or is_due:
            past = self._answers[: self._answered]
            growing = np.column_stack([prompt, output, np.zeros_like(prompt)])[is_free]
            prompts, outputs, ended = np.concatenate([past, growing]).T
            self._lengths = Lengths(Answers(prompts, outputs, ended.astype(bool)))
            self._lengths_due = due
            self._answers_due = self._answered + int(_REFIT_SHARE * len(past))
        return self._lengths


def _stratified_exponentials(rows: int, columns: int) -> NDArray[np.float64]:
    """The same at every call, so that a verdict changes only when the batch does.

    Each column's first rows cover the range evenly, however many are taken.
    """
    generator = np.random.default_rng(0)
    strata = np.tile(np.arange(_LEAST_FUTURES), (rows // _LEAST_FUTURES, columns, 1))
    shuffled = generator.permuted(strata, axis=2).transpose(0, 2, 1).reshape(rows, columns)
    shares: NDArray[np.float64] = (shuffled + generator.random((rows, columns))) / _LEAST_FUTURES
    return -np.log1p(-shares)
