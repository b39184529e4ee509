"""The time that the scheduler adds to a step: beside a stock twin that makes the same batches."""

import gc
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from moorage.llm import traffic
from moorage.llm.replay.loading import load_vllm
from moorage.llm.replay.server import Server

STEP_S, RUNNING = 0.020, 256
# The cache is the bound, at about 256 chat requests, so that the gate is at its busiest.
SERVER = Server(cache_tokens=340_000, max_num_seqs=512)
REQUESTS = 4000


def measure(data: Path) -> dict[str, float]:
    load_vllm()
    from moorage.llm.replay import engine
    from moorage.llm.replay.loop import Clock, Loop
    from moorage.llm.scheduler.classes import Scheduler
    from moorage.llm.scheduler.settings import Settings

    lengths = traffic.load(str(data / "azure2023_conv.csv"), count=REQUESTS)
    client, clock = engine.Client(SERVER), Clock()
    with tempfile.TemporaryDirectory(prefix="moorage-serving-") as folder:
        settings = Settings("enforce", Path(folder, "record.jsonl"), clock)
        scheduler = engine.build(engine.configure(SERVER), Scheduler, _settings=settings)
        ours = Loop(scheduler, clock, SERVER.cost)
        twin = Loop(engine.build(engine.configure(SERVER)), Clock(), SERVER.cost)
        for number, prompt in enumerate(lengths.prompt_tokens.tolist()):
            for loop in ours, twin:
                request = client.request(number, [number + 2] * prompt)
                loop.add(request, int(lengths.output_tokens[number]))
        too_long = client.request(REQUESTS, [1] * (SERVER.max_model_len - 1))
        # vLLM freezes its heap too. Full collections would fall on either twin by chance.
        gc.freeze()
        others_s = time.process_time() - time.thread_time()
        steps = np.array(_step_together(ours, twin, too_long))
        scheduler.shutdown()
        # The record's thread takes the GIL from the engine.
        writer_s = (time.process_time() - time.thread_time() - others_s) / len(steps)
        gc.unfreeze()
    if scheduler._watch is None:
        raise SystemExit("the scheduler stepped aside, so there is nothing to measure")
    running, ours_s, stock_s = steps[abs(steps[:, 0] / RUNNING - 1) <= 0.1].T
    return {
        "scheduler_overhead": float((ours_s - stock_s).mean() + writer_s) / STEP_S,
        "scheduler_overhead_p99": float(np.quantile(ours_s - stock_s, 0.99)) / STEP_S,
        "stock_scheduler_share": float(stock_s.mean()) / STEP_S,
        "overhead_mean_running": float(running.mean()),
        "overhead_steps": len(running),
    }


def _step_together(ours: Any, twin: Any, too_long: Any) -> list[tuple[int, float, float]]:
    steps, queue = [], twin.scheduler.waiting
    # The twin's queue shows it those that ours has started, and then one to look up and refuse.
    queued = {request.request_id: request for request in queue}
    while ours.scheduler.get_request_counts()[1]:
        head = list(itertools.islice(ours.scheduler.waiting, RUNNING))
        ours_s = _timed(ours)
        queue.clear()
        queue.extend(queued[each.request_id] for each in head if each.num_computed_tokens)
        queue.append(too_long)
        steps.append((len(ours.scheduler.running), ours_s, _timed(twin)))
        if ours.computed_tokens != twin.computed_tokens:
            raise SystemExit(f"the twins' batches differ at step {len(steps)}")
    return steps


def _timed(loop: Any) -> float:
    began = time.thread_time()
    loop.step()
    return time.thread_time() - began
