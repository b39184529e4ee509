"""A quick model of vLLM's scheduler, for requests whose lengths are known.

As in vLLM, requests are admitted in order while their prompts fit, prompts are computed in chunks
beside the decodes, and the latest to be admitted is preempted when the cache overflows. The blocks
that decodes will hold are booked ahead, so the model leaps over the steps in which nothing changes.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moorage.policies.llm.cache import Cache
from moorage.policies.llm.cost import StepCost


class Request(NamedTuple):
    arrived_s: float
    prompt_tokens: int
    # At least 1.
    output_tokens: int
    # Of the prompt, and never computed.
    cached_tokens: int = 0


class Load(NamedTuple):
    # In order of arrival.
    requests: Sequence[Request]
    # If so many clients each wait for an answer before they ask again: then the first requests
    # arrive at their times, and each later one's `arrived_s` counts from the end of another.
    clients: int | None = None
    # The share of cached tokens whose blocks another running request holds already.
    sharing: float = 0.0


class Engine(NamedTuple):
    cache: Cache
    max_num_seqs: int
    max_num_batched_tokens: int
    # A preempted request then finds those of its blocks that nobody has taken since.
    prefix_caching: bool = False
    # The share of the cache that an admission leaves free.
    watermark: float = 0.0
    # If a preempted request's blocks are loaded back in place of being computed again.
    swap_block_s: float | None = None


@dataclass
class Outcome:
    steps: int = 0
    working_s: float = 0.0
    # From the first arrival to the last end.
    span_s: float = 0.0
    # Means, from a request's arrival to its first admission, and to its end.
    wait_s: float = 0.0
    latency_s: float = 0.0
    # With the recomputed ones.
    computed_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    peak_blocks: int = 0
    # Blocks in use, summed over the steps.
    block_steps: int = 0
    # Which of "cache", "seqs" and "tokens" ever held a request back.
    limits: set[str] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class _Sequence:
    arrived_s: float
    # Its length at its end, less the last token, which is never computed.
    last_tokens: int
    # What must be computed before it decodes: the prompt, and the output before a preemption.
    known_tokens: int
    computed_tokens: int
    shared_tokens: int
    shared_blocks: int
    # The most that it had computed before a preemption; None before the first.
    lost_tokens: int | None = None
    # Where its blocks end in the queue of free ones, counted from the queue's very first.
    freed_until: int = 0
    # While it decodes: its length less the step's number, and the step in which it ends.
    lead: int = 0
    last_step: int | None = None


def serve(load: Load, engine: Engine, cost: StepCost) -> Outcome:
    return _Server(load, engine, cost).run() if load.requests else Outcome()


class _Server:
    def __init__(self, load: Load, engine: Engine, cost: StepCost) -> None:
        self._engine, self._cost, self._outcome = engine, cost, Outcome()
        longest = max(each.prompt_tokens + each.output_tokens for each in load.requests)
        lengths = np.arange(longest + 1)
        self._table = engine.cache.blocks_for(lengths)
        self._blocks_for: list[int] = self._table.tolist()
        self._prefill_blocks_for: list[int] = _in_prefill(engine).blocks_for(lengths).tolist()
        self._block_tokens = max((group.block_tokens for group in engine.cache.groups), default=1)
        sequences = [self._sequence(each, load.sharing) for each in load.requests]
        self._count, clients = len(sequences), load.clients or len(sequences)
        self._coming = [(each.arrived_s, at, each) for at, each in enumerate(sequences[:clients])]
        self._unsent = deque(sequences[clients:])
        self._waiting: deque[_Sequence] = deque()
        # In order of admission. Only the last can be in the middle of its prompt.
        self._running: dict[_Sequence, None] = {}
        self._partial: _Sequence | None = None
        self._ends: dict[int, list[_Sequence]] = {}
        self._end_steps: list[int] = []
        # What the decodes hold in each step from `_origin` on.
        self._booked = np.zeros(2 * max(each.output_tokens for each in load.requests) + 4096, int)
        self._origin = self._decodes = self._leads = self._freed = 0
        self._now_s = load.requests[0].arrived_s

    def _sequence(self, request: Request, sharing: float) -> _Sequence:
        arrived_s, prompt, output, cached = request
        cached = min(cached, prompt - 1)
        shared = int(cached * sharing) // self._block_tokens * self._block_tokens
        return _Sequence(
            arrived_s, prompt + output - 1, prompt, cached, shared, self._blocks_for[shared]
        )

    def run(self) -> Outcome:
        outcome, coming, began_s = self._outcome, self._coming, self._now_s
        while coming or self._waiting or self._running:
            if not self._waiting and not self._running:
                self._now_s = max(self._now_s, coming[0][0])
            while coming and coming[0][0] <= self._now_s:
                self._waiting.append(heapq.heappop(coming)[2])
            self._advance()
        outcome.span_s = self._now_s - began_s
        outcome.wait_s /= self._count
        outcome.latency_s /= self._count
        return outcome

    def _advance(self) -> None:
        """One step, or several that are alike."""
        outcome, engine, step = self._outcome, self._engine, self._outcome.steps
        if step - self._origin > len(self._booked) // 2:
            self._booked = np.concatenate(
                [self._booked[step - self._origin :], np.zeros(step - self._origin, int)]
            )
            self._origin = step
        preemptions = outcome.preemptions
        while True:
            budget = max(0, engine.max_num_batched_tokens - self._decodes)
            used, chunks = int(self._booked[step - self._origin]), []
            if partial := self._partial:
                chunks.append((partial, min(budget, _left(partial))))
                used += self._needed(partial, partial.computed_tokens + chunks[0][1])
                budget -= chunks[0][1]
            if used <= engine.cache.blocks or len(self._running) == 1:
                break
            self._preempt()
        took_s = 0.0
        if preemptions == outcome.preemptions and self._waiting:
            used, took_s = self._admit(used, budget, chunks)
        if self._partial and chunks[0][1] < _left(self._partial):
            outcome.limits.add("tokens")

        tokens = self._decodes + sum(chunk for _, chunk in chunks)
        context = self._leads + self._decodes * step
        context += sum(each.computed_tokens + chunk for each, chunk in chunks)
        steps, block_steps = 1, used
        if not chunks and preemptions == outcome.preemptions:
            steps = self._quiet_steps(self._cost.of(tokens, 1, context))
            booked = self._booked[step - self._origin :][:steps]
            used, block_steps = int(booked[-1]), int(booked.sum())
        growth = self._decodes * steps * (steps - 1) // 2
        took_s += self._cost.of(tokens * steps, steps, context * steps + growth)
        self._now_s += took_s
        outcome.working_s += took_s
        outcome.steps += steps
        outcome.computed_tokens += tokens * steps
        outcome.block_steps += block_steps
        outcome.peak_blocks = max(outcome.peak_blocks, used)
        self._partial = None
        for sequence, chunk in chunks:
            self._compute(sequence, chunk, step)
        self._finish(outcome.steps - 1)

    def _held(self, sequence: _Sequence, tokens: int) -> int:
        return self._blocks_for[tokens] - sequence.shared_blocks

    def _needed(self, sequence: _Sequence, tokens: int) -> int:
        return self._prefill_blocks_for[tokens] - sequence.shared_blocks

    def _admit(
        self, used: int, budget: int, chunks: list[tuple[_Sequence, int]]
    ) -> tuple[int, float]:
        """Gives the blocks in use afterwards, and the time that swapping in takes."""
        engine, outcome, swap_s = self._engine, self._outcome, 0.0
        room = engine.cache.blocks - int(engine.watermark * (engine.cache.blocks + 1))
        while self._waiting:
            sequence = self._waiting[0]
            if len(self._running) >= engine.max_num_seqs:
                outcome.limits.add("seqs")
                break
            if not budget:
                outcome.limits.add("tokens")
                break
            if self._running and used + self._needed(sequence, sequence.known_tokens) > room:
                outcome.limits.add("cache")
                break
            if sequence.lost_tokens is None:
                outcome.wait_s += self._now_s - sequence.arrived_s
            else:
                swap_s += self._resume(sequence, used)
            self._running[self._waiting.popleft()] = None
            chunk = min(budget, _left(sequence))
            if chunk < _left(sequence):
                outcome.limits.add("tokens")
            chunks.append((sequence, chunk))
            budget -= chunk
            used += self._needed(sequence, sequence.computed_tokens + chunk)
        return used, swap_s

    def _resume(self, sequence: _Sequence, used: int) -> float:
        """Gives it back what it need not compute again, and says how long that takes."""
        engine, tokens = self._engine, sequence.computed_tokens
        whole = tokens // self._block_tokens * self._block_tokens
        held, kept, kept_blocks = self._held(sequence, tokens), sequence.shared_tokens, 0
        if engine.prefix_caching and held > 0:
            # Free blocks are taken oldest first, and a request's from its end.
            taken = self._freed - (engine.cache.blocks - used)
            kept_blocks = min(max(sequence.freed_until - taken, 0), held)
            self._freed -= kept_blocks
            own_blocks = -(-(tokens - kept) // self._block_tokens)
            kept += own_blocks * kept_blocks // held * self._block_tokens
        if engine.swap_block_s is None:
            sequence.computed_tokens = min(kept, whole)
            return 0.0
        sequence.computed_tokens = whole
        return engine.swap_block_s * max(0, self._held(sequence, whole) - kept_blocks)

    def _preempt(self) -> None:
        sequence, _ = self._running.popitem()
        step = self._outcome.steps
        if sequence.last_step is None:
            self._partial = None
        else:
            self._book(sequence, step, -1)
            self._ends[sequence.last_step].remove(sequence)
            sequence.last_step, sequence.known_tokens = None, sequence.lead + step
            sequence.computed_tokens = sequence.known_tokens - 1
        sequence.lost_tokens = max(sequence.lost_tokens or 0, sequence.computed_tokens)
        self._freed += self._held(sequence, sequence.computed_tokens)
        sequence.freed_until = self._freed
        self._waiting.appendleft(sequence)
        self._outcome.preemptions += 1
        self._outcome.limits.add("cache")

    def _book(self, sequence: _Sequence, step: int, sign: int) -> None:
        """Adds its decodes from that step on, or takes them away."""
        blocks = self._table[sequence.lead + step : sequence.last_tokens + 1]
        at = step - self._origin
        self._booked[at : at + len(blocks)] += sign * (blocks - sequence.shared_blocks)
        self._decodes += sign
        self._leads += sign * sequence.lead

    def _compute(self, sequence: _Sequence, chunk: int, step: int) -> None:
        again = (sequence.lost_tokens or 0) - sequence.computed_tokens
        self._outcome.recomputed_tokens += min(max(again, 0), chunk)
        sequence.computed_tokens += chunk
        if _left(sequence):
            self._partial = sequence
            return
        sequence.lead = sequence.known_tokens - step
        sequence.last_step = sequence.last_tokens - sequence.lead
        self._book(sequence, step + 1, 1)
        if sequence.last_step not in self._ends:
            heapq.heappush(self._end_steps, sequence.last_step)
        self._ends.setdefault(sequence.last_step, []).append(sequence)

    def _quiet_steps(self, first_s: float) -> int:
        """How many steps of decodes alone pass until one ends, one overflows or one arrives."""
        step = self._outcome.steps
        steps = self._end_steps[0] - step + 1
        if self._coming and not self._waiting:
            # Each step takes longer than the last, by what the contexts grow.
            left_s, more_s = self._coming[0][0] - self._now_s, self._cost.context_s * self._decodes
            linear_s = first_s - more_s / 2
            mean_s = (linear_s + math.sqrt(linear_s**2 + 2 * more_s * left_s)) / 2
            if left_s < steps * mean_s:
                steps = max(1, math.ceil(left_s / mean_s))
        booked = self._booked[step - self._origin :][:steps]
        if booked[-1] > self._engine.cache.blocks and self._decodes > 1:
            return int(booked.searchsorted(self._engine.cache.blocks, "right"))
        return steps

    def _finish(self, step: int) -> None:
        if not self._end_steps or self._end_steps[0] > step:
            return
        for sequence in self._ends.pop(heapq.heappop(self._end_steps)):
            del self._running[sequence]
            self._decodes -= 1
            self._leads -= sequence.lead
            self._freed += self._held(sequence, sequence.last_tokens)
            self._outcome.latency_s += self._now_s - sequence.arrived_s
            if self._unsent:
                order, following = self._count - len(self._unsent), self._unsent.popleft()
                following.arrived_s += self._now_s
                heapq.heappush(self._coming, (following.arrived_s, order, following))


def _in_prefill(engine: Engine) -> Cache:
    """A sliding window holds a whole chunk besides; a recurrent state does not."""
    groups = tuple(
        group._replace(window=group.window + engine.max_num_batched_tokens)
        if group.window and group.window > 1
        else group
        for group in engine.cache.groups
    )
    return engine.cache._replace(groups=groups)


def _left(sequence: _Sequence) -> int:
    return sequence.known_tokens - sequence.computed_tokens
