"""A replica's pace when requests are always waiting."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from moorage.llm.advice.roofline import COMPUTE, Array, Roofline
from moorage.llm.advice.sharding import Stage
from moorage.policies.llm.cache import Cache

# A step's prompt tokens are modelled in at most so many equal chunks.
_MOST_CHUNKS = 64


class Pace(NamedTuple):
    running: float
    # The time in which each running request gains a token.
    round_s: float
    # Of that time: the roofline's parts, and then a pipeline's bubbles.
    shares: tuple[float, ...]
    # The GPUs wait for the CPU.
    host_bound: bool

    @property
    def tokens_a_s(self) -> float:
        return self.running / self.round_s


def fitting(cache: Cache, roofline: Roofline) -> float:
    """How many of the traffic's requests the cache holds, at all stages of their answers."""
    return max(1.0, cache.blocks / float(cache.blocks_for(roofline.load.contexts).mean()))


def most_running(roofline: Roofline) -> float:
    """With an endless cache."""
    return min(roofline.engine.max_num_seqs, roofline.layout.pp * _most_decodes(roofline))


def _most_decodes(roofline: Roofline) -> float:
    """In one batch, to which each also brings its share of a prompt."""
    load = roofline.load
    return roofline.engine.max_num_batched_tokens / (1 + load.prompt_tokens / load.output_tokens)


def pace(roofline: Roofline, stages: list[Stage], running: float) -> Pace:
    """A pipeline's micro-batches share the running requests, and each reads all the weights."""
    batches = min(len(stages), max(int(running), math.ceil(running / _most_decodes(roofline))))
    decodes = running / batches
    prefill, chances = _prefill(roofline, decodes)
    busy_s = sum(roofline.stage_s(stage, decodes, prefill) for stage in stages) @ chances
    host_s = roofline.rates.host_s * running
    if len(stages) == 1:
        # vLLM schedules the next step while this one runs.
        gpu_s = busy_s.sum()
        busy_s[COMPUTE] += max(0, host_s - gpu_s)
    else:
        # Micro-batches cannot overtake, so all go at the pace of the heaviest.
        heaviest = _heaviest(roofline, running, batches)
        worst = np.diff(np.cumsum(chances) ** batches, prepend=0)
        each_s = [roofline.stage_s(stage, heaviest, prefill).sum(0) @ worst for stage in stages]
        # One is scheduled again only when it has left the last stage.
        gpu_s = max(sum(each_s) + host_s / batches, batches * max(each_s))
    round_s = float(max(gpu_s, host_s))
    shares = [float(part_s / round_s) for part_s in busy_s]
    return Pace(running, round_s, (*shares, max(0, 1 - sum(shares))), bool(host_s > gpu_s))


def _prefill(roofline: Roofline, decodes: float) -> tuple[Array, Array]:
    """A step's prompt tokens, and their chances. Prompts come whole, and most steps have none."""
    load = roofline.load
    room = max(1e-9, roofline.engine.max_num_batched_tokens - decodes)
    chunks = min(_MOST_CHUNKS, max(1, round(room / load.prompt_tokens)))
    chance = min(1, decodes * load.prompt_tokens / load.output_tokens / room)
    chances = [
        math.comb(chunks, count) * chance**count * (1 - chance) ** (chunks - count)
        for count in range(chunks + 1)
    ]
    return np.linspace(0, room, chunks + 1), np.array(chances)


def _heaviest(roofline: Roofline, running: float, batches: int) -> float:
    """In mean requests. Nothing balances micro-batches: a request joins the next one to start."""
    contexts, mean = roofline.load.contexts, running / batches
    deviation = math.sqrt(mean * (1 + contexts.var() / contexts.mean() ** 2))
    # Blom's estimate of the largest of so many normal draws.
    largest = NormalDist().inv_cdf((batches - 0.375) / (batches + 0.25))
    return min(mean + largest * deviation, max(mean, running - (batches - 1)))
