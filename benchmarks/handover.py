"""How long a hand-over takes on real Slurm, beside Slurm's own preemption.

Each round fills four nodes with two checkpointing jobs, queues jobs that want their nodes, waits
until the planner is idle, and submits an urgent job for two nodes. docs/benchmarks.md has the rest.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from moorage.sandbox.cluster import Sandbox
from moorage.slurm.commands import Commands

VICTIM = """
import time, numpy, moorage
state = {"weights": numpy.ones(4 << 20)}
with moorage.Checkpointer(".") as ckpt:
    ckpt.save(0, state).wait("durable")
    print("ready", flush=True)
    for step in range(1, 10**9):
        time.sleep(0.05)
        ckpt.tick(step, state)
"""
# Slurm's default intervals, which are slow, with a backfill pass every second to compete against.
MOORAGE = {"SchedulerParameters": "bf_interval=1"}
# The peer gets every setting that makes it quicker.
STOCK = {
    "SchedulerParameters": "bf_interval=1,sched_interval=1,batch_sched_delay=0",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "PartitionName=urgent": "Nodes=ALL PriorityTier=2 OverSubscribe=EXCLUSIVE PreemptMode=OFF",
}
# Longer than any pause of a planner that has something to watch.
QUIET_S = 3.5
IDLE_WINDOW_S = 60


@dataclass(frozen=True)
class Round:
    start_s: float
    save_s: float
    won: bool


def wait_for(condition: Callable[[], object]) -> None:
    give_up = time.monotonic() + 120
    while not condition():
        if time.monotonic() > give_up:
            raise SystemExit("handover.py: the cluster has stalled")
        time.sleep(0.05)


class Bench:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.run = Commands(sandbox.environment()).run

    def submit(self, folder: Path, command: str, *flags: str) -> str:
        folder.mkdir(parents=True)
        options = ["--parsable", f"--chdir={folder}", "--output=log", f"--wrap={command}"]
        return self.run("sbatch", *options, *flags).strip()

    def queries(self) -> int:
        """Requests that slurmctld has served, by its own count, less those for this count."""
        counts = re.findall(r"^\s*(REQUEST_\w+)\s+\(\s*\d+\) count:(\d+)", self.run("sdiag"), re.M)
        return sum(int(count) for kind, count in counts if kind != "REQUEST_STATS_INFO")

    def await_idle_planner(self) -> None:
        def quiet() -> bool:
            before = self.queries()
            time.sleep(QUIET_S)
            return self.queries() == before

        wait_for(quiet)

    def fill(self, folder: Path) -> None:
        flags = ["--ckpt-dir=."] if self.sandbox.layout.with_moorage else []
        logs = [folder / name / "log" for name in ("victim-a", "victim-b")]
        for log in logs:
            self.submit(log.parent, f"exec python -c '{VICTIM}'", "-N2", "-t60", *flags)
        wait_for(lambda: all(log.exists() and "ready" in log.read_text() for log in logs))
        first = self.submit(folder / "rival-first", "sleep 600", "-N2", "-t60")
        self.run("scontrol", "update", f"JobId={first}", "Priority=4294901759")
        for number in range(4):
            self.submit(folder / f"rival-{number}", "sleep 600", "-N1", "-t1")

    def empty(self) -> None:
        self.run("scancel", *self.run("squeue", "-h", "-o%i").split())
        wait_for(lambda: not self.run("squeue", "-h"))

    def hand_over(self, folder: Path, pause_s: float) -> Round:
        self.fill(folder)
        if self.sandbox.layout.with_moorage:
            self.await_idle_planner()
        # So that the submission falls anywhere in the schedulers' cycles.
        time.sleep(pause_s)
        flag = "--urgent=1m" if self.sandbox.layout.with_moorage else "--partition=urgent"
        log = folder / "urgent" / "log"
        submitted_at = time.time()
        self.submit(log.parent, "date +%s.%N; sleep 600", "-N2", "-t10", flag)
        wait_for(lambda: log.exists() and log.read_text().endswith("\n"))
        start_s = float(log.read_text().split()[0]) - submitted_at
        won = not list(folder.glob("rival-*/log"))
        # From the call to save until the commit's rename; a victim's first save was periodic.
        saves_s = [
            path.stat().st_ctime - json.loads((path / "manifest.json").read_bytes())["captured_at"]
            for path in folder.glob("victim-*/checkpoint-*-000002")
        ]
        if self.sandbox.layout.with_moorage and len(saves_s) != 1:
            raise SystemExit(f"handover.py: {len(saves_s)} victims saved, not one")
        self.empty()
        return Round(start_s, sum(saves_s), won)

    def idle_queries_per_min(self, folder: Path) -> float:
        self.fill(folder)
        self.await_idle_planner()
        before = self.queries()
        time.sleep(IDLE_WINDOW_S)
        return (self.queries() - before) * 60 / IDLE_WINDOW_S


def measure(rounds: int, root: Path) -> dict[str, float]:
    pauses = random.Random(0)
    ours: list[Round] = []
    stock: list[Round] = []
    sandboxes: list[Sandbox] = []
    try:
        sandboxes.append(Sandbox.up(root / "moorage", 4, slurm_conf=MOORAGE))
        sandboxes.append(Sandbox.up(root / "stock", 4, slurm_conf=STOCK, with_moorage=False))
        bench, peer = map(Bench, sandboxes)
        for number in range(rounds):
            ours.append(bench.hand_over(root / f"moorage-{number}", pauses.random()))
            stock.append(peer.hand_over(root / f"stock-{number}", pauses.random()))
        idle = bench.idle_queries_per_min(root / "idle")
    finally:
        for sandbox in sandboxes:
            sandbox.down()
    overheads_s = [each.start_s - each.save_s for each in ours]
    stock_s = statistics.median(each.start_s for each in stock)
    return {
        "overhead_s": statistics.median(overheads_s),
        "overhead_max_s": max(overheads_s),
        "save_s": statistics.median(each.save_s for each in ours),
        "stock_s": stock_s,
        "overhead_vs_stock": statistics.median(overheads_s) / stock_s,
        "won": sum(each.won for each in ours),
        "stock_won": sum(each.won for each in stock),
        "handovers": rounds,
        "idle_queries_per_min": idle,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="moorage-bench-") as root:
        figures = {name: round(x, 3) for name, x in measure(options.rounds, Path(root)).items()}
    lines = (f"{name:22}{value:g}" for name, value in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
