"""vLLM's real scheduler, or ours on top of it, around a stand-in for the model."""

import collections
import inspect

import msgspec
import numpy as np

from moorage.llm.record import Line
from moorage.llm.replay.server import Server
from moorage.llm.scheduler.settings import Settings
from moorage.policies.llm.cost import StepCost

DEAR = StepCost(7e-3, 1e-3)
SMALL = Server(cache_tokens=1536, max_num_seqs=64, max_num_batched_tokens=256, cost=DEAR)


def lengths(count, seed=0):
    generator = np.random.default_rng(seed)
    prompts, outputs = generator.integers(20, 200, count), generator.integers(60, 200, count)
    return list(zip(prompts.tolist(), outputs.tolist(), strict=True))


class Serving:
    """`mode` is the admission's, or None for vLLM's own class."""

    def __init__(self, mode, server=SMALL, record=None, windows=(), **scheduling):
        from vllm.v1.core.sched.scheduler import Scheduler as Stock

        from moorage.llm import Scheduler
        from moorage.llm.replay import engine
        from moorage.llm.replay.loop import Clock, Loop

        self.clock, self.client, self.record = Clock(), engine.Client(server), record
        ours = {"kind": Scheduler, "_settings": Settings(mode, record, self.clock)} if mode else {}
        whole = engine.configure(server, **scheduling)
        # Renamed in 0.36.
        (stats,) = {"log_stats", "collect_stats"} & set(inspect.signature(Stock).parameters)
        self.scheduler = engine.build(whole, windows=windows, **{stats: True}, **ours)
        self.loop = Loop(self.scheduler, self.clock, server.cost)
        ending = self.loop.answer
        # Each token tells its request and its place, so that a lost or repeated one shows.
        self.loop.answer = lambda request, at: (
            ending(request, at) and at * 1000 + int(request.request_id)
        )
        self.requests, self.outputs = [], []

    def add(self, prompt, output, shared=0, **options):
        number = len(self.requests)
        tokens = [1] * shared + [number + 2] * prompt
        self.requests.append(self.client.request(number, tokens, **options))
        self.loop.add(self.requests[-1], output)
        return self.requests[-1]

    def step(self, count=1):
        for _ in range(count):
            self.outputs += self.loop.step()

    def run(self, lengths=(), steps_aside=False):
        for prompt, output in lengths:
            self.add(prompt, output)
        while self.loop.is_busy:
            self.step()
        self.scheduler.shutdown()
        assert (getattr(self.scheduler, "_watch", True) is None) == steps_aside
        return self

    @property
    def preemptions(self):
        return sum(request.num_preemptions for request in self.requests)

    @property
    def answers(self):
        found = collections.defaultdict(list)
        for output in self.outputs:
            found[output.request_id] += output.new_token_ids
        return found

    def lines(self, kind):
        lines = msgspec.json.Decoder(Line).decode_lines(self.record.read_bytes())
        return [line for line in lines if isinstance(line, kind)]
