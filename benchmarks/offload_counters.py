"""What the kernel says of this process and its descendants: their I/O, memory and page cache."""

import contextlib
import ctypes
import gc
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_SHARED_MEMORY = "/memfd:", "/dev/shm/"


def family() -> list[Path]:
    """The folders in /proc of this process and of its living descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [os.getpid()]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return [Path("/proc", str(pid)) for pid in found]


def io_bytes(*names: str) -> list[int]:
    """A process's counters include its threads, and the children that it has waited for."""
    processes = family()
    return [sum(_field(process / "io", name) for process in processes) for name in names]


def own_call_bytes() -> int:
    """Of this process's calls to read and write. A FUSE server that it started is left out."""
    return sum(_field(Path("/proc/self/io"), name) for name in ("rchar", "wchar"))


def reset_peak() -> None:
    """Freed heap goes back first, or later allocations would hide in it."""
    gc.collect()
    _libc.malloc_trim(0)
    for process in family():
        (process / "clear_refs").write_text("5")


def peak_bytes() -> int:
    """It includes shared memory that is mapped."""
    return sum(_field(process / "status", "VmHWM") for process in family()) << 10


def shared_bytes() -> int:
    """Of shared memory that is held open, and may not be mapped."""
    return sum(link.stat().st_blocks * 512 for link in _open_files(_SHARED_MEMORY))


def page_cache_bytes(folder: Path) -> int:
    """Of the files in `folder`, with a name or without."""
    files = [*folder.rglob("*"), *_open_files(f"{folder}/")]
    distinct = {file.stat().st_ino: file for file in files if file.is_file()}
    return sum(_cached_bytes(file) for file in distinct.values())


def buffered_files(folder: Path) -> list[str]:
    """Those in `folder` that hold data, and are open without O_DIRECT."""
    return [
        os.readlink(link)
        for link in _open_files(f"{folder}/")
        if link.stat().st_size
        and not _field(link.parent.with_name("fdinfo") / link.name, "flags", 8) & os.O_DIRECT
    ]


def _open_files(prefix: str | tuple[str, ...]) -> Iterator[Path]:
    for process in family():
        for link in (process / "fd").iterdir():
            if link.is_file() and os.readlink(link).startswith(prefix):
                yield link


def _cached_bytes(path: Path) -> int:
    if not (size := path.stat().st_size):
        return 0
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    with path.open("rb") as file, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) as view:
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        if _libc.mincore(start, ctypes.c_size_t(size), pages):
            raise OSError(ctypes.get_errno(), f"mincore of {path}")
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE


def _field(path: Path, name: str, base: int = 10) -> int:
    fields = dict(line.split(":", 1) for line in path.read_text().splitlines())
    return int(fields[name].split()[0], base)
