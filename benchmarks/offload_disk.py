"""The disk's own rates, with O_DIRECT, and the check that the kernel counts its bytes."""

import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import offload_counters as counters

CALL_BYTES = 8 << 20
FILE_BYTES = 1 << 30
THREADS = 4
ROUNDS = 3
REMEDY = "give --dir a folder on a local disk, not in memory"


def raw_rates(folder: Path) -> tuple[float, float]:
    """Bytes a second of overwriting a file, as steps do, and of reading it."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        try:
            fd = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        except OSError as error:
            raise SystemExit(f"{folder}: no O_DIRECT ({error.strerror}); {REMEDY}") from None
    try:
        os.posix_fallocate(fd, 0, FILE_BYTES)
        _rate(fd, os.pwritev, "write_bytes")
        writes = [_rate(fd, os.pwritev, "write_bytes") for _ in range(ROUNDS)]
        reads = [_rate(fd, os.preadv, "read_bytes") for _ in range(ROUNDS)]
    finally:
        os.close(fd)
    return statistics.median(writes), statistics.median(reads)


def _rate(fd: int, move: Callable[[int, list[mmap.mmap], int], int], counter: str) -> float:
    blocks = [mmap.mmap(-1, CALL_BYTES, mmap.MAP_PRIVATE) for _ in range(THREADS)]
    for block in blocks:
        # Huge pages make for fewer and larger requests.
        block.madvise(mmap.MADV_HUGEPAGE)
        block.write(os.urandom(CALL_BYTES))

    def lane(index: int) -> int:
        offsets = range(index * CALL_BYTES, FILE_BYTES, THREADS * CALL_BYTES)
        return sum(move(fd, [blocks[index]], offset) for offset in offsets)

    [before], began = counters.io_bytes(counter), time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        moved = sum(pool.map(lane, range(THREADS)))
    rate = moved / (time.perf_counter() - began)
    if (counted := counters.io_bytes(counter)[0] - before) < moved:
        raise SystemExit(f"the kernel's {counter} counted {counted} of {moved} bytes; {REMEDY}")
    return rate
