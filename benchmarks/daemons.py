"""What the plugins and daemons cost, and whether a planner of a large cluster is still on time.

overhead  flagless jobs, by turns on a cluster with Moorage and on one without
idle      a node daemon's CPU time and memory while nothing happens
scale     hand-overs among simulated node daemons and a long queue, also as they all reconnect
cutoff    the same with a victim that neither saves nor heeds SIGTERM, so that no margin is spare

docs/benchmarks.md has the method.
"""

import argparse
import contextlib
import json
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from moorage import config
from moorage.sandbox.cluster import Sandbox
from moorage.slurm.commands import Commands
from moorage.slurm.values import node_names

HERE = Path(__file__).parent
Figures = dict[str, float]

VICTIM = """
import os, signal, time, numpy, moorage
state = {"weights": numpy.ones(4 << 20)}
with moorage.Checkpointer(".") as ckpt:
    ckpt.save(0, state).wait("durable")
    print("ready", flush=True)
    for step in range(1, 10**9):
        if os.path.exists("deaf"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(3600)
        time.sleep(0.05)
        ckpt.tick(step, state)
"""
WARM_UP = 3
DEADLINE_S = 30
REAL_NODES = 3
NODES_PER_SIMULATED_JOB = 4


def wait_for(condition: Callable[[], object], what: str, pause_s: float = 0.05) -> None:
    give_up = time.monotonic() + 120
    while not condition():
        if time.monotonic() > give_up:
            raise SystemExit(f"daemons.py: waited in vain for {what}")
        time.sleep(pause_s)


class Bench:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.run = Commands(sandbox.environment()).run

    def submit(self, folder: Path, command: str, *flags: str) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        options = ["--parsable", f"--chdir={folder}", "--output=log", f"--wrap={command}"]
        return self.run("sbatch", *options, *flags).strip()

    def victims(self, folders: list[Path]) -> None:
        for folder in folders:
            self.submit(folder, f"exec python -c '{VICTIM}'", "-t60", "--ckpt-dir=.")
        wait_for(lambda: all("ready" in log_of(each) for each in folders), "checkpointing jobs")

    def log(self, daemon: str) -> str:
        return (self.sandbox.folder / "log" / f"{daemon}.log").read_text()


def log_of(folder: Path) -> str:
    return (folder / "log").read_text() if (folder / "log").exists() else ""


@contextlib.contextmanager
def bench(folder: Path, nodes: int, **options: Any) -> Iterator[Bench]:
    sandbox = Sandbox.up(folder, nodes, **options)
    try:
        yield Bench(sandbox)
    finally:
        # Quicker than cancelling a long queue.
        sandbox.kill("slurmctld")
        sandbox.down()


def srun_s(cluster: Bench) -> float:
    """Slurm allocates an idle node within the request, so no scheduler's pass is waited for."""
    started = time.perf_counter()
    cluster.run("srun", "--quiet", "true")
    taken_s = time.perf_counter() - started
    wait_for(lambda: not cluster.run("squeue", "-h"), "the job to go", 0.005)
    return taken_s


def sbatch_s(cluster: Bench, folder: Path) -> float:
    """The call, and from its allocation to its end by slurmctld's log.

    Between the two lies only the wait for the scheduler's next pass, which would hide the rest.
    """
    started = time.perf_counter()
    job = cluster.submit(folder, "true")
    call_s = time.perf_counter() - started

    def moment(event: str) -> float | None:
        found = re.search(rf"^\[(\S+)\] {event}", cluster.log("slurmctld")[-4000:], re.M)
        return datetime.fromisoformat(found[1]).timestamp() if found else None

    done = f"_job_complete: JobId={job} done"
    wait_for(lambda: moment(done), f"job {job}")
    allocated = moment(rf"sched(/backfill)?: (Allocate|_start_job: Started) JobId={job} ")
    ended = moment(done)
    assert allocated and ended
    return call_s + ended - allocated


def ratio(pairs: list[tuple[float, float]]) -> float:
    return statistics.median(ours / plain for ours, plain in pairs)


def margin(pairs: list[tuple[float, float]]) -> float:
    """Half the width of the ratio's 95% interval, by the bootstrap."""
    draws = random.Random(0)
    ratios = sorted(ratio(draws.choices(pairs, k=len(pairs))) for _ in range(1000))
    return (ratios[974] - ratios[25]) / 2


def overhead(root: Path, options: argparse.Namespace) -> Figures:
    conf = {"SchedulerParameters": "sched_interval=1,batch_sched_delay=0,sched_min_interval=0"}
    timers = {"srun": srun_s, "sbatch": lambda cluster: sbatch_s(cluster, root / "jobs")}
    figures, turns = {}, random.Random(0)
    with (
        bench(root / "with", 1, slurm_conf=conf) as ours,
        bench(root / "none", 1, slurm_conf=conf, with_moorage=False) as plain,
    ):
        for name, timer in timers.items():
            pairs = []
            for _ in range(WARM_UP + options.jobs):
                taken_s = {each: timer(each) for each in turns.sample([ours, plain], 2)}
                pairs.append((taken_s[ours], taken_s[plain]))
            del pairs[:WARM_UP]
            figures |= {
                f"{name}_overhead": ratio(pairs),
                f"{name}_overhead_margin": margin(pairs),
                f"{name}_plain_ms": 1000 * statistics.median(plain_s for _, plain_s in pairs),
            }
    return {"plain_job_overhead": max(figures[f"{name}_overhead"] for name in timers), **figures}


def cpu_s(pid: int) -> float:
    """From the process's own clock, since /proc/PID/stat counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def idle(root: Path, options: argparse.Namespace) -> Figures:
    """One node is empty, and the other has a job with a Checkpointer and a flusher."""
    with bench(root / "idle", 2) as cluster:
        cluster.victims([root / "counting"])
        pids = [cluster.sandbox.pid(f"node.{node}") for node in cluster.sandbox.layout.nodes]
        before, started = list(map(cpu_s, pids)), time.monotonic()
        time.sleep(options.idle)
        spent_s = max(cpu_s(pid) - earlier for pid, earlier in zip(pids, before, strict=True))
        return {
            "node_idle_cpu": spent_s / (time.monotonic() - started),
            "node_rss_mb": max(map(peak_mb, pids)),
        }


class LargeCluster:
    def __init__(self, cluster: Bench, root: Path, fleet: subprocess.Popen[bytes], nodes: int):
        self.cluster, self.root, self.fleet, self.nodes = cluster, root, fleet, nodes
        self.site = config.load(cluster.sandbox.config_path).planner
        self.victims = sorted(root.glob("victim-*"))

    def connected(self) -> int:
        """Simulated daemons, by the planner's own metrics."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{self.site.metrics_port}/metrics") as page:
                found = re.search(rb'^moorage_nodes{state="connected"} (\d+)', page.read(), re.M)
        except OSError:
            return 0
        assert found
        return int(found[1]) - REAL_NODES

    def await_all(self) -> None:
        wait_for(lambda: self.connected() == self.nodes, "the simulated daemons", 0.2)

    def drop_connections(self) -> None:
        self.fleet.send_signal(signal.SIGUSR1)

    def restart_planner(self) -> None:
        started = self.cluster.log("planner").count("listening on")
        self.cluster.sandbox.kill("planner")
        self.cluster.sandbox.start("planner")
        wait_for(lambda: self.cluster.log("planner").count("listening on") > started, "the planner")

    def hand_over(self, name: str) -> Figures:
        folder, submitted_at = self.root / name, time.time()
        flags = (f"--urgent={DEADLINE_S}s", "-t60")
        job = self.cluster.submit(folder, "date +%s.%N; exec sleep 3600", *flags)
        self.await_all()
        back_s = time.time() - submitted_at
        wait_for(lambda: log_of(folder).endswith("\n"), "the urgent job")
        start_s = float(log_of(folder).split()[0]) - submitted_at
        wait_for(lambda: f"job {job}: started on" in self.cluster.log("planner"), "its close")
        stopped = "".join(log_of(each) for each in self.victims)
        return {
            "start_s": start_s,
            "back_s": back_s,
            "saved": stopped.count(f"for urgent job {job}; it saved a checkpoint and lost no work"),
        }


@contextlib.contextmanager
def large_cluster(root: Path, options: argparse.Namespace) -> Iterator[LargeCluster]:
    """Slurm knows the simulated nodes as ones that are still booting, so it never calls them."""
    names = f"s[1-{options.nodes}]"
    with contextlib.ExitStack() as stack:
        unheard = stack.enter_context(socket.socket())
        unheard.bind(("127.0.0.1", 0))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            metrics = {"metrics_host": "127.0.0.1", "metrics_port": probe.getsockname()[1]}
        conf = {
            # Slurm's defaults, in place of the sandbox's quick ones.
            "SchedulerParameters": "sched_interval=60,bf_interval=30",
            "MaxJobCount": str(options.queued + options.nodes + 1000),
            f"nodename={names}": f"State=CLOUD NodeAddr=127.0.0.1 Port={unheard.getsockname()[1]}",
            "PartitionName=simulated": f"Nodes={names} OverSubscribe=EXCLUSIVE",
            **dict.fromkeys(("ResumeProgram", "SuspendProgram"), "/bin/true"),
            **dict.fromkeys(("ResumeTimeout", "SuspendTime"), "3600"),
            "ResumeRate": "0",
            "PrivateData": "cloud",
        }
        site = {"planner": metrics, "victims": {"partitions": ["main"]}}
        cluster = stack.enter_context(bench(root / "box", REAL_NODES, site=site, slurm_conf=conf))
        count = options.nodes // NODES_PER_SIMULATED_JOB
        flags = (f"--array=1-{count}", f"-N{NODES_PER_SIMULATED_JOB}", "--partition=simulated")
        cluster.submit(root, "true", *flags)

        def placed() -> dict[str, int]:
            rows = map(str.split, cluster.run("squeue", "-h", "-tCF", "-o%A %N").splitlines())
            return {node: int(job) for job, nodes in rows for node in node_names(nodes)}

        wait_for(lambda: len(placed()) == options.nodes, "jobs on the simulated nodes", 0.3)
        (root / "jobs.json").write_text(json.dumps(placed()))
        cluster.victims([root / f"victim-{number}" for number in range(REAL_NODES)])
        subprocess.run(["cc", "-o", root / "fill", HERE / "fill_queue.c", "-lslurm"], check=True)
        environment = cluster.sandbox.environment()
        subprocess.run([root / "fill", str(options.queued)], env=environment, check=True)
        argv = [HERE / "simulated_nodes.py", cluster.sandbox.config_path, root / "jobs.json"]
        fleet = subprocess.Popen([sys.executable, "-P", *argv], stdin=subprocess.PIPE)
        stack.callback(fleet.wait)
        stack.callback(fleet.kill)
        large = LargeCluster(cluster, root, fleet, options.nodes)
        large.await_all()
        yield large


def scale(root: Path, options: argparse.Namespace) -> Figures:
    with large_cluster(root / "scale", options) as large:
        queued = large.cluster.run("squeue", "-h", "-tPD", "-nqueued", "-o%i").count("\n")
        calm = large.hand_over("calm")
        large.drop_connections()
        wait_for(lambda: "has disconnected" in large.cluster.log("planner"), "the cut", 0.01)
        dropped = large.hand_over("dropped")
        large.restart_planner()
        restarted = large.hand_over("restarted")
        rounds = (calm, dropped, restarted)
        planner = large.cluster.sandbox.pid("planner")
        return {
            "nodes_connected": large.connected(),
            "queued_jobs": queued,
            "deadline_s": DEADLINE_S,
            "handover_s": calm["start_s"],
            "handover_after_reconnect_s": dropped["start_s"],
            "handover_after_restart_s": restarted["start_s"],
            "reconnect_s": max(dropped["back_s"], restarted["back_s"]),
            "handovers": len(rounds),
            "deadlines_met": sum(each["start_s"] <= DEADLINE_S for each in rounds),
            "victims_saved": sum(each["saved"] for each in rounds),
            "planner_rss_mb": psutil.Process(planner).memory_info().rss / 1e6,
        }


def cutoff(root: Path, options: argparse.Namespace) -> Figures:
    with large_cluster(root / "cutoff", options) as large:
        for victim in large.victims:
            (victim / "deaf").touch()
        large.drop_connections()
        wait_for(lambda: "has disconnected" in large.cluster.log("planner"), "the cut", 0.01)
        figures = large.hand_over("urgent")
        if figures["saved"]:
            sys.exit("the victim saved, so the hand-over never reached its cutoff")
        return {"handover_at_cutoff_s": figures["start_s"]}


def main() -> None:
    parts = {part.__name__: part for part in (overhead, idle, scale, cutoff)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--jobs", type=int, default=100, help="of each kind on each cluster")
    parser.add_argument("--idle", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--nodes", type=int, default=1000, help="simulated node daemons")
    parser.add_argument("--queued", type=int, default=10_000)
    options = parser.parse_args()
    if options.nodes < 1 or options.nodes % NODES_PER_SIMULATED_JOB:
        parser.error(f"--nodes must be a multiple of {NODES_PER_SIMULATED_JOB}")
    figures = {}
    with tempfile.TemporaryDirectory(prefix="moorage-bench-") as root:
        for name in [options.only] if options.only else parts:
            figures |= {k: round(x, 5) for k, x in parts[name](Path(root), options).items()}
    lines = (f"{name:28}{value:g}" for name, value in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
