"""Memory tiers: Moorage against the kernel's own tiering and first touch, in fresh QEMU guests.

    python benchmarks/tiering.py --json [--runs 3] [--only CASE...] [--contenders NAME...]

Placement is measured. The emulator slows no tier, so run times are modelled from the placement.
Each run's own figures go to standard error as it ends.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.guest.machine import Guest, GuestError, can_boot, three_tiers
from tests.guest.node import Job, Line, Node

Figures = dict[str, float]

FAST_MB = 2048
MEMORIES = three_tiers(FAST_MB, 2 * FAST_MB, FAST_MB)
CASES = {"thp": "huge=1", "4k_noisy": "huge=0 noise=0.1", "thp_noisy": "huge=1 noise=0.1"}
# No target is about this one. Its hot pieces are far smaller than the blocks that Moorage moves.
FINE = {"4k_fine": "huge=0 noise=0.1 grain=64"}
PHASES = ("start", "moved")
# Shares are of the last SETTLED_S of a phase's first WINDOW_S.
CONVERGED, CAP_S, WINDOW_S, SETTLED_S = 0.8, 120, 60, 10
ADVISED = {
    "/sys/kernel/mm/numa/demotion_enabled": 1,
    "/proc/sys/kernel/numa_balancing": 2,
    # A tenth of the next tier's bandwidth, as sysctl/kernel.rst advises.
    "/proc/sys/kernel/numa_balancing_promote_rate_limit_MBps": 4096,
    # For a kswapd that sleeps too soon (sysctl/vm.rst). Without it promotions find no room.
    "/proc/sys/vm/watermark_scale_factor": 500,
}
SCAN = "/sys/kernel/debug/sched/numa_balancing/scan"
NO_BALANCING = {"/proc/sys/kernel/numa_balancing": 0}
SETTINGS: dict[str, dict[str, int]] = {
    "moorage": {},
    "kernel": ADVISED,
    # The quickest that a search of debugfs found for the first case: 16 times the scanning.
    "kernel_searched": ADVISED
    | {f"{SCAN}_size_mb": 1024, f"{SCAN}_period_min_ms": 250, f"{SCAN}_period_max_ms": 1000}
    | {"/sys/kernel/mm/lru_gen/enabled": 0},
    "first_touch": NO_BALANCING,
    # As on a node that has only DRAM. It takes part in `spill` alone.
    "swap": NO_BALANCING,
}


@contextmanager
def node_of(contender: str, swap_mb: int = 0) -> Iterator[Node]:
    with (
        tempfile.TemporaryDirectory(prefix="moorage-tiering-") as folder,
        Guest(Path(folder), MEMORIES, swap_mb=swap_mb, parallel=True) as guest,
    ):
        for path, value in SETTINGS[contender].items():
            guest.write(path, str(value))
        site = {"tiers": {"mode": "enforce", "set_weights": True}}
        yield (node := Node(guest, site, with_moorage=contender == "moorage"))
        if contender == "moorage" and "Traceback" in (said := node.log()):
            raise SystemExit(f"tiering.py: the node daemon or its placer has failed:\n{said}")


def start(node: Node, contender: str, kind: str, words: str, uid: int = 5001) -> Job:
    job: Job = node.workload(kind if contender == "moorage" else None, words, uid=uid).wait_ready()
    return job


def converged_at(lines: Sequence[Line]) -> float | None:
    """The first time at the share, from which its mean over 2 s is no less."""
    for index, line in enumerate(lines):
        if line.shares[0] >= CONVERGED and line.seconds + 2 <= lines[-1].seconds:
            after = [each for each in lines[index:] if each.seconds <= line.seconds + 2]
            if mean_shares(after)[0] >= CONVERGED:
                return float(line.seconds)
    return None


def mean_shares(lines: Sequence[Line]) -> list[float]:
    return [statistics.mean(line.shares[node] for line in lines) for node in range(len(MEMORIES))]


def last_s(lines: Sequence[Line], seconds: float) -> list[Line]:
    return [line for line in lines if line.seconds > lines[-1].seconds - seconds]


def per_s(lines: Sequence[Line]) -> float:
    return (lines[-1].accesses - lines[0].accesses) / max(
        lines[-1].seconds - lines[0].seconds, 0.25
    )


def modelled(lines: Sequence[Line], streams: bool) -> float:
    """The time of these accesses over that in DRAM alone: waits add up, and streams overlap."""
    pairs = list(zip(mean_shares(lines), MEMORIES, strict=True))
    if streams:
        return float(max(share / each.gb_per_s for share, each in pairs) * MEMORIES[0].gb_per_s)
    return float(sum(share * each.latency_ns for share, each in pairs) / MEMORIES[0].latency_ns)


def follow(job: Job, phase: int, until: Callable[[list[Line]], bool]) -> list[Line]:
    deadline = time.monotonic() + 3 * CAP_S
    while not until(lines := job.lines(phase)):
        if time.monotonic() > deadline:
            raise SystemExit(f"tiering.py: a job has stopped; its log ends:\n{job.log[-400:]}")
        time.sleep(0.5)
    return list(lines)


def spent(node: Node, contender: str) -> Figures:
    return {
        "migrated_mb": node.counters()["pgmigrate_success"] / 256,
        "cpu_s_outside_jobs": node.guest.cpu_s_outside_jobs(),
        "daemon_cpu_s": node.guest.cpu_s_of("node.n1") if contender == "moorage" else 0,
    }


def contest(words: str, contender: str, seed: int) -> Figures:
    """Migrations and CPU time are counted from the job's submission to the end of each window."""
    window_s, cap_s = (3, 3) if contender == "first_touch" else (WINDOW_S, CAP_S)
    figures: Figures = defaultdict(float)
    with node_of(contender) as node:
        stream = start(node, contender, "bandwidth", f"{FAST_MB // 2} stream=1 huge=1", 5002)
        before = spent(node, contender)
        job = start(node, contender, "latency", f"{2 * FAST_MB} hot=0.2 seed={seed} {words}")
        for phase, name in enumerate(PHASES):
            if phase:
                before = spent(node, contender)
                job.move_hot_part()
            lines = follow(job, phase, lambda lines: lines[-1].seconds >= window_s)
            settled, streamed = last_s(lines, SETTLED_S), last_s(stream.lines(), SETTLED_S)
            for key, now in spent(node, contender).items():
                figures[key] += now - before[key]
            figures[f"fast_share_{name}"] = mean_shares(settled)[0]
            figures["longest_pause_s"] = max(
                figures["longest_pause_s"], *(x.pause_s for x in lines)
            )
            figures["accesses_per_s"] += per_s(settled) / len(PHASES)
            figures["stream_fast_share"] += mean_shares(streamed)[0] / len(PHASES)
            figures["stream_modelled_time"] += modelled(streamed, streams=True) / len(PHASES)
            figures["stream_accesses_per_s"] += per_s(streamed) / len(PHASES)
            lines = follow(
                job, phase, lambda x: x[-1].seconds >= cap_s or converged_at(x) is not None
            )
            at_s = converged_at(lines)
            figures[f"converge_s_{name}"] = CAP_S if at_s is None else min(CAP_S, max(at_s, 0.25))
    return figures


def spill(contender: str, seed: int) -> Figures:
    """The runs take turns at huge pages, small ones and the kernel's default."""
    words = ("huge=1", "huge=0", "")[seed % 3] + " bind=0" * (contender == "swap")
    with node_of(contender, swap_mb=3 * FAST_MB) as node:
        before = node.counters()
        job = start(node, contender, "latency", f"{3 * FAST_MB} hot=0.2 noise=0.1 {words}")
        follow(job, 0, lambda lines: lines[-1].seconds >= WINDOW_S * 2 / 3)
        return {"swapped_bytes": (node.counters()["pswpout"] - before["pswpout"]) * 4096}


def mix(contender: str, seed: int) -> Figures:
    """Four users arrive, the least sensitive first. The short job comes to a full node."""
    jobs = {
        "capacity": f"{FAST_MB * 3 // 4} stream=1",
        "bandwidth": f"{FAST_MB // 2} stream=1",
        "latency": f"{FAST_MB} hot=0.2 noise=0.1 seed={seed}",
    }
    with node_of(contender) as node:
        running = {
            kind: start(node, contender, kind, f"{words} huge=1", uid)
            for uid, (kind, words) in enumerate(jobs.items(), 5001)
        }
        follow(running["latency"], 0, lambda lines: lines[-1].seconds >= WINDOW_S / 2)
        running["short"] = start(node, contender, "short", f"{FAST_MB // 16} huge=1", 5004)
        follow(running["short"], 0, lambda lines: lines[-1].seconds >= SETTLED_S)
        return {
            f"modelled_time_{kind}": modelled(job.lines(), "stream" in jobs.get(kind, ""))
            for kind, job in running.items()
        }


TRIALS: dict[str, Callable[[str, int], Figures]] = {
    **{case: partial(contest, words) for case, words in (CASES | FINE).items()},
    "spill": spill,
    "mix": mix,
}


def run(case: str, contender: str, seed: int, retries: int = 2) -> Figures:
    """Again, if the emulator has crashed the kernel."""
    try:
        figures = TRIALS[case](contender, seed)
    except GuestError as error:
        if "Oops: int3" not in str(error) or not retries:
            raise
        print(f"tiering.py: the guest crashed in {case}; starting it again", file=sys.stderr)
        return run(case, contender, seed, retries - 1)
    print(json.dumps([case, contender, seed, figures]), file=sys.stderr, flush=True)
    return figures


def targets(means: dict[str, dict[str, Figures]], rival: str) -> Figures:
    """The speed-up is of the worst case and phase; migrations are of all cases together."""
    cases = {c: (m["moorage"], m[rival]) for c, m in means.items() if c in CASES and rival in m}
    if not (pairs := cases.values()):
        return {}
    keys = [f"converge_s_{phase}" for phase in PHASES]
    ours_mb, theirs_mb = (sum(pair[side]["migrated_mb"] for pair in pairs) for side in (0, 1))
    return {
        f"converge_speedup_vs_{rival}": min(b[key] / a[key] for a, b in pairs for key in keys),
        f"migrations_vs_{rival}": ours_mb / theirs_mb,
        **{
            f"migrations_vs_{rival}_{case}": ours["migrated_mb"] / theirs["migrated_mb"]
            for case, (ours, theirs) in cases.items()
        },
    }


def summarise(runs: dict[tuple[str, str], list[Figures]]) -> dict[str, object]:
    means: dict[str, dict[str, Figures]] = defaultdict(dict)
    for (case, contender), each in runs.items():
        means[case][contender] = {k: round(statistics.mean(r[k] for r in each), 4) for k in each[0]}
    figures: Figures = {}
    for (case, contender), each in runs.items():
        suffix = "" if contender == "moorage" else f"_{contender}"
        if case in CASES | FINE:
            shares = (means[case][contender][f"fast_share_{phase}"] for phase in PHASES)
            figures[f"fast_share_{case}{suffix}"] = min(shares)
        elif case == "spill":
            figures[f"swapped_bytes{suffix}"] = max(run["swapped_bytes"] for run in each)
    if all("moorage" in each for each in means.values()):
        figures |= targets(means, "kernel") | targets(means, "kernel_searched")
    return {**{name: round(value, 4) for name, value in figures.items()}, "means": means}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(TRIALS), default=list(TRIALS))
    parser.add_argument("--contenders", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    options = parser.parse_args()
    if not can_boot():
        raise SystemExit(
            "tiering.py: needs QEMU and a kernel for it; run `make test-setup` as root"
        )
    runs = defaultdict(list)
    for seed in range(options.runs):
        for case in options.only:
            for contender in options.contenders:
                if contender != "swap" or case == "spill":
                    runs[case, contender].append(run(case, contender, seed))
    print(json.dumps(summarise(runs), indent=None if options.json else 2))


if __name__ == "__main__":
    main()
