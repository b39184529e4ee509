"""How near the borrowing plans come to a linear program's optimum, and how long they take."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from moorage.policies.history.balance import Ranks, Transfer, blocking_s, flow, greedy

SHAPES = ("nodes", "racks", "scarce", "one_hot", "lopsided", "irregular", "patchy")
SIZES = (4, 8, 16, 32, 64, 128)
SEEDS = range(5)
LP_LIMIT_S = 20.0


def case(shape: str, n: int, seed: int, size_bytes: float = 1e8) -> Ranks:
    """Ranks on nodes of four with quick links inside a node, varied as the shape says."""
    rng = np.random.default_rng([SHAPES.index(shape), n, seed])
    rank = np.arange(n)
    node = rank // min(4, max(1, n // 2))
    same_node = node[:, None] == node
    short = rng.permutation(n) < n // 2
    overflow, spare = rng.uniform(0.05, 1, (2, n)) * size_bytes
    disk, port = np.full(n, 2e8), np.full(n, 1.2e10)
    peer = np.where(same_node, 1e10, 1e9)
    if shape == "racks":
        peer = np.where(node[:, None] // 4 == node // 4, peer, 1e8)
        spare *= 2
    elif shape == "scarce":
        spare /= 5
    elif shape == "one_hot":
        short = rank == rng.integers(n)
        overflow *= n / 4
    elif shape == "lopsided":
        # A wave front: neighbours overflow together, and the slow links between nodes bind.
        short = np.sin(2 * np.pi * rank / n + rng.uniform(0, 2 * np.pi)) > 0
        peer = np.where(same_node, 1e10, 2e9 / n)
        spare *= 2
    elif shape in ("irregular", "patchy"):
        disk, port = 10 ** rng.uniform(7.5, 9, n), 10 ** rng.uniform(9, 10.5, n)
        peer = 10 ** rng.uniform(7, 10, (n, n))
        if shape == "patchy":
            peer *= rng.random((n, n)) < max(0.1, 3 / n)
    return Ranks(
        overflow_bytes=np.where(short, overflow, 0).astype(np.int64),
        spare_bytes=np.where(short, 0, spare).astype(np.int64),
        disk_bytes_per_s=disk,
        peer_bytes_per_s=peer,
        port_bytes_per_s=port,
    )


def optimum(ranks: Ranks, deadline_s: float | None = None) -> float:
    """The least blocking time or, given a deadline, the least sum of seconds on peer links.

    The variables are the bytes on each link and the time. It shares no code with the policy.
    """
    net = (ranks.overflow_bytes - ranks.spare_bytes).astype(float)
    # HiGHS's tolerances are absolute, so sizes and times are scaled to about 1.
    unit_bytes = max(net.max(), 1)
    unit_s = unit_bytes / ranks.disk_bytes_per_s.max()
    overflow, spare = np.maximum(net, 0) / unit_bytes, np.maximum(-net, 0) / unit_bytes
    disk, peer, port = (
        rate * unit_s / unit_bytes
        for rate in (ranks.disk_bytes_per_s, ranks.peer_bytes_per_s, ranks.port_bytes_per_s)
    )
    tail, head = np.nonzero(np.outer(overflow, spare) * peer)
    n, links = len(net), len(tail)
    out, into = (
        sparse.coo_array((np.ones(links), (end, np.arange(links))), shape=(n, links))
        for end in (tail, head)
    )
    # Each is: matrix @ bytes <= limit + rate * time.
    constraints = [
        (out, overflow, np.zeros(n)),
        (into, spare, np.zeros(n)),
        (-out, -overflow, disk),
        (out, np.zeros(n), port),
        (into, np.zeros(n), port),
        (sparse.identity(links), np.zeros(links), peer[tail, head]),
    ]
    matrices, limits, rates = zip(*constraints, strict=True)
    time_column = sparse.coo_array(-np.concatenate(rates)[:, None])
    matrix: Any = sparse.hstack([sparse.vstack(matrices), time_column])  # the stubs omit sparse
    bounds = [(0.0, np.inf)] * (links + 1)
    if deadline_s is None:
        cost = np.append(np.zeros(links), 1)
    else:
        cost = np.append(1 / peer[tail, head], 0)
        bounds[-1] = (deadline_s / unit_s,) * 2
    result = linprog(
        cost,
        A_ub=matrix,
        b_ub=np.concatenate(limits),
        bounds=bounds,
        options={"time_limit": LP_LIMIT_S},
    )
    if result.status == 1:
        raise TimeoutError(result.message)
    if not result.success:
        raise RuntimeError(result.message)
    return float(result.fun * unit_s)


def elapsed_s(plan: Callable[[Ranks], object], ranks: Ranks, repeats: int = 3) -> float:
    times_s = []
    for _ in range(repeats):
        start = time.perf_counter()
        plan(ranks)
        times_s.append(time.perf_counter() - start)
    return float(np.median(times_s))


def checked_s(ranks: Ranks, plan: tuple[Transfer, ...]) -> float:
    taken = np.zeros_like(ranks.spare_bytes)
    for _, lender, size_bytes in plan:
        taken[lender] += size_bytes
    if (taken > ranks.spare_bytes).any():
        raise SystemExit("a plan gives a lender more than it has room for")
    return blocking_s(ranks, plan)


def figures() -> dict[str, float]:
    flow_ratios, greedy_ratios = [], []
    for ranks in (case(shape, n, seed) for shape in SHAPES for n in SIZES for seed in SEEDS):
        best_s = optimum(ranks)
        flow_ratios.append(checked_s(ranks, flow(ranks)) / best_s)
        greedy_ratios.append(checked_s(ranks, greedy(ranks)) / best_s)
    large = case("racks", 1024, 0)
    found = {
        "flow_vs_optimum": max(flow_ratios),
        "greedy_vs_optimum": max(greedy_ratios),
        "greedy_vs_optimum_mean": float(np.mean(greedy_ratios)),
        "plan_1024_s": elapsed_s(flow, large),
        "greedy_1024_s": elapsed_s(greedy, large),
    }
    with suppress(TimeoutError):
        found["lp_1024_s"] = elapsed_s(optimum, large, repeats=1)
    return found
