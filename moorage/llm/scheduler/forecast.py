"""What the gate has learnt of this server: its answers' lengths, its costs and its losses."""

import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.llm.record import Run, Step
from moorage.policies.llm.admission import Floats, Futures, Newcomer, Prices, Running, Verdict
from moorage.policies.llm.cost import StepCost
from moorage.policies.llm.lengths import Answers, Ints, Lengths, class_of
from moorage.policies.llm.losses import Losses
from moorage.policies.llm.timing import Timings

# Older answers are forgotten, so that it follows a change of traffic.
_KEPT_ANSWERS = 2048
# Both fits are made anew after so many steps, and the lengths' when the answers grow by a share.
_REFIT_STEPS, _REFIT_SHARE = 256, 0.1
# A large batch's own spread averages out, so it needs fewer futures.
_DRAWS, _LEAST_FUTURES, _MOST_FUTURES = 4096, 16, 128
# Its prompt, the least and the most of its answer, and the blocks that it shares.
_FACTS = struct.Struct("4q")
# Its prompt, its length, and whether it ended by itself.
_ANSWER = struct.Struct("3q")


class Forecast:
    def __init__(self, run: Run, may_recover: bool) -> None:
        self._cache, self._max_model_len = run.cache, run.max_model_len
        self._block_tokens = max(group.block_tokens for group in run.groups)
        self._luck = _stratified_exponentials(_MOST_FUTURES, run.max_num_seqs + 1)
        # Packed, since joining bytes is the quickest way from objects to an array.
        self._facts: dict[str, bytes] = {}
        self._answers: deque[bytes] = deque(maxlen=_KEPT_ANSWERS)
        self._answered = self._steps = 0
        self._learn(np.zeros((0, 3), np.int64))
        self._lengths_due = self._cost_due = self._answers_due = 0
        self._timings, self.cost = Timings(), StepCost()
        self.losses = Losses(may_recover)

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
                self._answers.append(_ANSWER.pack(prompt, request.num_output_tokens, has_ended))
                self._answered += 1

    def step(self, step: Step) -> None:
        self._steps += 1
        prefill_tokens = step.prefill_tokens + step.recomputed_tokens
        usage = step.blocks / self._cache.blocks
        self._timings.add(step.took_s, prefill_tokens, step.decode_tokens, usage)

    def futures(self, running: Sequence[Any]) -> Futures:
        packed = b"".join([self._facts[request.request_id] for request in running])
        prompt, least, most, shared = np.frombuffer(packed, np.int64).reshape(-1, 4).T
        output = np.array([request.num_output_tokens for request in running])
        self._refit(prompt, output, least < most)
        count = min(max(_DRAWS // len(running), _LEAST_FUTURES), _MOST_FUTURES)
        luck = self._luck[:count, 1 : len(running) + 1]
        remaining = self._lengths.remaining(prompt, output, luck)
        np.maximum(remaining, least - output, out=remaining)
        np.minimum(remaining, most - output, out=remaining)
        tokens, ahead = prompt + output, remaining.mean(0) + 1
        blocks, later = self._cache.mean_blocks_for(np.array([tokens, tokens + ahead]))
        return Futures(Running(np.maximum(blocks - shared, 1), (later - blocks) / ahead, remaining))

    def longest_answer(self, request: Any, futures: Futures) -> int:
        """Of its tokens to come, in any future."""
        prompt, least, most, _ = _FACTS.unpack(self._facts[request.request_id])
        output: int = request.num_output_tokens
        if output:
            longest = self._draw(prompt, output)[: len(futures)].max()
        else:
            longest = self._longest.item(class_of(prompt), len(futures) - 1)
        return int(min(max(longest, least - output), most - output))

    def judge(self, request: Any, futures: Futures, free_blocks: int, left_blocks: int) -> Verdict:
        prompt, least, most, shared = _FACTS.unpack(self._facts[request.request_id])
        output = request.num_output_tokens
        drawn = self._draw(prompt, output)
        remaining = np.minimum(np.maximum(drawn[: len(futures)], least - output), most - output)
        tokens, ahead = prompt + output, self._whole_blocks(remaining.sum() / len(futures))
        blocks, later = self._cache.blocks_of(tokens), self._cache.blocks_of(tokens + ahead)
        newcomer = Newcomer(blocks - shared, (later - blocks) / ahead, remaining, left_blocks)
        block_s = self.cost.token_s * (tokens + ahead) / later
        prices = Prices(self.cost.step_s / self._cache.blocks, block_s, self.losses.share)
        return futures.judge(newcomer, free_blocks, prices)

    def _draw(self, prompt: int, output: int) -> Floats:
        """A newcomer's tokens to come, in each future."""
        if not output:
            return np.asarray(self._whole[class_of(prompt)])
        if (kind := (class_of(prompt), output)) not in self._resumed:
            drawn = self._lengths.remaining([prompt], [output], self._luck[:, :1])
            self._resumed[kind] = drawn.ravel()
        return self._resumed[kind]

    def _whole_blocks(self, tokens: float) -> int:
        """Over whole blocks, a request's growth does not depend on where its last one ends."""
        return (int(tokens) // self._block_tokens + 1) * self._block_tokens

    def _refit(self, prompt: Ints, output: Ints, is_free: NDArray[np.bool_]) -> None:
        # At first both are due sooner, since each step then tells much.
        due = self._steps + min(self._steps // 4 + 1, _REFIT_STEPS)
        if self._steps >= self._cost_due:
            self.cost, self._cost_due = self._timings.cost(), due
        if self._steps >= self._lengths_due or self._answered > self._answers_due:
            past = np.frombuffer(b"".join(self._answers), np.int64).reshape(-1, 3)
            growing = np.column_stack([prompt, output, np.zeros_like(prompt)])[is_free]
            self._learn(np.concatenate([past, growing]))
            self._lengths_due = due
            self._answers_due = self._answered + int(_REFIT_SHARE * len(past))

    def _learn(self, answers: Ints) -> None:
        prompts, outputs, ended = answers.T
        self._lengths = Lengths(Answers(prompts, outputs, ended.astype(bool)))
        # By class and future: a new request's answer, and the longest of them up to that future.
        self._whole = self._lengths.whole(self._luck[:, 0])
        self._longest = np.maximum.accumulate(self._whole, axis=1)
        self._resumed: dict[tuple[int, int], Floats] = {}


def _stratified_exponentials(rows: int, columns: int) -> NDArray[np.float64]:
    """The same at every call, so that a verdict changes only when the batch does.

    Each column's first rows cover the range evenly, however many are taken.
    """
    generator = np.random.default_rng(0)
    strata = np.tile(np.arange(_LEAST_FUTURES), (rows // _LEAST_FUTURES, columns, 1))
    shuffled = generator.permuted(strata, axis=2).transpose(0, 2, 1).reshape(rows, columns)
    shares: NDArray[np.float64] = (shuffled + generator.random((rows, columns))) / _LEAST_FUTURES
    return -np.log1p(-shares)
