"""One contender's turn, in a process of its own. offload_rivalry.py starts it, and checks it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import offload_counters as counters
from offload_model import Training, WithMoorage

# Past DeepSpeed's first step, which makes its state, and its second, which traces the model.
WARM_STEPS = 3
# Even, since our steps go each way in turn.
STEPS = 4


def times(job: Any, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    job.attach(folder, **settings)
    steps = [_timed_step(job) for _ in range(WARM_STEPS + STEPS)]
    return {"losses": [step["loss"] for step in steps], "steps": steps[WARM_STEPS:]}


def memory(job: Any, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Backward's passing tensors would hide the update's, so each phase has its own baseline."""
    for _ in range(WARM_STEPS):
        job.forward().backward()
        job.model.zero_grad()
    counters.reset_peak()
    job.forward().backward()
    backward_alone = counters.peak_bytes()
    counters.reset_peak()
    with_gradients = counters.peak_bytes()
    job.model.zero_grad()

    counters.reset_peak()
    job.attach(folder, **settings)
    extra = [counters.peak_bytes() - with_gradients]
    for _ in range(WARM_STEPS + STEPS):
        counters.reset_peak()
        job.backward(job.forward())
        extra.append(counters.peak_bytes() - backward_alone)
        counters.reset_peak()
        job.update()
        extra.append(counters.peak_bytes() - with_gradients)
    unmapped = counters.shared_bytes() + counters.page_cache_bytes(folder)
    return {"extra_bytes": max(extra) + unmapped}


def _timed_step(job: Training) -> dict[str, float]:
    read, written = counters.io_bytes("read_bytes", "write_bytes")
    began = time.perf_counter()
    loss = job.forward()
    job.backward(loss)
    update_began = time.perf_counter()
    job.update()
    ended = time.perf_counter()
    now_read, now_written = counters.io_bytes("read_bytes", "write_bytes")
    return {
        "loss": loss.item(),
        "step_s": ended - began,
        "update_s": ended - update_began,
        "read_bytes": now_read - read,
        "written_bytes": now_written - written,
    }


def main() -> None:
    task, folder, settings, report = sys.argv[1:]
    if rival := json.loads(settings):
        from offload_deepspeed import WithDeepSpeed
    job = WithDeepSpeed() if rival else WithMoorage()
    found = {"times": times, "memory": memory}[task](job, Path(folder), rival)
    found |= {
        "params": job.params,
        "state_bytes": job.state_bytes,
        "cache_bytes": job.cache_bytes,
        "page_cache_bytes": counters.page_cache_bytes(Path(folder)),
        "buffered_files": counters.buffered_files(Path(folder)),
    }
    Path(report).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
