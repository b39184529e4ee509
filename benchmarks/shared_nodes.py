"""Plans on a made-up machine of shared GPU nodes: their time and their gap. Run by planner.py."""

import random
import time

from moorage.config import Config
from moorage.policies.clearing import Clearing, clear
from moorage.policies.cluster import Demand, Job, Machine, Node, Partition, Resources
from moorage.policies.pricing import Price, SaveTerms, Standing, price

NODES = 1400
NODE = (64, 256_000, 4)
NOW = 1_000_000
BUDGET_S = 600


def part(nodes: int, per_node: Resources, **asked: object) -> Demand:
    return Demand(nodes, ("p",), per_node, exclusive=False, **asked)


DEMANDS = {
    "one_gpu": part(1, Resources(8, 32_000, gres={"gpu": 1}), max_nodes=1),
    "half_nodes": part(8, Resources(32, 64_000, gres={"gpu": 2}), max_nodes=8),
    "whole_nodes": Demand(32, ("p",)),
    "tasks": part(1, Resources(1), tasks=512, memory_per_cpu_mb=2000),
    "gpus": part(
        1, Resources(1), gres_in_all={"gpu": 32}, cpus_per_gpu=8, memory_per_gpu_mb=16_000
    ),
}


def full_machine(seed: int) -> tuple[Machine, list[Job], dict[str, Price]]:
    """Jobs are added until each node is out of CPUs or of memory. Two in five can save."""
    rng = random.Random(seed)
    free = {f"n{number}": NODE for number in range(NODES)}
    total = Resources(*NODE[:2], gres={"gpu": NODE[2]})
    partition = Partition("p", tuple(Node(name, total=total) for name in free))
    jobs, holdings, prices = [], {}, {}
    while free:
        cpus, first = rng.choice([1, 2, 4, 8, 16, 32]), rng.randrange(len(free))
        wanted = cpus, cpus * rng.choice([1000, 2000, 4000]), rng.choice([0, 1, 1, 2])
        held = holdings[str(len(jobs))] = {}
        for name in list(free)[first : first + rng.choice([1] * 12 + [2, 2, 4, 8, 16])]:
            took = tuple(map(min, wanted, free[name]))
            held[name] = Resources(*took[:2], gres={"gpu": took[2]})
            free[name] = tuple(have - gone for have, gone in zip(free[name], took, strict=True))
            if 0 in free[name][:2]:
                del free[name]
        job = Job(
            str(len(jobs)),
            parts={0: tuple(held)},
            started_at=NOW - rng.randint(300, 86400),
            share=max(some / whole for some, whole in zip(wanted, NODE, strict=True)),
        )
        jobs.append(job)
        standing = Standing(rng.random() < 0.4, save_s=rng.randint(5, 80))
        prices[job.id] = price(job, standing, SaveTerms(), NOW)
    return Machine({"p": partition}, (), holdings), jobs, prices


def figures(seed: int) -> dict[str, float]:
    cluster = full_machine(seed)
    measured: dict[str, float] = {"shared_jobs": len(cluster[1])}
    for name, demand in DEMANDS.items():
        started = time.perf_counter()
        until = started + Config().preemption.plan_time
        plan = clear(
            demand, *cluster, BUDGET_S, NOW, left_s=lambda t=until: t - time.perf_counter()
        )
        assert isinstance(plan, Clearing)
        measured[f"shared_{name}_s"] = time.perf_counter() - started
        measured[f"shared_{name}_gap"] = plan.gap
    return measured
