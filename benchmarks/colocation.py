"""A replay of measured training jobs on shared GPUs, and what a memory lease costs.

The speeds are Gavel's (Narayanan et al., OSDI 2020). No GPU runs and no Slurm: shared_gpus.py
models them around the daemons' own policies. docs/benchmarks.md has the method.
"""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from shared_gpus import (
    Machine,
    Outcome,
    Policy,
    Replay,
    Table,
    exclusive_makespan_s,
    shuffled_queue,
)

from moorage.policies.gpus.pairs import Pairs, estimate
from moorage.policies.gpus.steering import Terms

THROUGHPUTS = Path(__file__).resolve().parents[2] / "shared/data/gpu/gavel_throughputs.json"
MODELS = ("v100", "p100", "k80")
# Jobs of each kind. On 16 GPUs, 40 is a backlog of 65 hours, of which the end, when GPUs fall
# idle, is a few percent. The bound that the figure is compared with has no such end.
JOBS_A_KIND = 40
OTHER_QUEUES = {"short": 10, "long": 120}
# One queue's figure varies by about 0.01, as much as the distance to the target.
SEEDS = 20
# For the other queues and models.
FEWER_SEEDS = 4
# Assumed, not measured: a pair that does not fit in memory interleaves through leases at this
# summed speed. Stock shards are given it too, where one of the two jobs would really fail.
INTERLEAVED = 0.9


def read_table(path: Path, model: str) -> Table:
    throughputs = json.loads(path.read_text())[model]
    kinds = [kind for kind in throughputs if kind.endswith(", 1)")]
    return {
        a: {b: throughputs[a][b][0] / throughputs[a]["null"] or INTERLEAVED / 2 for b in kinds}
        for a in kinds
    }


def lp_bound(table: Table) -> float:
    """The least GPU time for equal work of each kind, as a share of that work."""
    from scipy.optimize import linprog

    speeds = np.array([list(row.values()) for row in table.values()])
    alone = np.eye(len(table))
    together = [
        alone[a] * speeds[a, b] + alone[b] * speeds[b, a]
        for a, b in zip(*np.triu_indices(len(table)), strict=True)
    ]
    done = np.vstack([alone, together]).T
    return linprog(np.ones(done.shape[1]), -done, -np.ones(len(table))).fun / len(table)


def unseen_errors(table: Table, known: Pairs) -> tuple[float, float]:
    """The root mean square error of the estimates, and of the mean of what was measured."""
    estimates, mean = estimate(known, table), statistics.fmean(m.speed for m in known.values())
    unseen = [(a, b) for a in table for b in table if (a, b) not in known]
    ours = statistics.fmean((estimates.of(a, b).speed - table[a][b]) ** 2 for a, b in unseen)
    theirs = statistics.fmean((mean - table[a][b]) ** 2 for a, b in unseen)
    return math.sqrt(ours), math.sqrt(theirs)


def replays(
    table: Table, machine: Machine, policy: Policy, each: int, seeds: Sequence[int]
) -> tuple[list[float], list[Outcome]]:
    """For each seed, the makespan as a share of that on whole GPUs, and the rest."""
    ratios, outcomes = [], []
    for seed in seeds:
        jobs = shuffled_queue(list(table), each, seed)
        outcomes.append(Replay(table, jobs, machine, policy, seed).run())
        ratios.append(outcomes[-1].makespan_s / exclusive_makespan_s(jobs, machine))
    return ratios, outcomes


def harmful_shares(outcomes: Sequence[Outcome]) -> list[float]:
    return [outcome.harmful_s / outcome.busy_s for outcome in outcomes]


def model_figures(table: Table, machine: Machine, seeds: Sequence[int]) -> dict[str, float]:
    ratios, outcomes = replays(table, machine, "moorage", JOBS_A_KIND, seeds)
    errors = np.mean([unseen_errors(table, each.known_early) for each in outcomes], axis=0)
    measured = {
        "makespan_vs_exclusive": statistics.fmean(ratios),
        "makespan_vs_exclusive_error": 1.96 * statistics.stdev(ratios) / math.sqrt(len(ratios)),
        "makespan_vs_exclusive_best": min(ratios),
        "makespan_vs_exclusive_worst": max(ratios),
        "time_in_harmful_pairs": statistics.fmean(harmful_shares(outcomes)),
        "time_in_harmful_pairs_worst": max(harmful_shares(outcomes)),
        "placed_share": statistics.fmean(o.placements for o in outcomes) / JOBS_A_KIND / len(table),
        "most_passes": max(outcome.most_passes for outcome in outcomes),
        "longest_deferral_s": max(outcome.longest_deferral_s for outcome in outcomes),
        "unseen_error": float(errors[0]),
        "unseen_error_of_mean": float(errors[1]),
    }
    for peer in ("shards", "turns", "informed"):
        ratios, outcomes = replays(table, machine, peer, JOBS_A_KIND, seeds)
        measured[f"{peer}_makespan"] = statistics.fmean(ratios)
        measured[f"{peer}_time_in_harmful_pairs"] = statistics.fmean(harmful_shares(outcomes))
    return measured | {"lp_bound": lp_bound(table)}


def figures(path: Path, machine: Machine, seeds: Sequence[int]) -> dict[str, float]:
    """The V100's figures have no prefix."""
    table = read_table(path, MODELS[0])
    jobs = [shuffled_queue(list(table), JOBS_A_KIND, seed) for seed in seeds]
    exclusive_s = statistics.fmean(exclusive_makespan_s(queue, machine) for queue in jobs)
    measured = {"replayed_jobs": len(jobs[0]), "exclusive_makespan_h": exclusive_s / 3600}
    measured |= model_figures(table, machine, seeds)
    for name, each in OTHER_QUEUES.items():
        measured[f"{name}_queue_jobs"] = each * len(table)
        for policy, figure in (("moorage", "makespan_vs_exclusive"), ("shards", "shards_makespan")):
            ratios, _ = replays(table, machine, policy, each, seeds[:FEWER_SEEDS])
            measured[f"{name}_queue_{figure}"] = statistics.fmean(ratios)
    for model in MODELS[1:]:
        its = model_figures(read_table(path, model), machine, seeds[:FEWER_SEEDS])
        measured |= {f"{model}_{name}": value for name, value in its.items()}
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--throughputs", type=Path, default=THROUGHPUTS, help="Gavel's table")
    parser.add_argument("--seed", type=int, default=0, help=f"the first of {SEEDS}")
    parser.add_argument("--max-passes", type=int, default=Terms().max_passes)
    parser.add_argument("--least-loaded", action="store_true", help="Slurm has LL_SHARED_GRES")
    parser.add_argument("--every-phase", action="store_true", help="never lengthen a settled phase")
    parser.add_argument("--replay-only", action="store_true", help="do not measure leases")
    options = parser.parse_args()
    if not options.throughputs.exists():
        raise SystemExit(f"colocation.py: {options.throughputs}: no such file; see --help")
    terms = Terms(max_passes=options.max_passes, least_loaded=options.least_loaded)
    machine = Machine(terms=terms, every_phase=options.every_phase)
    measured = figures(options.throughputs, machine, range(options.seed, options.seed + SEEDS))
    if not options.replay_only:
        # It loads torch.
        from lease_overhead import measure

        measured |= measure()
    rounded = {name: round(value, 4) for name, value in measured.items()}
    lines = [f"{name:40}{value:g}" for name, value in rounded.items()]
    label = "A replay of Gavel's measured jobs: only the figures on leases come from running code."
    print(json.dumps({"replay": True, **rounded}) if options.json else "\n".join([label, *lines]))


if __name__ == "__main__":
    main()
