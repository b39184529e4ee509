"""The engine's loop, with a trace's lengths in the model's place and a modelled clock."""

import inspect
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

from moorage.llm.replay.engine import ANY_TOKEN, STOP_TOKEN
from moorage.policies.llm.cost import StepCost

# Until 0.36.
_IS_INDEXED = "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters


class Clock:
    now_s = 0.0

    def __call__(self) -> float:
        return self.now_s


class Loop:
    """Counts for itself, so that stock vLLM runs untouched."""

    def __init__(self, scheduler: Any, clock: Clock, cost: StepCost) -> None:
        self.scheduler, self._clock, self._cost = scheduler, clock, cost
        self.steps = self.computed_tokens = 0
        self._output_tokens: dict[str, int] = {}
        self._depth = 2 if scheduler.scheduler_config.async_scheduling else 1
        self._under_way: deque[tuple[Any, Any]] = deque()
        self.answer: Callable[[Any, int], int] = self._token_at

    @property
    def is_busy(self) -> bool:
        return bool(self._under_way or self.scheduler.has_unfinished_requests())

    def add(self, request: Any, output_tokens: int) -> None:
        self._output_tokens[request.request_id] = output_tokens
        self.scheduler.add_request(request)

    def step(self) -> list[Any]:
        """Returns vLLM's EngineCoreOutput for each request that got a token."""
        batch = self.scheduler.schedule()
        self._under_way.append((batch, self._run_model(batch)))
        if batch.total_num_scheduled_tokens and len(self._under_way) < self._depth:
            return []
        outputs = self._collect()
        while self._under_way and not batch.total_num_scheduled_tokens:
            outputs += self._collect()
        return outputs

    def _collect(self) -> list[Any]:
        batch, sampled = self._under_way.popleft()
        if tokens := batch.total_num_scheduled_tokens:
            self.steps += 1
            self.computed_tokens += tokens
            self._clock.now_s += self._cost.of(tokens)
        clients = self.scheduler.update_from_output(batch, sampled)
        return [output for client in clients.values() for output in client.outputs]

    def _run_model(self, batch: Any) -> Any:
        for name in batch.finished_req_ids:
            del self._output_tokens[name]
        names = list(batch.num_scheduled_tokens)
        requests = [self.scheduler.requests[name] for name in names]
        index = {"req_id_to_index": dict(zip(names, itertools.count()))} if _IS_INDEXED else {}
        return ModelRunnerOutput(
            req_ids=names,
            **index,
            sampled_token_ids=[
                [] if each.is_prefill_chunk else [self.answer(each, each.num_computed_tokens)]
                for each in requests
            ],
        )

    def _token_at(self, request: Any, position: int) -> int:
        length = request.num_prompt_tokens + self._output_tokens[request.request_id]
        return STOP_TOKEN if position + 1 >= length else ANY_TOKEN
