"""The four strategies of `moorage llm search`, on a seeded task and on a real model's trees.

It needs no model, and takes five minutes. docs/benchmarks.md has the methods.
"""

import argparse
import json
from collections import Counter
from dataclasses import asdict, replace
from itertools import product

import numpy as np
from scipy import stats
from search_recorded import recorded_problems
from search_replay import Replay, outcome
from search_seeded import SeededProblem

from moorage.policies.reasoning import STRATEGIES, Dpts, Ssdp

BUDGETS = 3000, 5000, 7500, 10_000
# Every strategy was tuned on the problems below these numbers, and is measured on others.
SEEDED_TUNING, RECORDED_TUNING = 10_000, 64
SLOTS, CHILDREN, COSINES = (1, 2, 4), (2, 4, 8), (0.75, 0.9)
VOTES = "lowest", "last", "majority"
GRIDS = {
    "dpts": [Dpts(*each) for each in product(SLOTS, CHILDREN)],
    "ssdp": [Ssdp(*each, least_cosine=at) for each in product(SLOTS, CHILDREN) for at in COSINES],
}
RIVALS = "dpts", "ssdp", "dpts-retuned", "ssdp-retuned"


def retuned(problems: list, replays: int) -> dict[str, list]:
    """Each rival's best setting at each budget."""
    wins = {(name, budget): Counter() for name in GRIDS for budget in BUDGETS}
    for problem, seed in product(problems, range(replays)):
        replay = Replay(problem, seed)
        for (name, budget), counts in wins.items():
            for setting in GRIDS[name]:
                search = replay.search(setting, budget)
                for voter in (replace(setting, vote=vote) for vote in VOTES):
                    counts[voter] += outcome(search, voter).right
    return {
        f"{name}-retuned": [wins[name, budget].most_common(1)[0][0] for budget in BUDGETS]
        for name in GRIDS
    }


def outcomes(entrants: dict[str, list], problems: list, seeds: range) -> dict[str, np.ndarray]:
    """By problem, budget and field of the outcome, as a mean over the problem's replays."""
    found = {name: np.zeros((len(problems), len(BUDGETS), 3)) for name in entrants}
    for (at, problem), seed in product(enumerate(problems), seeds):
        replay = Replay(problem, seed)
        for name, settings in entrants.items():
            found[name][at] += list(map(replay.run, settings, BUDGETS))
    return {name: sums / len(seeds) for name, sums in found.items()}


def paired(differences: np.ndarray) -> dict:
    """A 95% interval over the problems, since replays of one problem are not independent."""
    mean = differences.mean()
    reach = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return {"margin": round(mean, 4), "interval": [round(mean - reach, 4), round(mean + reach, 4)]}


def margins(right: dict[str, np.ndarray], rivals: tuple[str, ...]) -> dict:
    """Against whichever of the rivals turns out best at each budget."""
    best = [max(rivals, key=lambda name: right[name][:, at].mean()) for at in range(len(BUDGETS))]
    differences = right["adaptive"] - np.stack([right[n][:, at] for at, n in enumerate(best)], 1)
    each = [{"against": name} | paired(differences[:, at]) for at, name in enumerate(best)]
    worst = min(at["margin"] for at in each)
    return {"worst": worst, "mean": paired(differences.mean(1)), "by_budget": each}


def measure(tuning: list, tuning_replays: int, problems: list, seeds: range) -> dict:
    settings = retuned(tuning, tuning_replays)
    entrants = {name: [each] * len(BUDGETS) for name, each in STRATEGIES.items()} | settings
    found = outcomes(entrants, problems, seeds)
    right = {name: each[:, :, 0] for name, each in found.items()}
    figures = {"problems": len(problems), "replays": len(seeds)}
    for at, field in enumerate(("accuracy", "answered", "tokens")):
        figures[field] = {n: each[:, :, at].mean(0).round(4).tolist() for n, each in found.items()}
    return figures | {
        "retuned": {name: list(map(asdict, each)) for name, each in settings.items()},
        "vs_best_rival": margins(right, RIVALS),
        "vs_authors_settings": margins(right, ("dpts", "ssdp")),
        "vs_self_consistency": margins(right, ("self-consistency",)),
    }


def figures(seed: int, problems: int, replays: int) -> dict:
    first, trees = SEEDED_TUNING + seed * problems, recorded_problems()
    fresh = list(map(SeededProblem, range(first, first + problems)))
    seeded = measure(list(map(SeededProblem, range(500))), 1, fresh, range(1))
    seeds = range(seed * replays, (seed + 1) * replays)
    recorded = measure(trees[:RECORDED_TUNING], 4, trees[RECORDED_TUNING:], seeds)
    both = [task["vs_best_rival"] for task in (seeded, recorded)]
    return {
        "adaptive_worst_margin": min(each["worst"] for each in both),
        "adaptive_mean_margin": min(each["mean"]["margin"] for each in both),
        # The two known failures, at the authors' settings.
        "dpts_unanswered_at_3k": round(1 - seeded["answered"]["dpts"][0], 4),
        "ssdp_budget_used_at_10k": round(seeded["tokens"]["ssdp"][-1] / BUDGETS[-1], 4),
        "budgets": BUDGETS,
        "seeded": seeded,
        "recorded": recorded,
    }


def show(title: str, task: dict) -> None:
    print(f"\n{title}: {task['problems']:,} problems x {task['replays']}; accuracy (tokens spent)")
    print(f"{'budget':22}" + "".join(f"{budget:>25,}" for budget in BUDGETS))
    for name, accuracies in task["accuracy"].items():
        pairs = zip(accuracies, task["tokens"][name], strict=True)
        print(f"{name:22}" + "".join("{:.3f} ({:,.0f})".format(*at).rjust(25) for at in pairs))
    for key in (key for key in task if key.startswith("vs_")):
        *cells, mean = (
            "{:+.3f} [{:+.3f}, {:+.3f}]".format(each["margin"], *each["interval"]).rjust(25)
            for each in (*task[key]["by_budget"], task[key]["mean"])
        )
        print(f"{key:22}{''.join(cells)}   mean {mean.strip()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object of figures")
    parser.add_argument("--seed", type=int, default=0, help="of the problems and the replays")
    parser.add_argument("--problems", type=int, default=3000, help="of the seeded task")
    parser.add_argument("--replays", type=int, default=20, help="of each recorded problem")
    options = parser.parse_args()
    if options.seed < 0 or options.problems < 2 or options.replays < 1:
        parser.error("--seed is at least 0, --problems at least 2, and --replays at least 1")
    found = figures(options.seed, options.problems, options.replays)
    if options.json:
        print(json.dumps(found, indent=2))
        return
    for name, value in found.items():
        if isinstance(value, float):
            print(f"{name:26}{value:.4f}")
    show("Seeded (simulated)", found["seeded"])
    show("SmolLM2-135M (replayed)", found["recorded"])


if __name__ == "__main__":
    main()
