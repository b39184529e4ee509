"""What each request and each step has computed, and what of it was computed before."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moorage.llm.record import Finished, Hold, Step


@dataclass(slots=True)
class Progress:
    number: int
    arrived_s: float
    admitted_s: float | None = None
    # The most of its tokens that it has ever had in the cache, as of its last prefill or loss.
    reached_tokens: int = 0
    cached_tokens: int = 0


class Ledger:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._started = clock, clock()
        self._progress: dict[str, Progress] = {}
        # Running, and yet to catch up with their prompts or their lost tokens.
        self._prefilling: dict[str, Any] = {}
        self._numbers = itertools.count()
        self._preemptions = 0
        # Several are under way with asynchronous scheduling or a pipeline.
        self._under_way: deque[tuple[Any, float, Step]] = deque()
        self._last_ended_s = 0.0

    def now_s(self) -> float:
        return _whole_microseconds(self._clock() - self._started)

    def arrive(self, request: Any) -> None:
        # A streaming request arrives once for each piece of its input.
        self._progress.setdefault(request.request_id, Progress(next(self._numbers), self.now_s()))

    def admit(self, request: Any) -> None:
        self._prefilling[request.request_id] = request
        if (progress := self._progress[request.request_id]).admitted_s is not None:
            # A streaming session comes back with its answer so far in the cache.
            progress.reached_tokens = max(progress.reached_tokens, request.num_computed_tokens)

    def reached_tokens(self, request: Any) -> int:
        return self._progress[request.request_id].reached_tokens

    def preempt(self, request: Any) -> None:
        progress = self._progress[request.request_id]
        progress.reached_tokens = max(progress.reached_tokens, request.num_computed_tokens)
        self._prefilling.pop(request.request_id, None)
        self._preemptions += 1

    def leave(self, request: Any) -> Finished:
        self._prefilling.pop(request.request_id, None)
        progress = self._progress.pop(request.request_id)
        return Finished(
            arrived_s=progress.arrived_s,
            ended_s=self.now_s(),
            prompt_tokens=request.num_prompt_tokens,
            output_tokens=request.num_output_tokens,
            max_tokens=request.max_tokens,
            reason=str(request.get_finished_reason()),
            admitted_s=progress.admitted_s,
            cached_tokens=progress.cached_tokens,
            preemptions=request.num_preemptions,
            number=progress.number,
        )

    def begin(self, batch: Any, began_s: float, hold: Hold) -> Step:
        """`batch` is vLLM's SchedulerOutput, whose tokens its requests already count."""
        scheduled = batch.num_scheduled_tokens
        step = Step(0, 0, preemptions=self._preemptions, hold=hold)
        self._preemptions = 0
        for name in self._prefilling.keys() & scheduled.keys() if self._prefilling else ():
            self._count_prefill(step, self._prefilling[name], scheduled[name], began_s)
        computed = batch.total_num_scheduled_tokens
        step.decode_tokens = computed - step.prefill_tokens - step.recomputed_tokens
        step.decodes = len(scheduled) - step.prefills
        self._under_way.append((batch, began_s, step))
        return step

    def end(self, batch: Any) -> Step | None:
        """None if the step did nothing."""
        while self._under_way:
            begun, began_s, step = self._under_way.popleft()
            if begun is batch:
                step.ended_s = self.now_s()
                step.took_s = _whole_microseconds(step.ended_s - max(began_s, self._last_ended_s))
                self._last_ended_s = step.ended_s
                return step if step.prefills or step.decodes or step.preemptions else None
        return None

    def _count_prefill(self, step: Step, request: Any, tokens: int, began_s: float) -> None:
        progress = self._progress[request.request_id]
        if progress.admitted_s is None:
            progress.admitted_s = began_s
        end, prompt = request.num_computed_tokens, request.num_prompt_tokens
        start, reached = end - tokens, progress.reached_tokens
        cached = max(min(start, prompt) - reached, 0)
        recomputed = max(min(end, reached) - start, 0)
        fresh = max(min(end, prompt) - max(start, reached), 0)
        progress.cached_tokens += cached
        progress.reached_tokens = max(end, reached)
        step.cached_tokens += cached
        step.recomputed_tokens += recomputed
        step.prefill_tokens += fresh
        step.prefills += bool(recomputed or fresh)
        if end >= request.num_tokens:
            del self._prefilling[request.request_id]


def _whole_microseconds(seconds: float) -> float:
    """`round(seconds, 6)` goes by way of decimal text, which is slow."""
    return round(seconds * 1e6) / 1e6
