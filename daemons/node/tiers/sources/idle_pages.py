"""Heat from idle page tracking: mark a page frame as idle, wait, and see whether it still is."""

import mmap
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moorage.daemons.node.tiers.pages import PAGE_BYTES, Addresses
from moorage.daemons.node.tiers.sources.pagemap import FRAME, PRESENT, entries_of, own_entry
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
from moorage.policies.heat import Mask

BITMAP = Path("/sys/kernel/mm/page_idle/bitmap")
_FIRST_BLOCK_S = 5e-6


class IdlePages:
    windows_s = (250e-6, 0.064)
    spent_s = 0.0

    def __init__(self) -> None:
        self._block_s, self._draws = _FIRST_BLOCK_S, np.random.default_rng()
        if not BITMAP.exists():
            raise UnusableError("the kernel has no idle page tracking")
        with mmap.mmap(-1, PAGE_BYTES) as page:
            if not own_entry(page) & FRAME:
                raise UnusableError("idle page tracking needs CAP_SYS_ADMIN, to see page frames")
        try:
            self._bitmap = os.open(BITMAP, os.O_RDWR | os.O_CLOEXEC)
        except OSError as error:
            raise UnusableError(f"cannot open {BITMAP}: {error.strerror}") from None

    def capacity(self, window_s: float) -> int:
        return capacity_at(window_s, self._block_s)

    def read(self, probes: Sequence[Probe], window_s: float) -> list[Reading | None]:
        found = [self._frames(probe) for probe in probes]
        frames, is_huge = (np.concatenate(each) for each in zip(*found, strict=True))
        hits, real_s, busy_s = np.zeros(len(frames), np.float32), 0.0, 0.0
        with Flush(probes) as flush:
            for trial in frames.T:
                present = np.flatnonzero(trial)
                used, pass_s, took_s = self._try(trial[present], window_s, flush)
                hits[present] += used
                busy_s, real_s = busy_s + pass_s, real_s + took_s
        self._block_s = (self._block_s + busy_s / TRIALS / max(len(frames), 64)) / 2
        scale = (np.where(is_huge, 1, PAGES_A_BLOCK) * TRIALS / real_s).astype(np.float32)
        edges = np.cumsum([len(probe.starts) for probe in probes])[:-1]
        return list(map(of_live_trials, np.split(hits, edges), np.split(scale, edges)))

    def close(self) -> None:
        os.close(self._bitmap)

    def _try(self, frames: Addresses, window_s: float, flush: Flush) -> tuple[Mask, float, float]:
        """Which were used, the time that marking them took, and the window."""
        offsets = (frames // 64 * 8).tolist()
        bits = np.uint64(1) << (frames % 64).astype(np.uint64)
        began = time.monotonic()
        for offset, mark in zip(offsets, bits.view(np.dtype("V8")).tolist(), strict=True):
            os.pwrite(self._bitmap, mark, offset)
        pass_s = time.monotonic() - began
        flush()
        # The job may be waiting for this very CPU.
        time.sleep(max(window_s / 2, began + window_s - time.monotonic()))
        took_s = time.monotonic() - began
        words = b"".join([os.pread(self._bitmap, 8, at).ljust(8, b"\xff") for at in offsets])
        return np.frombuffer(words, np.uint64) & bits == 0, pass_s, took_s

    def _frames(self, probe: Probe) -> tuple[Addresses, Mask]:
        """A frame for each trial of each block, or 0, and which blocks are huge pages."""
        entries = entries_of(probe)
        frames = np.where(entries & PRESENT, entries & FRAME, 0).astype(np.int64)
        in_a_row = (frames - frames[:, :1] == np.arange(PAGES_A_BLOCK)).all(axis=1)
        is_huge = in_a_row & (frames[:, 0] % PAGES_A_BLOCK == 0)
        chosen = self._draws.integers(PAGES_A_BLOCK, size=(len(frames), TRIALS))
        # Only a huge page's first frame has the flag.
        chosen[is_huge] = 0
        return np.take_along_axis(frames, chosen, axis=1), is_huge
