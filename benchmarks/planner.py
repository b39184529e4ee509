"""The planner's whole curve against HiGHS on one deadline. docs/benchmarks.md has the method."""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import replay
import shared_nodes

from moorage.policies.preemption import Candidate, cheapest_plans
from moorage.simulation.costs import CheckpointCosts
from moorage.simulation.readers import read_trace
from moorage.simulation.snapshots import RunningJob, snapshots

DEADLINE_S = 900
THETA_NEED = 1024
THETA_SNAPSHOTS = 60
LARGE_NEED = 2048
LARGE_JOBS = 10_000
# Sizes, and how common each is: a machine of small jobs, one with a tail of wide jobs, and between.
LARGE_MIXES = {
    "small": ((1, 2, 4, 8), (8, 4, 2, 1)),
    "mixed": ((1, 2, 4, 8, 16, 32, 64), (32, 16, 8, 4, 2, 1, 1)),
    "wide": (tuple(2**power for power in range(10)), tuple(0.6**power for power in range(10))),
}
DAY_S = 86400


@contextmanager
def quiet_stdout() -> Iterator[None]:
    """HiGHS prints some lines whatever its options."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def columns(jobs: Sequence[Candidate], need: int, deadline_s: int) -> np.ndarray:
    """Job, nodes, seconds and loss of each choice that a good modeller would leave in."""
    fitting = [
        (number, min(job.nodes, need), seconds, loss)
        for number, job in enumerate(jobs)
        for seconds, loss in [(0, job.kill_loss), *((o.seconds, o.loss) for o in job.options)]
        if seconds == 0 or (seconds <= deadline_s and loss < job.kill_loss)
    ]
    table = np.array(sorted(fitting, key=lambda row: (row[3], row[2], -row[1]))).T.copy()
    job, nodes, seconds, _ = table
    sizes = np.array([min(each.nodes, need) for each in jobs])

    def is_needed(at: int) -> bool:
        """Not if no-smaller, no-slower, no-dearer choices of other jobs hold enough nodes."""
        rivals = np.zeros(len(jobs), dtype=bool)
        rivals[job[:at][(nodes[:at] >= nodes[at]) & (seconds[:at] <= seconds[at])]] = True
        rivals[job[at]] = False
        return bool(sizes @ rivals < need)

    return table[:, [is_needed(at) for at in range(len(job))]]


def highs(jobs: Sequence[Candidate], need: int, deadline_s: int) -> tuple[float, int]:
    """Its time under the better of two settings, not counting the model's making, and its loss."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import csc_array, vstack

    job, nodes, seconds, loss = columns(jobs, need, deadline_s)
    once = csc_array((np.ones(len(job)), (job, np.arange(len(job))))).tocsr()
    once = once[np.bincount(job) > 1]
    rules = LinearConstraint(
        vstack([csc_array(np.array([-nodes, seconds])), once], format="csc"),
        ub=np.array([-need, deadline_s, *[1] * once.shape[0]]),
    )
    runs = []
    for presolve in (False, True):
        # The second setting need not run for longer than the first did.
        limit = {"time_limit": runs[0][0]} if runs else {}
        options = {"mip_rel_gap": 0, "presolve": presolve, **limit}
        started = time.perf_counter()
        result = milp(loss, integrality=1, bounds=Bounds(0, 1), constraints=rules, options=options)
        if result.status == 0:
            runs.append((time.perf_counter() - started, int(loss @ result.x.round())))
    return min(runs)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(jobs: Sequence[Candidate], need: int, also_s: int, repeats: int) -> tuple[float, float]:
    """Our time and HiGHS's. They must agree at the deadline, and at `also_s`."""
    plans = cheapest_plans(jobs, need, DEADLINE_S)
    ours_s = min(timed(lambda: cheapest_plans(jobs, need, DEADLINE_S)) for _ in range(repeats))
    peer_s, loss = min(highs(jobs, need, DEADLINE_S) for _ in range(repeats))
    optima = {DEADLINE_S: loss}
    if also_s not in optima:
        optima[also_s] = highs(jobs, need, also_s)[1]
    for deadline_s, optimum in optima.items():
        ours = min(plan.loss for plan in plans if plan.seconds <= deadline_s)
        if ours != optimum:
            raise SystemExit(f"planner.py: in {deadline_s} s we lose {ours}, and HiGHS {optimum}")
    return ours_s, peer_s


def theta_figures(log: Path) -> dict[str, float]:
    busy = (
        each.candidates()
        for each in snapshots(read_trace(log), 100_000)
        if len(each.jobs) >= 20 and sum(job.nodes for job in each.jobs) >= THETA_NEED
    )
    others_s = np.random.default_rng(0).integers(DEADLINE_S, size=THETA_SNAPSHOTS).tolist()
    # The idle nodes are not counted, so that every snapshot needs victims for all 1,024.
    times = [compare(jobs, THETA_NEED, s, 3) for s, jobs in zip(others_s, busy, strict=False)]
    ours_s, peer_s = (statistics.median(column) for column in zip(*times, strict=True))
    return {
        "theta_speedup_vs_highs": statistics.median(peer / ours for ours, peer in times),
        "theta_worst_speedup": min(peer / ours for ours, peer in times),
        "theta_ms": ours_s * 1000,
        "theta_highs_ms": peer_s * 1000,
        "theta_snapshots": len(times),
    }


def large_jobs(mix: str, seed: int) -> list[Candidate]:
    rng = np.random.default_rng(seed)
    sizes, weights = LARGE_MIXES[mix]
    nodes = rng.choice(sizes, LARGE_JOBS, p=np.array(weights) / sum(weights))
    columns = nodes, rng.integers(1, DAY_S, LARGE_JOBS), CheckpointCosts().write_s(nodes, seed)
    rows = np.array(columns, dtype=np.int64).T.tolist()
    return [RunningJob(str(number), *row).candidate() for number, row in enumerate(rows)]


def peak_mb(seed: int) -> float:
    """Of a process that does nothing else."""
    for mix in LARGE_MIXES:
        cheapest_plans(large_jobs(mix, seed), LARGE_NEED, DEADLINE_S)
    # getrusage would count the parent's peak too.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def large_figures(seed: int) -> dict[str, float]:
    figures = {}
    for mix in LARGE_MIXES:
        ours_s, peer_s = compare(large_jobs(mix, seed), LARGE_NEED, DEADLINE_S, 1)
        figures |= {f"large_{mix}_s": ours_s, f"large_{mix}_highs_s": peer_s}
    worst = max(figures[f"large_{m}_s"] / figures[f"large_{m}_highs_s"] for m in LARGE_MIXES)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        memory_mb = pool.submit(peak_mb, seed).result()
    return {"large_vs_highs": worst, "large_peak_mb": memory_mb, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--only", choices=("theta", "large", "shared", "replay"), help="one part")
    parser.add_argument(
        "--log", type=Path, default=replay.THETA, help="Theta's log of 2022, as SWF"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the made-up problems")
    options = parser.parse_args()
    if options.only not in ("large", "shared") and not options.log.exists():
        raise SystemExit(f"planner.py: {options.log}: no such file; name Theta's log with --log")
    parts: dict[str, Callable[[], dict[str, float]]] = {
        "theta": lambda: theta_figures(options.log),
        "large": lambda: large_figures(options.seed),
        "shared": lambda: shared_nodes.figures(options.seed),
        "replay": lambda: replay.figures(options.log),
    }
    figures: dict[str, float] = {}
    with quiet_stdout():
        for name, measure in parts.items():
            if options.only in (None, name):
                figures |= {key: round(value, 3) for key, value in measure().items()}
    lines = (f"{name:32}{value:g}" for name, value in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
