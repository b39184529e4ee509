"""The time until a burst of snapshots is durable: by the model, and by each fixed policy."""

import functools
import gc
import itertools
import math
import time
from pathlib import Path

import numpy as np
from history_fields import (
    KIB,
    MB,
    MIB,
    Figures,
    fields,
    medians,
    scratch,
    slow_folder,
    warmed,
)
from throttled import measured_rates

import moorage
from tests.history.cases import history_with

SIZES = (4 * KIB, 64 * KIB, 512 * KIB, 4 * MIB)
# Slower than the packer, about as fast, and faster; and how many fields go over each.
LINKS = {100 * MB: 192, 400 * MB: 512, 800 * MB: 512}
CACHE = "32M"
# In the mixed run, the size changes after so many fields.
PHASE = 16
ROUNDS, FAR = 7, 1.4
POLICIES = {
    "ours": moorage.History,
    "raw": functools.partial(moorage.History, compress=False),
    "now": history_with(choose=lambda load, model: "compress", batches=False),
    "batch": history_with(choose=lambda load, model: "compress"),
}


def cut(data: np.ndarray, size_bytes: int) -> list[np.ndarray]:
    """Rows of a field, or several fields."""
    return list(data.reshape(-1, size_bytes // data.itemsize))


def durable_s(policy: str, snapshots: list[np.ndarray], shared: Path) -> float:
    """Infinite beyond twice the time that the raw data takes on the slowest link."""
    limit_s = 2 * sum(each.nbytes for each in snapshots) / min(LINKS)
    gc.collect()
    with scratch(shared) as folder, warmed(POLICIES[policy](folder, CACHE)) as history:
        began = time.perf_counter()
        for index, snapshot in enumerate(snapshots):
            history.put(index, snapshot)
            if not index % 1024 and time.perf_counter() - began > limit_s:
                return math.inf
        history.flush()
        return time.perf_counter() - began


def compare(snapshots: list[np.ndarray], shared: Path) -> Figures:
    runs = {name: functools.partial(durable_s, name, snapshots, shared) for name in POLICIES}
    return medians(runs, ROUNDS, FAR)


def over_best_fixed(seconds: Figures) -> float:
    return seconds["ours"] / min(s for name, s in seconds.items() if name != "ours")


def mixed_run(members: int = 1) -> list[np.ndarray]:
    """The whole run, from empty fields to full ones.

    Several members, each at another stage of it, take turns to put four fields.
    """
    run = fields()[: len(fields()) // PHASE * PHASE]
    run = run.reshape(members, -1, 4 * run[0].size).swapaxes(0, 1)
    phases = run.reshape(-1, PHASE * fields()[0].size)
    return [s for phase, size in zip(phases, itertools.cycle(SIZES)) for s in cut(phase, size)]


def figures() -> Figures:
    found, ratios, mixed = {}, [], []
    # From a quarter of the way into the run, where fields pack to about a third.
    steady = fields()[len(fields()) // 4 :][:32]
    for rate, count in LINKS.items():
        with slow_folder(rate) as shared:
            found[f"batching_{rate // MB}_write_mb_per_s"] = measured_rates(shared)[0] / MB
            for size in SIZES:
                seconds = compare(cut(steady, size) * (count // len(steady)), shared)
                cell = f"batching_{rate // MB}_{size // KIB}k"
                found |= {f"{cell}_s_{name}": s for name, s in seconds.items() if s < math.inf}
                ratios.append(over_best_fixed(seconds))
            seconds = compare(mixed_run(), shared)
            found |= {
                f"mixed_{rate // MB}_s_{name}": s for name, s in seconds.items() if s < math.inf
            }
            mixed.append(1 / over_best_fixed(seconds))
            found[f"batching_speedup_mixed_{rate // MB}"] = mixed[-1]
            ensemble = 1 / over_best_fixed(compare(mixed_run(members=3), shared))
            found[f"batching_speedup_ensemble_{rate // MB}"] = ensemble
    return found | {"batching_vs_best_fixed": max(ratios), "batching_speedup_mixed": mixed[1]}
