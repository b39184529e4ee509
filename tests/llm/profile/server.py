"""Makes records: a slow, plain scheduler that takes every step and hands out numbered blocks.

It shares no code with the profile's model, so that each checks the other.
"""

import random
from collections import deque
from dataclasses import dataclass, field

import msgspec

from moorage.llm.profile import reading, study
from moorage.llm.record import Finished, Run, Step
from moorage.policies.llm.cache import Group
from moorage.policies.llm.cost import StepCost

COST = StepCost(7e-3, 25e-6, 1e-7)
BLOCK = 16
RUN = Run(
    started=1_800_000_000.0,
    model="tiny",
    vllm="0.32.0",
    engine=0,
    policy="stock",
    modelled=False,
    blocks=200,
    groups=(Group(BLOCK),),
    block_bytes=1 << 20,
    max_model_len=4096,
    max_num_seqs=64,
    max_num_batched_tokens=512,
    prefix_caching=False,
    watermark=0.0,
)


def run_with(**settings):
    return msgspec.structs.replace(RUN, **settings)


def requests(count, per_s=None, prompts=(20, 300), outputs=(10, 200), seed=0):
    """Arrival, prompt and output. Without a rate, all come at once."""
    draw, at_s, made = random.Random(seed), 0.0, []
    for _ in range(count):
        made.append((at_s, draw.randint(*prompts), draw.randint(*outputs)))
        at_s += draw.expovariate(per_s) if per_s else 0
    return made


@dataclass(eq=False)
class _Request:
    arrived_s: float
    prompt: int
    output: int
    generated: int = 0
    computed: int = 0
    most_computed: int = 0
    preemptions: int = 0
    admitted_s: float | None = None
    blocks: list = field(default_factory=list)
    # Its full blocks, when it was preempted.
    lost: list = field(default_factory=list)


def serve(traffic, run=RUN, cost=COST, clients=None, noise=0.0, shared_tokens=0):
    """The record's lines. Every prompt opens with `shared_tokens` that are cached for good."""
    unsent = deque(_Request(*each) for each in traffic)
    coming = deque(unsent.popleft() for _ in range(clients or len(unsent)))
    shared = shared_tokens // BLOCK
    free, owner, waiting, running = dict.fromkeys(range(run.blocks - shared)), {}, deque(), []
    lines, now_s, draw = [run], 0.0, random.Random(1)

    def lacks(request, tokens):
        return -(-tokens // BLOCK) - shared - len(request.blocks)

    def schedule(request):
        left = request.prompt + request.generated - request.computed
        batch[request] = min(left, run.max_num_batched_tokens - sum(batch.values()))
        return lacks(request, request.computed + batch[request])

    def take(request, count):
        for _ in range(count):
            del free[block := next(iter(free))]
            owner[block] = request
            request.blocks.append(block)

    def release(request):
        running.remove(request)
        free.update(dict.fromkeys(reversed(request.blocks)))
        request.lost, request.blocks = request.blocks[: request.computed // BLOCK - shared], []

    while coming or waiting or running:
        if not waiting and not running:
            now_s = max(now_s, coming[0].arrived_s)
        while coming and coming[0].arrived_s <= now_s:
            waiting.append(coming.popleft())
        step, batch = Step(0, 0), {}
        for request in list(running):
            count = schedule(request) if request in running else 0
            while count > len(free) and request in running:
                release(victim := running[-1])
                batch.pop(victim, None)
                waiting.appendleft(victim)
                victim.preemptions += 1
                step.preemptions += 1
                step.hold = "cache"
            take(request, count if request in running else 0)
        while waiting and not step.hold:
            request = waiting[0]
            spare = int(run.watermark * (run.blocks + 1))
            if len(running) >= run.max_num_seqs:
                step.hold = "seqs"
            elif sum(batch.values()) >= run.max_num_batched_tokens:
                step.hold = "tokens"
            elif running and lacks(request, request.prompt + request.generated) + spare > len(free):
                step.hold = "cache"
            else:
                for block in request.lost if run.prefix_caching else ():
                    if owner[block] is not request:
                        break
                    del free[block]
                    request.blocks.append(block)
                request.computed = BLOCK * (shared + len(request.blocks))
                if request.admitted_s is None:
                    request.admitted_s = now_s
                    step.cached_tokens += request.computed
                running.append(waiting.popleft())
                take(request, schedule(request))
        step.running, step.waiting, step.blocks = len(running), len(waiting), run.blocks - len(free)
        for request, tokens in batch.items():
            _compute(step, request, tokens)
        took_s = cost.of(sum(batch.values()), 1, step.context_tokens)
        step.took_s = took_s * draw.lognormvariate(0, noise)
        step.ended_s = now_s = now_s + step.took_s
        lines.append(step)
        for request in [each for each in batch if each.generated == each.output]:
            release(request)
            lines.append(_finished(request, now_s, shared_tokens))
            if unsent:
                unsent[0].arrived_s = now_s + 0.001
                coming.append(unsent.popleft())
    return lines


def _compute(step, request, tokens):
    again = min(tokens, max(0, request.most_computed - request.computed))
    step.recomputed_tokens += again
    if request.generated:
        step.decode_tokens += tokens - again
    else:
        step.prefill_tokens += tokens - again
    is_decode = bool(request.generated and not again)
    step.decodes += is_decode
    step.prefills += not is_decode
    request.computed += tokens
    request.most_computed = max(request.most_computed, request.computed)
    step.context_tokens += request.computed
    if request.computed == request.prompt + request.generated:
        request.generated += 1
        step.generated_tokens += 1


def _finished(request, now_s, cached_tokens):
    lengths = request.prompt, request.output, request.output
    history = request.admitted_s, cached_tokens, request.preemptions
    return Finished(request.arrived_s, now_s, *lengths, "length", *history)


def text(lines):
    return msgspec.json.Encoder().encode_lines(lines)


def span_s(lines):
    return lines[-1].ended_s


def latency_s(lines):
    stays = [each.ended_s - each.arrived_s for each in lines if isinstance(each, Finished)]
    return sum(stays) / len(stays)


def read(*paths):
    return study.read(reading.files([str(path) for path in paths]), lambda share: None)


def profile_of(folder, lines, swap_bytes_s=20 << 30):
    (folder / "record.jsonl").write_bytes(lines if isinstance(lines, bytes) else text(lines))
    profile = read(folder / "record.jsonl")
    study.model(profile, swap_bytes_s, lambda share: None)
    return profile
