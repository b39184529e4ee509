"""How much of two throttled paths' summed rate the optimizer's steps use."""

import contextlib
import mmap
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import offload_counters as counters
from offload_model import WithMoorage
from throttled import CALL_BYTES, measured_rates, throttled

MB = 10**6
# Any faster, and FUSE's own work would crowd the update off two cores.
RATES = 300 * MB, 150 * MB
# The optimizer learns the rates from its own steps.
LEARNING_STEPS = 3
STEPS = 4
# Enough to leave the optimizer less of the first path than the second has.
NEIGHBOURS = 12


def figures(home: Path) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        paths = [
            stack.enter_context(throttled(Path(tempfile.mkdtemp(dir=home)), rate)) for rate in RATES
        ]
        first, second = map(_rate_of, paths)
        job = WithMoorage()
        job.attach(*paths)
        stack.callback(job.optimizer.close)
        # One gradient serves for all steps, since only their transfers are measured.
        job.backward(job.forward())

        def learn() -> float:
            """Returns the first path's share of what is stored."""
            for _ in range(LEARNING_STEPS):
                job.optimizer.step()
            stored = [job.optimizer.placement[str(path)] for path in paths]
            return stored[0] / sum(stored)

        share = learn()
        moved_bytes, rate = _measured_steps(job)
        with _crowded(paths[0]):
            crowded_share = learn()
        learn()
        _, rate_after = _measured_steps(job)
    # On busy cores, one stream reads a path as slower than it is, which would flatter.
    summed = max(first + second, sum(RATES))
    return {
        "multipath_efficiency": rate / summed,
        "multipath_efficiency_after_change": rate_after / summed,
        # Needless transfers would raise the efficiency, and show here.
        "multipath_bytes_per_param": moved_bytes / job.params,
        "first_path_mb_per_s": first / MB,
        "second_path_mb_per_s": second / MB,
        "first_path_share": share,
        "first_path_share_crowded": crowded_share,
    }


def _rate_of(path: Path) -> float:
    return max(statistics.harmonic_mean(measured_rates(path)) for _ in range(3))


def _measured_steps(job: WithMoorage) -> tuple[float, float]:
    """The median bytes of a step, and bytes a second. FUSE is no block device, so `rchar`."""
    sizes, rates = [], []
    for _ in range(STEPS):
        before, began = counters.own_call_bytes(), time.perf_counter()
        job.optimizer.step()
        step_s = time.perf_counter() - began
        sizes.append(counters.own_call_bytes() - before)
        rates.append(sizes[-1] / step_s)
    return statistics.median(sizes), statistics.median(rates)


@contextlib.contextmanager
def _crowded(path: Path) -> Iterator[None]:
    """Other readers make `path` the slower one for the length of the block."""
    is_over = threading.Event()

    def read() -> None:
        with mmap.mmap(-1, CALL_BYTES) as block, tempfile.TemporaryFile(dir=path) as file:
            os.pwrite(file.fileno(), block, 0)
            while not is_over.is_set():
                os.preadv(file.fileno(), [block], 0)

    with ThreadPoolExecutor(NEIGHBOURS) as pool:
        readers = [pool.submit(read) for _ in range(NEIGHBOURS)]
        try:
            yield
        finally:
            is_over.set()
    for reader in readers:
        reader.result()
