"""What `with moorage.gpu.lease():` adds to a real 50 ms training step that nobody contends.

A job on real Slurm trains on the CPU, beside the real node daemon and the tests' stand-in NVML.
colocation.py reports the figures.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEP_S = 0.05
PAIRS = 300


def measure() -> dict[str, float]:
    sys.path.insert(0, str(ROOT))
    from moorage.sandbox.cluster import Sandbox
    from tests.gpus import stand_in

    with tempfile.TemporaryDirectory(prefix="moorage-", dir="/tmp") as name:
        folder = Path(name)
        (folder / "built").mkdir()
        stand_in.build(folder / "built")
        gpus = stand_in.Gpus(folder / "gpus", folder / "built", [[stand_in.MODEL]])
        os.environ.update(gpus.environment)
        sandbox = Sandbox.up(folder / "box", 1, **gpus.options({"pairing": {"mode": "enforce"}}))
        try:
            argv = ["srun", "--quiet", "--gpu-mem=1G", sys.executable, __file__]
            done = subprocess.run(argv, env=sandbox.environment(), capture_output=True, text=True)
        finally:
            sandbox.down()
    # Only a job whose leases the daemon has served is told this.
    if done.returncode != 0 or "for leases" not in done.stderr:
        raise SystemExit(f"the job did not lease:\n{done.stderr}")
    return dict(json.loads(done.stdout))


def _timed(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _job() -> dict[str, float]:
    sys.path.insert(0, os.environ["STAND_IN_GPUS"])
    import stand_in
    import torch

    import moorage

    stand_in.appear()("rss")
    torch.set_num_threads(1)
    layers = (part for _ in range(4) for part in (torch.nn.Linear(256, 256), torch.nn.GELU()))
    model = torch.nn.Sequential(*layers)
    optimizer, rows = torch.optim.AdamW(model.parameters()), 1024
    inside_s: list[float] = []

    def step() -> None:
        model(torch.rand(rows, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def leased() -> None:
        with moorage.gpu.lease():
            inside_s.append(_timed(step))

    for _ in range(3):
        rows = round(rows * STEP_S / statistics.median(_timed(step) for _ in range(7)))
    first_s = sum(_timed(leased) for _ in range(4)) - sum(inside_s)
    inside_s.clear()
    others_s = time.process_time() - time.thread_time()
    pairs = []
    for turn in range(PAIRS):
        order = (step, leased) if turn % 2 else (leased, step)
        took_s = {work: _timed(work) for work in order}
        pairs.append((took_s[leased], took_s[step]))
    others_s = time.process_time() - time.thread_time() - others_s
    around_s = sum(with_s for with_s, _ in pairs) - sum(inside_s)
    ratios = [with_s / without_s - 1 for with_s, without_s in pairs]
    return {
        "lease_overhead": (around_s + others_s) / sum(inside_s),
        "lease_step_s": statistics.median(inside_s),
        "lease_first_steps_s": first_s,
        "lease_paired_overhead": statistics.mean(ratios),
        "lease_paired_error": 1.96 * statistics.stdev(ratios) / PAIRS**0.5,
    }


if __name__ == "__main__":
    print(json.dumps(_job() if "SLURM_JOB_ID" in os.environ else measure()))
