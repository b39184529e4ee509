"""A folder that is really slow: throttled.c, mounted for the length of a `with` block."""

import contextlib
import mmap
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")
INSTALL = "apt-get install gcc libfuse3-dev"
CALL_BYTES = 1 << 20
TRANSFER_S = 0.5


@contextlib.contextmanager
def throttled(backing: Path, bytes_per_s: float, latency_s: float = 0.0) -> Iterator[Path]:
    """Yields a view of `backing` in which all reads and writes, by any process, share one rate.

    Each request, of at most 1 MiB, also waits `latency_s`, while others use the device. Calls
    that move no data are not slowed. Leave `backing` itself alone meanwhile. It holds about as
    many files as `ulimit -Hn` allows.
    """
    if not (bytes_per_s > 0 and latency_s >= 0):
        raise ValueError(
            f"{bytes_per_s=}, {latency_s=}: give a rate over 0, a latency of 0 or more"
        )
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise RuntimeError(f"cannot open /dev/fuse: run as root, with FUSE, after `{INSTALL}`")
    with contextlib.ExitStack() as stack:
        with tempfile.TemporaryDirectory(prefix="throttled-build-") as build:
            program = _compile(Path(build))
            point = Path(tempfile.mkdtemp(prefix="throttled-"))
            stack.callback(_remove, point)
            # In its own session, it outlives a kill of our process group, and unmounts.
            server = subprocess.Popen(
                [program, backing, point, str(bytes_per_s), str(latency_s)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            stack.enter_context(server)
            stack.callback(server.terminate)
            if not server.stdout.readline():
                raise RuntimeError(f"could not mount {backing} through FUSE; the reason is above")
        yield point


def measured_rates(folder: Path) -> tuple[float, float]:
    """Bytes a second of one sequential write with its fsync, and of reading that back."""
    # Aligned, so that a call is one request.
    block = mmap.mmap(-1, CALL_BYTES)
    block.write(os.urandom(CALL_BYTES))
    with block, tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        size_bytes, began = 0, time.perf_counter()
        while time.perf_counter() - began < TRANSFER_S:
            size_bytes += file.write(block)
        os.fsync(file.fileno())
        write_s = time.perf_counter() - began

        # For a folder that is not throttled, and so has a page cache.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        began = time.perf_counter()
        while file.tell() < size_bytes:
            file.readinto(block)
        return size_bytes / write_s, size_bytes / (time.perf_counter() - began)


def _compile(folder: Path) -> Path:
    program = folder / "throttled"
    compiler = shlex.split(f"{os.environ.get('CC') or 'cc'} {os.environ.get('CPPFLAGS', '')}")
    argv = [*compiler, "-O2", "-pthread", "-o", program, SOURCE, "-lfuse3", "-lm"]
    try:
        subprocess.run(argv, capture_output=True, text=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", error)
        raise RuntimeError(f"cannot build {SOURCE.name}; try `{INSTALL}`\n{said}") from None
    return program


def _remove(point: Path) -> None:
    """The server does this itself, unless it was killed or never mounted."""
    if point.name in os.listdir(point.parent):
        subprocess.run(["umount", "--lazy", point], capture_output=True, check=False)
        point.rmdir()
