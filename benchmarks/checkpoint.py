"""What a checkpoint costs a training job, beside DCP, torch.save, safetensors and the bare disk.

All write to one folder, in turns, and each figure is a median. docs/benchmarks.md has the rest.
"""

import argparse
import contextlib
import gc
import json
import math
import mmap
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import moorage

STEP_S, STEPS, SAVE_EVERY = 0.5, 100, 10
POOL_BYTES = 1 << 30
SMALL_POOL_BYTES = 256 << 20
SIZES_BYTES = (10**8, 10**9, 4 * 10**9)
Figures = dict[str, float]


class Training:
    """distilgpt2 with AdamW. A step waits as on a device, which also does the update."""

    def __init__(self, *, fresh: bool = False) -> None:
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        for _ in range(0 if fresh else 2):
            tokens = torch.randint(50257, (1, 8))
            self.model(tokens, labels=tokens).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.state.items()}

    def size_bytes(self) -> int:
        return 3 * sum(parameter.nbytes for parameter in self.model.parameters())

    def step(self, fence: Callable[[], object] = lambda: None) -> float:
        """Returns how long the update took, which with no gradients is the fence alone."""
        time.sleep(STEP_S)
        return timed(fence) + timed(self.optimizer.step)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def time_after(work: Callable[[], object]) -> float:
    work()
    return time.perf_counter()


def in_turns(rounds: int, **runs: Callable[[], float]) -> Figures:
    """Medians, and under NAME_first the round that came before those."""
    seen = defaultdict(list)
    for _ in range(rounds + 1):
        for name, run in runs.items():
            settle()
            seen[name].append(run())
    print(json.dumps({k: [round(s, 4) for s in v] for k, v in seen.items()}), file=sys.stderr)
    firsts = {f"{name}_first": times[0] for name, times in seen.items()}
    return firsts | {name: statistics.median(times[1:]) for name, times in seen.items()}


def settle() -> None:
    """So that nobody pays for the deletions of the one before."""
    time.sleep(0.3)
    os.sync()


def new_room(size_bytes: int, flags: int = mmap.MAP_PRIVATE) -> mmap.mmap:
    room = mmap.mmap(-1, size_bytes + -size_bytes % 4096, flags)
    if flags == mmap.MAP_PRIVATE:
        room.madvise(mmap.MADV_HUGEPAGE)
    return room


def warm_room(size_bytes: int, flags: int = mmap.MAP_PRIVATE) -> mmap.mmap:
    room = new_room(size_bytes, flags)
    torch.frombuffer(room, dtype=torch.int32).random_()
    return room


def raw_write(path: Path, data: mmap.mmap) -> float:
    path.unlink(missing_ok=True)
    settle()
    began = time.perf_counter()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    done = 0
    while done < len(data):  # One call, up to the kernel's 2 GiB.
        done += os.write(fd, memoryview(data)[done:])
    os.fsync(fd)
    os.close(fd)
    return time.perf_counter() - began


def raw_read(path: Path, room: mmap.mmap) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        assert file.readinto(room) == len(room)


def synced(path: Path, write: Callable[[Path], object]) -> float:
    path.unlink(missing_ok=True)
    settle()
    began = time.perf_counter()
    write(path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return time.perf_counter() - began


def forget(path: Path) -> None:
    """Drop files from the page cache."""
    for each in filter(Path.is_file, [path, *path.rglob("*")]):
        with each.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_restore(folder: Path, state: Any) -> float:
    """From the constructor on, as a restarted job pays it."""
    forget(folder)
    began = time.perf_counter()
    with moorage.Checkpointer(folder) as ckpt:
        assert ckpt.restore(state) == 1
        assert set(ckpt.restored_from) == {"shared"}
        return time.perf_counter() - began


@contextlib.contextmanager
def checkpointer(folder: Path, pool: int | None = POOL_BYTES) -> Iterator[moorage.Checkpointer]:
    shutil.rmtree(folder, ignore_errors=True)
    with moorage.Checkpointer(folder, every=math.inf, pool=pool) as ckpt:
        ckpt.restore({})
        yield ckpt


class Dcp:
    """The quickest set-up that its documentation offers on a CPU. It syncs its files."""

    def __init__(self, folder: Path, job: Training) -> None:
        self._folder, self._job = folder, job
        self._stager = DefaultStager(StagingOptions(False, False, True, False))
        self.blocked_s: list[float] = []

    def save(self) -> float:
        shutil.rmtree(self._folder, ignore_errors=True)
        settle()
        began = time.perf_counter()
        writer = dcp.FileSystemWriter(self._folder, thread_count=2)
        saving: Any = dcp.async_save(
            self._job.state_dict(), storage_writer=writer, async_stager=self._stager, no_dist=True
        )
        called_s = time.perf_counter() - began
        with ThreadPoolExecutor() as thread:
            durable_at = thread.submit(time_after, saving.upload_completion.result)
            # It copies in the background too, and the job waits for that before its update.
            self.blocked_s.append(called_s + self._job.step(saving.staging_completion.result))
        return durable_at.result() - began


def saving(home: Path, job: Training, rounds: int) -> Figures:
    data, shared = warm_room(job.size_bytes()), warm_room(job.size_bytes(), mmap.MAP_SHARED)
    peer, blocked_s = Dcp(home / "dcp", job), []

    def copy() -> None:
        shared[:] = data

    def save() -> float:
        began = time.perf_counter()
        save = ckpt.save(1, job.state)
        called_s = time.perf_counter() - began
        with ThreadPoolExecutor() as thread:
            # The wait is in another thread, so that the step cannot hide or lengthen it.
            durable_at = thread.submit(time_after, save.wait)
            blocked_s.append(called_s + job.step())
        return durable_at.result() - began

    with checkpointer(home / "moorage") as ckpt:
        job.step()
        job.step()
        s = in_turns(
            rounds,
            copy=lambda: timed(copy),
            raw=lambda: raw_write(home / "raw", data),
            durable=save,
            torch_save=lambda: synced(home / "pt", lambda path: torch.save(job.state_dict(), path)),
            dcp=peer.save,
        )
    print(json.dumps({"blocked": blocked_s, "dcp_blocked": peer.blocked_s}), file=sys.stderr)
    blocked, dcp_blocked = (statistics.median(each[1:]) for each in (blocked_s, peer.blocked_s))
    return {
        "blocked_vs_copy": blocked / s["copy"],
        "blocked_speedup_vs_dcp": dcp_blocked / blocked,
        "durable_vs_raw": s["durable"] / s["raw"],
        "durable_speedup_vs_torch_save": s["torch_save"] / s["durable"],
        "durable_speedup_vs_dcp": s["dcp"] / s["durable"],
        "first_blocked_vs_copy": blocked_s[0] / s["copy"],
        "first_blocked_speedup_vs_dcp": peer.blocked_s[0] / blocked_s[0],
        "first_durable_vs_raw": s["durable_first"] / s["raw"],
        "blocked_s": blocked,
        "dcp_blocked_s": dcp_blocked,
    } | {f"{name}_s": s[name] for name in ("copy", "raw", "durable", "torch_save", "dcp")}


def restoring(home: Path, job: Training, rounds: int) -> Figures:
    with checkpointer(folder := home / "moorage") as ckpt:
        ckpt.save(1, job.state)
    raw_write(home / "raw", room := warm_room(job.size_bytes()))
    fresh = Training(fresh=True)

    def into_fresh_optimizer() -> float:
        optimizer = torch.optim.AdamW(fresh.model.parameters(), fused=True)
        return cold_restore(folder, fresh.state | {"optimizer": optimizer})

    s = in_turns(
        rounds,
        raw=lambda: timed(lambda: raw_read(home / "raw", room)),
        raw_new=lambda: timed(lambda: raw_read(home / "raw", new_room(len(room)))),
        restore=into_fresh_optimizer,
        in_place=lambda: cold_restore(folder, job.state),
    )
    assert all(map(torch.equal, fresh.model.parameters(), job.model.parameters()))
    return {
        "restore_vs_raw": s["restore"] / s["raw"],
        "restore_in_place_vs_raw": s["in_place"] / s["raw"],
        "restore_vs_raw_into_new_memory": s["restore"] / s["raw_new"],
        "restore_s": s["restore"],
        "raw_read_s": s["raw"],
    }


def slowdown(home: Path, job: Training, rounds: int) -> Figures:
    """From the constructor to the end of the last flush, which no step hides."""

    def train_and_save() -> None:
        with checkpointer(home / "steps") as ckpt:
            for step in range(1, STEPS + 1):
                job.step()
                ckpt.tick(step, job.state)
                if step % SAVE_EVERY == 0:
                    ckpt.save(step, job.state)

    plain_s = timed(lambda: [job.step() for _ in range(STEPS)])
    return {"step_slowdown": timed(train_and_save) / plain_s}


def status_bytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(f"{field}:")).split()[1])


def extra_bytes(home: Path, job: Training, pool_bytes: int) -> int:
    """By the kernel's high-water marks: this process with the pool, and the rest of the flusher."""
    this = os.getpid()
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes(this, "VmRSS")
    with checkpointer(home / "moorage", pool_bytes) as ckpt:
        for _ in range(3):
            save = ckpt.save(1, job.state)
            job.step()
        save.wait()
        (flusher,) = (
            child.pid
            for child in psutil.Process().children()
            if "moorage.checkpoint.flusher" in child.cmdline()
        )
        rest = status_bytes(flusher, "VmHWM") - status_bytes(flusher, "RssShmem")
        return status_bytes(this, "VmHWM") - before + rest


def memory(home: Path, job: Training, rounds: int) -> Figures:
    return {
        "extra_memory_vs_pool": extra_bytes(home, job, POOL_BYTES) / POOL_BYTES,
        "extra_memory_vs_small_pool": extra_bytes(home, job, SMALL_POOL_BYTES) / SMALL_POOL_BYTES,
    }


def per_byte(home: Path, size_bytes: int, rounds: int) -> tuple[float, float]:
    """Seconds a GB, to save and to restore."""
    state = {str(index): torch.rand(size_bytes // 400) for index in range(100)}
    with checkpointer(folder := home / "moorage", pool=None) as ckpt:
        s = in_turns(rounds, save=lambda: timed(lambda: ckpt.save(1, state).wait()))
    s |= in_turns(rounds, restore=lambda: cold_restore(folder, state))
    return s["save"] * 1e9 / size_bytes, s["restore"] * 1e9 / size_bytes


def sizes(home: Path, job: Training, rounds: int) -> Figures:
    saves, restores = zip(*(per_byte(home, size, rounds) for size in SIZES_BYTES), strict=True)
    return {
        "per_byte_spread": max(saves) / min(saves),
        "restore_per_byte_spread": max(restores) / min(restores),
    }


def small(home: Path, job: Training, rounds: int) -> Figures:
    state = {f"layer.{index}.weight": torch.rand(1024) for index in range(10_000)}
    folder, path = home / "moorage", home / "safetensors"

    def load() -> None:
        for name, tensor in safetensors.torch.load_file(path).items():
            state[name].copy_(tensor)

    with checkpointer(folder) as ckpt:
        s = in_turns(
            rounds,
            save=lambda: timed(lambda: ckpt.save(1, state).wait()),
            peer_save=lambda: synced(path, lambda path: safetensors.torch.save_file(state, path)),
        )
    s |= in_turns(
        rounds,
        restore=lambda: cold_restore(folder, state),
        peer_restore=lambda: (forget(path), timed(load))[1],
    )
    return {
        "small_vs_safetensors": s["save"] / s["peer_save"],
        "small_restore_vs_safetensors": s["restore"] / s["peer_restore"],
    }


PARTS = {part.__name__: part for part in (memory, saving, restoring, slowdown, sizes, small)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--dir", help="on the disk to measure, with 16 GB free; O_DIRECT must work")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    job = Training()
    # Or full collections, which walk all of torch, would fall on the peers' calls at random.
    gc.freeze()
    figures: Figures = {"state_bytes": job.size_bytes()}
    for name in options.only:
        with tempfile.TemporaryDirectory(prefix="moorage-", dir=options.dir) as home:
            figures |= PARTS[name](Path(home), job, options.rounds)
    figures = {name: round(value, 4) for name, value in figures.items()}
    print(
        json.dumps(figures) if options.json else "\n".join(f"{k:32}{v}" for k, v in figures.items())
    )


if __name__ == "__main__":
    main()
