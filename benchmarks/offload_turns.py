"""The step of several optimizers on the same paths, with turns and without. Needs FUSE, as root."""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from throttled import throttled

from moorage.offload import OffloadedAdamW
from moorage.offload.turns import SWITCH_VARIABLE

BYTES_PER_S = 400e6, 200e6
LATENCY_S = 0.0005
PARAMETERS = 32_000_000
STEPS = 3
# The first step reads nothing, and the second finds the paths' rates.
WARM_UP_STEPS = 2


def step_s(paths: list[Path], takes_turns: bool, barrier: threading.Barrier) -> float:
    """The ranks step together, as under DDP."""
    # The throttled folders stand for local disks, though FUSE serves them.
    os.environ[SWITCH_VARIABLE] = "all" if takes_turns else "off"
    torch.set_num_threads(1)
    weights = torch.nn.Parameter(torch.zeros(PARAMETERS, dtype=torch.bfloat16))
    weights.grad = torch.ones_like(weights)
    times_s = []
    optimizer = OffloadedAdamW([weights], paths=paths)
    for _ in range(WARM_UP_STEPS + STEPS):
        barrier.wait()
        began = time.perf_counter()
        optimizer.step()
        barrier.wait()
        times_s.append(time.perf_counter() - began)
    optimizer.close()
    return statistics.median(times_s[WARM_UP_STEPS:])


def run(paths: list[Path], ranks: int, takes_turns: bool) -> float:
    context = multiprocessing.get_context("fork")
    with context.Manager() as shared, ProcessPoolExecutor(ranks, context) as pool:
        barrier = shared.Barrier(ranks, timeout=120)
        steps = [pool.submit(step_s, paths, takes_turns, barrier) for _ in range(ranks)]
        return max(step.result() for step in steps)


@contextlib.contextmanager
def node_daemon(folder: Path) -> Iterator[None]:
    # Bound and not listening, so that the daemon finds no planner, and nobody else's.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (folder / "moorage.toml").write_text(
            f'[cluster]\nslurm_user = "{os.getuid()}"\nslurmd_user = "{os.getuid()}"\n'
            f'[planner]\nhost = "127.0.0.1"\nport = {closed.getsockname()[1]}\n'
            f'[node]\nrun_dir = "{folder}/run"\n[containers]\ncache_dir = "{folder}/images"\n'
            '[offload]\nmode = "enforce"\n'
        )
        os.environ["MOORAGE_CONFIG"] = str(folder / "moorage.toml")
        os.environ |= {"MOORAGE_SOCKET": f"{folder}/run/node.sock", "SLURM_JOB_ID": "1"}
        argv = [sys.executable, "-m", "moorage", "daemon", "node"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
            try:
                # Its first audit line.
                if not daemon.stdout.readline():
                    raise RuntimeError("the node daemon did not start")
                yield
            finally:
                daemon.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--dir", help="a folder on the disk to measure")
    parser.add_argument("--node-daemon", action="store_true", help="have one keep the queue")
    options = parser.parse_args()
    os.environ.pop("SLURM_JOB_ID", None)
    figures = {}
    with contextlib.ExitStack() as stack:

        def folder() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.dir)))

        slow = [stack.enter_context(throttled(folder(), rate, LATENCY_S)) for rate in BYTES_PER_S]
        if options.node_daemon:
            stack.enter_context(node_daemon(folder()))
        cases = {"disk": [folder()], "throttled": slow[:1], "two_throttled": slow}
        for name, paths in cases.items():
            for ranks in (2, 4):
                figures[f"{name}_{ranks}"] = {
                    "without_turns_s": run(paths, ranks, takes_turns=False),
                    "with_turns_s": run(paths, ranks, takes_turns=True),
                }
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
