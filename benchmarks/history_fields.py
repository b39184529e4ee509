"""What the parts of history.py share: the example's solver, its fields, and throttled folders."""

import contextlib
import functools
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from throttled import throttled

import moorage

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples" / "wave"))
from solver import Adjoint as Adjoint
from solver import Solver, velocity_model

KIB, MIB, MB = 1 << 10, 1 << 20, 10**6
# A field is then 1 MiB.
GRID = 512
# The wavelet is sampled amply at every fifth step, which is a snapshot every few milliseconds.
EVERY = 5
Figures = dict[str, float]


def new_solver() -> Solver:
    return Solver(velocity_model(GRID))


@functools.cache
def fields() -> np.ndarray:
    """Every fifth of a whole run. The first are mostly zeros, and the last hardly compress."""
    return np.array([f.copy() for step, f in enumerate(new_solver().forward()) if not step % EVERY])


@contextlib.contextmanager
def slow_folder(bytes_per_s: float, latency_s: float = 0.0) -> Iterator[Path]:
    """Backed by memory, so that the throttle alone sets its rate."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as backing,
        throttled(Path(backing), bytes_per_s, latency_s) as folder,
    ):
        yield folder


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def warmed(history: moorage.History) -> moorage.History:
    """With its flusher up and its cache touched, for figures that are not about the start."""
    engine = history._engine
    while (
        not engine.outflow.is_up or engine.store.host.touched_bytes < engine.store.host.size_bytes
    ):
        time.sleep(0.005)
    return history


def medians(runs: dict[str, Callable[[], float]], rounds: int, far: float = np.inf) -> Figures:
    """They take turns. After two rounds, a peer that is `far` times the best peer is let off."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    names = list(runs)
    for done in range(1, rounds + 1):
        for name in names:
            times[name].append(runs[name]())
        least = min(min(found) for name, found in times.items() if name != "ours")
        names = [n for n in names[::-1] if n == "ours" or done < 2 or min(times[n]) <= far * least]
    return {name: statistics.median(found) for name, found in times.items()}
