"""A made-up log, to try the simulator on: a busy machine of 1,024 nodes for 90 days."""

import numpy as np

from moorage.simulation.trace import Trace

NODES = 1024
_DAYS = 90
_LOAD = 0.85
# Narrow jobs are the commonest, and wide ones do most of the work.
_SIZES = 2 ** np.arange(10)
_SIZE_WEIGHTS = np.array([14, 8, 10, 12, 14, 14, 12, 9, 5, 2])
_LIMITS_S = 3600 * np.array([0.5, 1, 2, 4, 6, 12, 24])
_LIMIT_WEIGHTS = np.array([15, 20, 15, 15, 12, 13, 10])
_ACCOUNTS = ("climate", "fusion", "genomics", "materials", "vision", "beamline")


def synthetic_trace() -> Trace:
    """Always the same."""
    rng = np.random.default_rng(0)
    # More than are needed; the load decides how many are kept.
    size = rng.choice(_SIZES, 50_000, p=_SIZE_WEIGHTS / _SIZE_WEIGHTS.sum())
    limit_s = rng.choice(_LIMITS_S, len(size), p=_LIMIT_WEIGHTS / _LIMIT_WEIGHTS.sum())
    # A fifth run to their limit.
    run_s = np.ceil(limit_s * np.minimum(1, rng.uniform(0.01, 1.25, len(size))))
    jobs = int((size * run_s).cumsum().searchsorted(_LOAD * NODES * _DAYS * 86400))
    # Most are submitted by day.
    hour = rng.normal(13, 5, jobs) % 24
    submit = np.sort(np.floor(86400 * rng.integers(_DAYS, size=jobs) + 3600 * hour))
    users = rng.integers(4 * len(_ACCOUNTS), size=jobs).tolist()
    return Trace(
        format="synthetic",
        ids=[str(number) for number in range(1, jobs + 1)],
        submit=submit,
        wait_s=np.full(jobs, np.nan),
        run_s=run_s[:jobs],
        limit_s=limit_s[:jobs],
        size=size[:jobs],
        labels={
            "user": [f"user{user + 1}" for user in users],
            "account": [_ACCOUNTS[user // 4] for user in users],
        },
        capacity=NODES,
    )
