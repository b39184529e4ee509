"""The solver's wait for I/O: with hints, with the same cache and none, and with no cache."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from history_fields import (
    EVERY,
    GRID,
    MB,
    Adjoint,
    Figures,
    fields,
    medians,
    new_solver,
    scratch,
    slow_folder,
    warmed,
)
from throttled import measured_rates

import moorage

LOCAL_RATE, SHARED_RATE, SHARED_LATENCY_S = 600 * MB, 300 * MB, 0.0005
# A shared folder that cannot keep up with the solver, however well it is used.
SLOW_RATE = 100 * MB
LOCAL_CACHES = 2
ROUNDS = 3


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, index: int, field: np.ndarray) -> None:
        (self._folder / str(index)).write_bytes(field.data)

    def get(self, index: int, out: np.ndarray, *, drop: bool) -> None:
        with open(self._folder / str(index), "rb", buffering=0) as file:
            file.readinto(out.data)


class Hdf5:
    def __init__(self, file: h5py.File) -> None:
        self._data = file.create_dataset("fields", (len(fields()), GRID, GRID), np.float32)

    def put(self, index: int, field: np.ndarray) -> None:
        self._data.write_direct(field, dest_sel=np.s_[index])

    def get(self, index: int, out: np.ndarray, *, drop: bool) -> None:
        self._data.read_direct(out, np.s_[index])


@contextlib.contextmanager
def opened(kind: str, shared: Path, local: Path) -> Iterator[Any]:
    cache_bytes = fields().nbytes // 10
    with scratch(shared) as folder:
        if kind == "files":
            yield Files(folder)
        elif kind == "hdf5":
            with h5py.File(folder / "history.h5", "w") as file:
                yield Hdf5(file)
        else:
            levels = [(local, LOCAL_CACHES * cache_bytes)]
            with moorage.History(folder, cache_bytes, levels=levels) as history:
                yield warmed(history)


def wait_s(kind: str, order: list[int], shared: Path, local: Path, wall_s: list[float]) -> float:
    """The solver really steps between the calls, which are what is timed."""
    waited_s = 0.0

    def timed(call: Callable[..., object], *arguments: object, **options: object) -> None:
        nonlocal waited_s
        began = time.perf_counter()
        call(*arguments, **options)
        waited_s += time.perf_counter() - began

    solver, out = new_solver(), np.zeros((GRID, GRID), np.float32)
    with opened(kind, shared, local) as store:
        began = time.perf_counter()
        for step, field in enumerate(solver.forward()):
            if not step % EVERY:
                timed(store.put, step // EVERY, field)
        if kind == "ours":
            timed(store.hint, order)
        adjoint, steps = Adjoint(solver), solver.steps
        for index in order:
            timed(store.get, index, out, drop=True)
            if not np.array_equal(out[GRID // 5], fields()[index, GRID // 5]):
                raise SystemExit(f"{kind} gave back a wrong snapshot {index}")
            for _ in range(min(EVERY, steps)):
                adjoint.step(out)
            steps -= EVERY
        wall_s.append(time.perf_counter() - began)
    return waited_s


def compare(kinds: Iterable[str], order: list[int], shared: Path, local: Path) -> Figures:
    walls: dict[str, list[float]] = {kind: [] for kind in kinds}
    runs = {k: functools.partial(wait_s, k, order, shared, local, walls[k]) for k in walls}
    found = {f"wait_s_{kind}": s for kind, s in medians(runs, ROUNDS).items()}
    return found | {f"run_s_{kind}": float(np.median(each)) for kind, each in walls.items()}


def figures() -> Figures:
    count, found = len(fields()), {}
    orders = {
        "reverse": list(reversed(range(count))),
        "irregular": random.Random(0).sample(range(count), count),
    }
    with slow_folder(LOCAL_RATE) as local:
        with slow_folder(SHARED_RATE, SHARED_LATENCY_S) as shared:
            for name, folder in ("local", local), ("shared", shared):
                write, read = measured_rates(folder)
                found |= {f"{name}_write_mb_per_s": write / MB, f"{name}_read_mb_per_s": read / MB}
            for name, order in orders.items():
                each = compare(("ours", "lru", "files", "hdf5"), order, shared, local)
                found |= {f"{name}_{key}": value for key, value in each.items()}
        with slow_folder(SLOW_RATE, SHARED_LATENCY_S) as shared:
            slow = compare(("ours", "lru"), orders["reverse"], shared, local)
    for peer in "lru", "files", "hdf5":
        found[f"wait_speedup_vs_{peer}"] = min(
            found[f"{name}_wait_s_{peer}"] / found[f"{name}_wait_s_ours"] for name in orders
        )
    return found | {"wait_speedup_vs_lru_slow_link": slow["wait_s_lru"] / slow["wait_s_ours"]}
