"""One replay of a workload under one policy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from moorage.errors import MoorageError
from moorage.llm.replay import engine
from moorage.llm.replay.loop import Clock, Loop
from moorage.llm.replay.server import Policy, Server
from moorage.llm.replay.workload import Workload
from moorage.llm.scheduler.classes import Scheduler
from moorage.llm.scheduler.settings import Settings

# The scheduler looks only at the head of its queue, and each request in it takes memory.
_MOST_WAITING = 2048


class Outcome(msgspec.Struct):
    policy: str
    seconds: float
    output_tokens_per_s: float
    steps: int
    preemptions: int
    computed_tokens: int
    recomputed_tokens: int
    # From a request's arrival.
    first_token_mean_s: float
    first_token_p99_s: float
    latency_mean_s: float
    latency_p99_s: float


def replay(
    workload: Workload,
    server: Server,
    policy: Policy,
    record: Path | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> Outcome:
    clock, whole = Clock(), engine.configure(server, policy.watermark)
    if policy.is_predictive or record:
        settings = Settings("enforce" if policy.is_predictive else "off", record, clock)
        scheduler = engine.build(whole, Scheduler, _settings=settings)
    else:
        scheduler = engine.build(whole)
    loop = Loop(scheduler, clock, server.cost)
    try:
        first_s, last_s, preemptions = _serve(
            workload, engine.Client(server), loop, clock, progress
        )
    finally:
        scheduler.shutdown()
    if isinstance(scheduler, Scheduler) and scheduler._watch is None:
        raise MoorageError(f"{policy}: the scheduler failed, as logged above, so it has no figures")
    first_s, last_s = first_s - workload.arrived_s, last_s - workload.arrived_s
    return Outcome(
        policy=str(policy),
        seconds=clock.now_s,
        output_tokens_per_s=int(workload.output_tokens.sum()) / clock.now_s,
        steps=loop.steps,
        preemptions=preemptions,
        computed_tokens=loop.computed_tokens,
        recomputed_tokens=loop.computed_tokens - workload.least_tokens,
        first_token_mean_s=float(first_s.mean()),
        first_token_p99_s=float(np.quantile(first_s, 0.99)),
        latency_mean_s=float(last_s.mean()),
        latency_p99_s=float(np.quantile(last_s, 0.99)),
    )


def _serve(
    workload: Workload,
    client: engine.Client,
    loop: Loop,
    clock: Clock,
    progress: Callable[[float], None],
) -> tuple[Any, Any, int]:
    """Returns when each request got its first token and its last, and the preemptions."""
    prompts, outputs, arrivals = (column.tolist() for column in workload[:3])
    count, sent, preemptions = len(prompts), 0, 0
    first_s, last_s = np.zeros(count), np.zeros(count)
    open_requests: dict[str, Any] = {}
    while sent < count or loop.is_busy:
        if not loop.is_busy:
            clock.now_s = max(clock.now_s, arrivals[sent])
        room = _MOST_WAITING - loop.scheduler.get_request_counts()[1]
        for number in range(sent, min(sent + room, count)):
            if arrivals[number] > clock.now_s:
                break
            # No two prompts share a prefix.
            request = client.request(number, [number + 2] * prompts[number])
            open_requests[request.request_id], sent = request, number + 1
            loop.add(request, outputs[number])
        for output in loop.step():
            request = open_requests[output.request_id]
            if request.num_output_tokens == 1:
                first_s[int(output.request_id)] = clock.now_s
            if output.finish_reason is not None:
                last_s[int(output.request_id)] = clock.now_s
                preemptions += open_requests.pop(output.request_id).num_preemptions
                progress((sent - len(open_requests)) / count)
    return first_s, last_s, preemptions
