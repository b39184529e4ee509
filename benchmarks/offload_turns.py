"""What taking turns on an offload path costs, on a throttled folder. Needs FUSE, as root."""

import argparse
import contextlib
import json
import mmap
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from throttled import throttled

from moorage.offload.turns import Turns

BYTES_PER_S = 400e6
LATENCY_S = 0.0005
TRANSFER_BYTES = 4 << 20
THREADS = 4
START_S = 1.5
RUN_S = 4


def transfer(folder: Path, begin_at: float) -> int:
    """The bytes that one process writes in RUN_S."""
    turns = Turns(folder.stat().st_dev)

    def write(_: int) -> int:
        size_bytes, block = 0, mmap.mmap(-1, TRANSFER_BYTES)
        with tempfile.TemporaryFile(dir=folder) as file:
            time.sleep(max(0, begin_at - time.monotonic()))
            while True:
                with turns.held():
                    written = os.pwrite(file.fileno(), block, 0)
                if time.monotonic() > begin_at + RUN_S:
                    return size_bytes
                size_bytes += written

    with ThreadPoolExecutor(THREADS) as threads:
        return sum(threads.map(write, range(THREADS)))


def run(folder: Path, processes: int) -> dict[str, float]:
    begin_at = time.monotonic() + START_S
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        sizes = list(pool.map(transfer, [folder] * processes, [begin_at] * processes))
    return {"mb_per_s": sum(sizes) / RUN_S / 1e6, "least_share": min(sizes) / sum(sizes)}


@contextlib.contextmanager
def node_daemon(folder: Path) -> Iterator[None]:
    # Bound and not listening, so that the daemon finds no planner, and nobody else's.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (folder / "moorage.toml").write_text(
            f'[cluster]\nslurm_user = "{os.getuid()}"\nslurmd_user = "{os.getuid()}"\n'
            f'[planner]\nhost = "127.0.0.1"\nport = {closed.getsockname()[1]}\n'
            f'[node]\nrun_dir = "{folder}/run"\n[containers]\ncache_dir = "{folder}/images"\n'
        )
        os.environ["MOORAGE_CONFIG"] = str(folder / "moorage.toml")
        os.environ |= {"MOORAGE_SOCKET": f"{folder}/run/node.sock", "SLURM_JOB_ID": "1"}
        argv = [sys.executable, "-m", "moorage", "daemon", "node"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
            try:
                # Its first audit line.
                if not daemon.stdout.readline():
                    raise RuntimeError("the node daemon did not start")
                yield
            finally:
                daemon.terminate()


def uncontended_us(folder: Path) -> float:
    turns, began = Turns(folder.stat().st_dev), time.perf_counter()
    for _ in range(1_000_000):
        with turns.held():
            pass
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    indent = None if parser.parse_args().json else 2
    os.environ.pop("SLURM_JOB_ID", None)
    with (
        tempfile.TemporaryDirectory() as backing,
        tempfile.TemporaryDirectory() as site,
        throttled(Path(backing), BYTES_PER_S, LATENCY_S) as folder,
    ):
        figures: dict[str, object] = {f"own_queue_{n}": run(folder, n) for n in (1, 2, 4)}
        with node_daemon(Path(site)):
            figures |= {f"node_daemon_{n}": run(folder, n) for n in (1, 2, 4)}
            figures["uncontended_us"] = uncontended_us(folder)
    print(json.dumps(figures, indent=indent))


if __name__ == "__main__":
    main()
