"""The replay's speed, and what Moorage's victims save. docs/benchmarks.md has the method."""

import argparse
import gzip
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from moorage.policies.greedy import best_saves, greedy_plan
from moorage.policies.preemption import cheapest_plans
from moorage.policies.stock import Placed, Span, stock_victims
from moorage.simulation.readers import read_trace
from moorage.simulation.snapshots import Snapshot, snapshots

LOGS = Path(__file__).resolve().parents[2] / "shared" / "data" / "jobs"
THETA = LOGS / "theta_2022.swf"
RICC = LOGS / "RICC-2010-2.swf.gz"
INSTANTS = 1000
NODES = 1024
DEADLINE_S = 900
TIMINGS = 3


def run(*arguments: object) -> tuple[float, float]:
    """The seconds and the megabytes that a whole command takes, Python's start included."""
    command = [sys.executable, "-m", "moorage", *map(str, arguments), "--json"]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def losses(snapshot: Snapshot, submitted: Mapping[str, int]) -> dict[str, float]:
    """What each policy loses to free the nodes."""
    need = NODES - snapshot.idle
    savers, killed = snapshot.candidates(), snapshot.candidates(checkpoints=False)
    # The log does not say where jobs ran: they lie side by side, oldest first, then idle nodes.
    placed, first = [], 0
    for job in snapshot.jobs:
        placed.append(Placed(job.id, -job.age_s, [Span(job.nodes, first)]))
        first += job.nodes
    # Between equals, Slurm goes by the order of submission.
    placed.sort(key=lambda job: submitted[job.id])
    idle = [Span(snapshot.idle, first)] if snapshot.idle else []
    lost = {}
    for suffix, jobs in (("kill", killed), ("save", savers)):
        lost[f"moorage_{suffix}"] = cheapest_plans(jobs, need, DEADLINE_S)[-1].loss
        lost[f"greedy_{suffix}"] = greedy_plan(jobs, need, DEADLINE_S).loss
        for name, youngest_first in (("slurm", False), ("youngest", True)):
            victims = stock_victims(placed, idle, NODES, youngest_first)
            plan = best_saves([job for job in jobs if job.id in victims], DEADLINE_S)
            lost[f"{name}_{suffix}"] = plan.loss
    return lost


def savings(log: Path = THETA, seed: int = 0) -> dict[str, float]:
    lost: Counter[str] = Counter()
    trace = read_trace(log)
    submitted = {job: place for place, job in enumerate(trace.ids)}
    for snapshot in snapshots(trace, INSTANTS, seed):
        lost.update(losses(snapshot, submitted))

    def saved(ours: str, theirs: str) -> float:
        return 1 - lost[f"moorage_{ours}"] / lost[theirs] if lost[theirs] else math.nan

    return {
        "saved_kill_only": saved("kill", "slurm_kill"),
        "saved_with_checkpoints": saved("save", "slurm_kill"),
        "saved_kill_only_vs_youngest": saved("kill", "youngest_kill"),
        "saved_kill_only_vs_greedy": saved("kill", "greedy_kill"),
        "saved_vs_youngest": saved("save", "youngest_kill"),
        "saved_vs_youngest_checkpointed": saved("save", "youngest_save"),
        "saved_vs_slurm_checkpointed": saved("save", "slurm_save"),
        "saved_vs_greedy": saved("save", "greedy_save"),
    }


def figures(log: Path = THETA, seed: int = 0) -> dict[str, float]:
    # Of all the policies, Moorage takes longest.
    times_s = [run("simulate", log, "--policy=moorage")[0] for _ in range(TIMINGS)]
    return {"replay_s": statistics.median(times_s), **savings(log, seed)}


def scaling(log: Path = RICC) -> dict[str, float]:
    """Reading a quarter, a half and all of a long log, beyond what reading one job takes."""
    measured = {}
    with tempfile.TemporaryDirectory(prefix="moorage-bench-") as folder:
        part = Path(folder, "part.swf")

        def read_first(count: float) -> tuple[float, float]:
            # A line at a time, since a child's peak memory starts from its parent's.
            with gzip.open(log, "rt") as lines, part.open("w") as out:
                out.writelines(line for at, line in enumerate(lines) if at < count)
            runs = [run("trace", part) for _ in range(TIMINGS)]
            return min(seconds for seconds, _ in runs), min(size for _, size in runs)

        with gzip.open(log, "rt") as lines:
            total = sum(1 for _ in lines)
        base_s, base_mb = read_first(100)
        for name, share in (("quarter", 0.25), ("half", 0.5), ("all", 1)):
            seconds, size_mb = read_first(share * total)
            measured |= {f"read_{name}_s": seconds - base_s, f"read_{name}_mb": size_mb - base_mb}
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--log", type=Path, default=THETA, help="Theta's log of 2022, as SWF")
    parser.add_argument("--long-log", type=Path, default=RICC, help="RICC's log, as gzipped SWF")
    parser.add_argument("--seed", type=int, default=0, help="of the instants and checkpoints")
    options = parser.parse_args()
    for path in (options.log, options.long_log):
        if not path.exists():
            raise SystemExit(f"replay.py: {path}: no such file; see --help")
    measured = {**scaling(options.long_log), **figures(options.log, options.seed)}
    rounded = {name: round(value, 3) for name, value in measured.items()}
    lines = (f"{name:32}{value:g}" for name, value in rounded.items())
    print(json.dumps(rounded) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
