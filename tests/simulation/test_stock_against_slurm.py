"""The simulator beside a real Slurm that preempts by itself."""

import itertools
import random
import time
from dataclasses import dataclass, field

import pytest
from ClusterShell.NodeSet import NodeSet

from moorage.policies.stock import Placed, Span, stock_victims
from tests.simulation.logs import Row, replayed
from tests.support import wait_for

# Each is a pair of partitions with nodes of its own, so that five clusters are tried at once.
SIZES = (5, 7, 8, 10, 12)
ROUNDS = 6


@dataclass
class Case:
    """One cluster's history, as rows for the simulator and as Slurm's jobs."""

    number: int
    nodes: int
    rows: list[Row] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    ended: dict[int, float] = field(default_factory=dict)

    @property
    def running(self):
        return [job for job in range(len(self.rows)) if job not in self.ended]

    @property
    def idle(self):
        return self.nodes - sum(self.rows[job].size for job in self.running)


def queue(cluster):
    lines = cluster.out(
        "squeue", "-h", "-t", "all", "-o", "%i %T %S %N", env={"SLURM_TIME_FORMAT": "%s"}
    )
    return {job: rest for job, *rest in map(str.split, lines.splitlines())}


def settle(cluster, ids, *states):
    def settled():
        jobs = queue(cluster)
        return all(jobs[job][0] in states for job in ids) and jobs

    return wait_for(settled, f"{ids} to be {states}")


def submit(cluster, case, size, qos):
    flags = f"--parsable -o /dev/null -p {qos}{case.number} -N{size}".split()
    case.ids.append(cluster.out("sbatch", *flags, "--wrap", "exec sleep 600"))
    case.rows.append(Row(0, size, 10_000, qos=qos))
    return case.ids[-1]


def play(cluster, rng):
    """Fills each cluster in waves, ending some jobs between them, and then adds an urgent job."""
    cases = [Case(number, nodes) for number, nodes in enumerate(SIZES)]
    for wave in range(2):
        started = []
        for case in cases:
            spare = rng.choice([0, 0, 1, 2]) * wave
            while case.idle > spare and len(case.running) < 6:
                size = rng.randint(1, min(case.idle, case.nodes // 2))
                started.append(submit(cluster, case, size, "batch"))
        jobs = settle(cluster, started, "RUNNING")
        latest = max(int(jobs[job][1]) for job in started)
        ending = [
            (case, job)
            for case in cases
            for job in rng.sample(case.running, rng.randint(1, len(case.running) // 2) * (1 - wave))
        ]
        for case, job in ending:
            case.ended[job] = latest + 0.5
        if ids := [case.ids[job] for case, job in ending]:
            cluster.out("scancel", *ids)
            settle(cluster, ids, "CANCELLED")
        # Slurm knows starts to the second.
        wait_for(lambda latest=latest: time.time() > latest + 1, "the next second")
    urgent = [submit(cluster, c, rng.randint(c.idle + 1, c.nodes - 1), "urgent") for c in cases]
    settle(cluster, urgent, "RUNNING")
    everyone = [job for case in cases for job in case.ids]
    # A victim that is still leaving shows only some of its nodes.
    jobs = settle(cluster, everyone, "RUNNING", "CANCELLED", "PREEMPTED")
    cluster.out("scancel", *(job for job in everyone if jobs[job][0] == "RUNNING"))
    settle(cluster, everyone, "CANCELLED", "PREEMPTED")
    return cases, jobs


def spans(names, first):
    return [Span(1, int(name[1:]) - first) for name in NodeSet(names)]


@pytest.mark.parametrize("policy", ["slurm", pytest.param("youngest", marks=pytest.mark.thorough)])
@pytest.mark.lasts(35)
def test_simulated_victims_are_real_slurms_on_30_random_clusters(start_cluster, policy):
    firsts = list(itertools.accumulate(SIZES, initial=1))
    youngest = policy == "youngest"
    conf = {
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "SchedulerType": "sched/builtin",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0,sched_min_interval=0"
        + ",preempt_youngest_first" * youngest,
    }
    for number, (first, following) in enumerate(itertools.pairwise(firsts)):
        nodes = f"Nodes=n[{first}-{following - 1}] OverSubscribe=EXCLUSIVE"
        conf[f"PartitionName=batch{number}"] = f"{nodes} PriorityTier=1"
        conf[f"PartitionName=urgent{number}"] = f"{nodes} PriorityTier=2 PreemptMode=OFF"
    cluster = start_cluster(sum(SIZES), slurm_conf=conf, with_moorage=False)
    rng = random.Random(policy)

    several = 0
    for _ in range(ROUNDS):
        cases, jobs = play(cluster, rng)
        for case in cases:
            starts = [int(jobs[job][1]) for job in case.ids]
            rows = [
                row._replace(submit=start, run_s=case.ended.get(job, start + row.run_s) - start)
                for job, (row, start) in enumerate(zip(case.rows, starts, strict=True))
            ]
            (handover,) = replayed(rows, case.nodes, policy)[1].handovers
            simulated = {each.job for each in handover.evictions}
            real = {job for job, name in enumerate(case.ids) if jobs[name][0] == "PREEMPTED"}
            several += len(real) > 1

            placed = {
                job: Placed(
                    str(job), starts[job], spans(jobs[case.ids[job]][2], firsts[case.number])
                )
                for job in case.running[:-1]
            }
            for each in handover.evictions:
                nodes = {first + at for count, first in each.attempt.spans for at in range(count)}
                assert nodes == {span.first for span in placed[each.job].spans}, rows
            if simulated != real:
                # Ties: Slurm's sort need not keep jobs of one size, or of one second, in order.
                busy = {span for job in placed.values() for span in job.spans}
                idle = [Span(1, at) for at in range(case.nodes) if Span(1, at) not in busy]
                tied = [
                    set(map(int, stock_victims(order, idle, rows[-1].size, youngest)))
                    for order in itertools.permutations(placed.values())
                ]
                assert real in tied and simulated in tied, rows
    assert several >= 10
