"""Set-up plus blocked time of a short run: touching in the background, first, or never."""

import functools
import itertools
import time
from pathlib import Path

from history_fields import (
    EVERY,
    MB,
    Figures,
    medians,
    new_solver,
    scratch,
    slow_folder,
)
from throttled import measured_rates

import moorage
from tests.history.cases import history_with

# With the default cache of 256 MiB, which the first fills to a quarter and the last to the brim.
SNAPSHOTS = (64, 128, 256)
RATE, ROUNDS = 300 * MB, 7
Untouched = history_with(touch=lambda host, is_closed: None)


def blocked_s(kind: str, count: int, shared: Path) -> float:
    steps = itertools.islice(new_solver().forward(), 0, count * EVERY, EVERY)
    with scratch(shared) as folder:
        began = time.perf_counter()
        with (moorage.History if kind == "ours" else Untouched)(folder) as history:
            if kind == "first":
                history._engine.store.host.touch_all(lambda: False)
            waited_s = time.perf_counter() - began
            for index, field in enumerate(steps):
                began = time.perf_counter()
                history.put(index, field)
                waited_s += time.perf_counter() - began
    return waited_s


def figures() -> Figures:
    found, speedups = {}, []
    with slow_folder(RATE) as shared:
        found["start_write_mb_per_s"] = measured_rates(shared)[0] / MB
        for count in SNAPSHOTS:
            kinds = ("ours", "first", "never")
            each = medians(
                {k: functools.partial(blocked_s, k, count, shared) for k in kinds}, ROUNDS
            )
            found |= {f"start_{count}_s_{kind}": seconds for kind, seconds in each.items()}
            speedups.append(min(each["first"], each["never"]) / each["ours"])
    return found | {"start_speedup": min(speedups)}
