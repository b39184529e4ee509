"""Heat from DAMON, used as a sampler of fixed blocks.

Its adaptive regions blur scattered data, and a grid over all of a job makes each window so long
that every huge page is hit. So each look starts it afresh on a few blocks.
"""

import contextlib
import errno
import os
import resource
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moorage.daemons.node import processes
from moorage.daemons.node.tiers.pages import PAGE_BYTES
from moorage.daemons.node.tiers.sources.source import (
    PAGES_A_BLOCK,
    TRIALS,
    Probe,
    Reading,
    UnusableError,
    capacity_at,
    of_live_trials,
)
from moorage.daemons.node.tiers.sources.tlb import Flush

KDAMONDS = Path("/sys/kernel/mm/damon/admin/kdamonds")
_CONTEXT = "0/contexts/0"
_INTERVALS = f"{_CONTEXT}/monitoring_attrs/intervals"
# It has no effect on fixed ranges, so it can say whose the context is.
_MARK = f"{_INTERVALS}/update_us"
_SCHEME = f"{_CONTEXT}/schemes/0"
# Its files answer EBUSY while the kernel's thread holds their lock.
_BUSY_S = 2
_FIRST_BLOCK_S = 2e-6


class Damon:
    """The kernel has one set of contexts, which this takes only if empty or marked as ours."""

    windows_s = (62.5e-6, 0.064)

    def __init__(self, mark: int) -> None:
        self.spent_s, self._block_s, self._mark = 0.0, _FIRST_BLOCK_S, mark
        self._shape: list[int] = []
        # Opening costs far more than writing. For each target, its regions' starts and ends.
        self._edges: list[list[int]] = []
        try:
            self._folder = os.open(KDAMONDS, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
        except OSError:
            raise UnusableError("the kernel has no DAMON") from None
        try:
            self._claim()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise UnusableError(f"DAMON cannot be set up: {error.strerror}") from None
            raise

    def capacity(self, window_s: float) -> int:
        return capacity_at(window_s, self._block_s)

    def read(self, probes: Sequence[Probe], window_s: float) -> list[Reading | None]:
        if not self._is_ours():
            raise UnusableError("another program has taken DAMON over")
        count = sum(len(probe.starts) for probe in probes)
        sleep_us = int(max(window_s - count * self._block_s, window_s / 2) * 1e6)
        try:
            self._aim(probes, sleep_us)
            with Flush(probes) as flush:
                real_s = self._sample(count, sleep_us / 1e6, flush)
            hits = self._hits(count)
        except (OSError, ValueError) as error:
            self._shape = []
            if getattr(error, "errno", None) == errno.EBUSY:
                raise UnusableError("DAMON is held by one of the kernel's own modules") from None
            if any(processes.started(probe.pid) is None for probe in probes):
                return [None] * len(probes)
            raise UnusableError(f"DAMON failed: {error}") from None
        parts = np.split(hits, np.cumsum([len(probe.starts) for probe in probes])[:-1])
        return [
            of_live_trials(
                part, np.full_like(part, (1 if probe.is_huge else PAGES_A_BLOCK) / real_s)
            )
            for probe, part in zip(probes, parts, strict=True)
        ]

    def close(self) -> None:
        self._close_edges()
        with contextlib.suppress(OSError):
            if self._is_ours():
                self._stop()
                self._write("nr_kdamonds", 0)
        os.close(self._folder)

    def _claim(self) -> None:
        if self._is_ours():
            self._stop()
        elif self._read("nr_kdamonds"):
            raise UnusableError("another program is using DAMON")
        for name in ("nr_kdamonds", "0/contexts/nr_contexts"):
            self._write(name, 1)
        self._write(_MARK, self._mark)
        self._write(f"{_CONTEXT}/operations", "fvaddr")
        self._write(f"{_CONTEXT}/schemes/nr_schemes", 1)
        if not (KDAMONDS / _SCHEME / "tried_regions").exists():
            raise UnusableError("DAMON shows no results before Linux 6.2")
        self._write(f"{_SCHEME}/action", "stat")
        for name, bits in (("sz", 62), ("nr_accesses", 30), ("age", 30)):
            self._write(f"{_SCHEME}/access_pattern/{name}/max", 1 << bits)

    def _is_ours(self) -> bool:
        try:
            return self._read("nr_kdamonds") == 1 and self._read(_MARK) == self._mark
        except OSError:
            return False

    def _aim(self, probes: Sequence[Probe], sleep_us: int) -> None:
        shape, targets = [len(probe.starts) for probe in probes], f"{_CONTEXT}/targets"
        if shape != self._shape:
            self._close_edges()
            self._write(f"{targets}/nr_targets", len(probes))
            for index, count in enumerate(shape):
                self._write(f"{targets}/{index}/regions/nr_regions", count)
            self._shape, self._edges = shape, [[] for _ in shape]
        for index, probe in enumerate(probes):
            self._write(f"{targets}/{index}/pid_target", probe.pid)
            # Regions that do not touch are never merged.
            ends = np.maximum(probe.ends - PAGE_BYTES, probe.starts + PAGE_BYTES)
            self._put_edges(index, np.column_stack([probe.starts, ends]).ravel().tolist())
        # With no more allowed, none is split.
        for bound in ("min", "max"):
            self._write(f"{_CONTEXT}/monitoring_attrs/nr_regions/{bound}", max(3, sum(shape)))
        self._write(f"{_INTERVALS}/sample_us", sleep_us)
        self._write(f"{_INTERVALS}/aggr_us", sleep_us * TRIALS)
        # From Linux 6.7, results are of the latest trials, and need not wait for an aggregation.
        with contextlib.suppress(FileNotFoundError):
            self._write(f"{_SCHEME}/apply_interval_us", sleep_us)

    def _put_edges(self, target: int, addresses: list[int]) -> None:
        kept = self._edges[target]
        for fd, address in zip(kept, addresses, strict=False):
            os.write(fd, b"%d" % address)
        spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - sum(map(len, self._edges))
        regions = os.open(f"{_CONTEXT}/targets/{target}/regions", os.O_PATH, dir_fd=self._folder)
        try:
            for count, index in enumerate(range(len(kept), len(addresses))):
                name = (b"%d/end" if index % 2 else b"%d/start") % (index // 2)
                kept.append(fd := os.open(name, os.O_WRONLY, dir_fd=regions))
                os.write(fd, b"%d" % addresses[index])
                if count >= spare:
                    os.close(kept.pop())
        finally:
            os.close(regions)

    def _close_edges(self) -> None:
        while self._edges:
            for fd in self._edges.pop():
                os.close(fd)

    def _sample(self, count: int, sleep_s: float, flush: Flush) -> float:
        """Returns the length of a window as it turned out."""
        self._write("0/state", "on")
        try:
            pid, began = self._read("0/pid"), time.monotonic()
            # A pass that waits for a CPU stretches its window.
            with contextlib.suppress(PermissionError):
                os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0))
            passes, window_s = 0, sleep_s + count * self._block_s
            while passes <= TRIALS:
                until = time.monotonic() + (TRIALS + 1 - passes) * window_s
                while (flushed_at := time.monotonic()) < until:
                    flush()
                    # The job may be waiting for this very CPU.
                    time.sleep(max(window_s / 2, flushed_at + window_s - time.monotonic()))
                # It sleeps once a pass.
                passes = int(processes.status_of(pid)[b"voluntary_ctxt_switches"][0])
            cycle_s, pass_s = (time.monotonic() - began) / passes, _cpu_s(pid) / passes / 2
            self._write("0/state", "update_schemes_tried_regions")
            self.spent_s += _cpu_s(pid)
        finally:
            self._stop()
            # Or what was cleared last would stay so.
            flush()
        self._block_s = (self._block_s + max(pass_s / max(count, 64), 1e-8)) / 2
        return max(cycle_s - pass_s, sleep_s)

    def _hits(self, count: int) -> np.ndarray:
        folder = f"{_SCHEME}/tried_regions"
        # Some kernels number them with gaps.
        names = sorted(filter(str.isdecimal, os.listdir(KDAMONDS / folder)), key=int)
        if len(names) < count:
            raise ValueError(f"it gave {len(names)} of {count} regions")
        regions = os.open(folder, os.O_PATH, dir_fd=self._folder)
        try:
            hits = [_get(regions, f"{name}/nr_accesses") for name in names[:count]]
        finally:
            os.close(regions)
        return np.minimum(hits, TRIALS).astype(np.float32)

    def _stop(self) -> None:
        try:
            self._write("0/state", "off")
        except OSError as error:
            # It ends by itself with its last process.
            if error.errno not in (errno.EPERM, errno.EINVAL):
                raise

    def _write(self, name: str, value: int | str) -> None:
        give_up = time.monotonic() + _BUSY_S
        while True:
            try:
                return _put(self._folder, name.encode(), str(value).encode())
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > give_up:
                    raise
            time.sleep(0.01)

    def _read(self, name: str) -> int:
        return _get(self._folder, name)


def release(mark: int) -> None:
    """Stops and removes the context of a placer that was killed."""
    with contextlib.suppress(OSError, UnusableError):
        if int((KDAMONDS / _MARK).read_text()) == mark:
            Damon(mark).close()


def _put(folder: int, name: bytes, value: bytes) -> None:
    fd = os.open(name, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(fd, value)
    finally:
        os.close(fd)


def _get(folder: int, name: str) -> int:
    fd = os.open(name, os.O_RDONLY, dir_fd=folder)
    try:
        return int(os.read(fd, 32))
    finally:
        os.close(fd)


def _cpu_s(pid: int) -> float:
    """By the clock that clock_getcpuclockid() names."""
    return time.clock_gettime(~pid << 3 | 2)
