"""Memory tiers: Moorage against the kernel's own tiering and first touch, in fresh QEMU guests.

    python benchmarks/tiering.py --json [--runs 3] [--only CASE...]

Placement is measured. The emulator slows no tier, so run times are modelled from the placement.
"""

import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.guest.machine import Guest, three_tiers
from tests.guest.node import Job, Line, Node

FAST_MB = 2048
MEMORIES = three_tiers(FAST_MB, 2 * FAST_MB, FAST_MB)
CASES = {"thp": "huge=1", "4k_noisy": "huge=0 noise=0.1", "thp_noisy": "huge=1 noise=0.1"}
CONVERGED, CAP_S, SETTLED_S = 0.8, 120, 10
KERNEL = {
    "/sys/kernel/mm/numa/demotion_enabled": 1,
    "/proc/sys/kernel/numa_balancing": 2,
    # A tenth of the slow tier's bandwidth, as sysctl/kernel.rst advises.
    "/proc/sys/kernel/numa_balancing_promote_rate_limit_MBps": 4096,
}
SETTINGS: dict[str, dict[str, int]] = {
    "moorage": {},
    "kernel": KERNEL,
    "first_touch": {"/proc/sys/kernel/numa_balancing": 0},
}


@dataclass
class Run:
    # One of each for the start, and one for after the hot part has moved.
    fast_share: list[float]
    converge_s: list[float]
    migrated_mb: float
    accesses_per_s: float
    longest_pause_s: float
    stream_shares: list[float]
    stream_accesses_per_s: float
    cpu_s: float
    seconds: float


@contextmanager
def node_of(contender: str, swap_mb: int = 0) -> Iterator[Node]:
    with (
        tempfile.TemporaryDirectory(prefix="moorage-tiering-") as folder,
        Guest(Path(folder), MEMORIES, swap_mb=swap_mb, parallel=True) as guest,
    ):
        for path, value in SETTINGS[contender].items():
            guest.write(path, str(value))
        site = {
            "tiers": {"mode": "enforce" if contender == "moorage" else "off", "set_weights": True}
        }
        yield Node(guest, site)


def converged_at(lines: list[Line]) -> float | None:
    return next((line.seconds for line in lines if line.shares[0] >= CONVERGED), None)


def rate(lines: list[Line]) -> float:
    return (lines[-1].accesses - lines[0].accesses) / (lines[-1].seconds - lines[0].seconds)


def follow(job: Job, phase: int, phase_s: float) -> list[Line]:
    """For `phase_s`, and on until it has converged and settled, or the cap."""
    while True:
        time.sleep(1)
        lines = job.lines(phase)
        reached_s = converged_at(lines)
        until_s = CAP_S if reached_s is None else max(phase_s, reached_s + 2 * SETTLED_S)
        if lines[-1].seconds >= min(until_s, CAP_S):
            return lines


def contest(contender: str, words: str, seed: int, phase_s: float) -> Run:
    with node_of(contender) as node:
        before, cpu_s, began = node.counters(), node.guest.daemon_cpu_s(), time.monotonic()
        stream = node.workload(
            "bandwidth", f"{FAST_MB // 2} stream=1 huge=1", uid=5002
        ).wait_ready()
        job = node.workload("latency", f"{2 * FAST_MB} hot=0.2 seed={seed} {words}").wait_ready()
        phases = [follow(job, 0, phase_s)]
        job.move_hot_part()
        phases.append(follow(job, 1, phase_s))
        ends = [
            [line for line in each if line.seconds > each[-1].seconds - SETTLED_S]
            for each in phases
        ]
        streamed = stream.lines()[-4 * SETTLED_S :]
        return Run(
            fast_share=[statistics.mean(line.shares[0] for line in each) for each in ends],
            converge_s=[
                min(CAP_S, math.inf if (at := converged_at(each)) is None else at)
                for each in phases
            ],
            migrated_mb=(node.counters()["pgmigrate_success"] - before["pgmigrate_success"]) / 256,
            accesses_per_s=rate(ends[1]),
            longest_pause_s=max(line.pause_s for each in phases for line in each),
            stream_shares=[stream.share(each, len(streamed)) for each in range(3)],
            stream_accesses_per_s=rate(streamed),
            cpu_s=node.guest.daemon_cpu_s() - cpu_s,
            seconds=time.monotonic() - began,
        )
