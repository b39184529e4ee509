"""A program that keeps a file, or those in a folder, mapped into memory with a user's rights.

The page cache has one copy of a file, whoever maps it, and gives up no page that is mapped. So when
each holder drops the files as it ends, they are freed by the last. Nothing is locked: a node that
runs short takes the pages back.

Run by path and without site-packages, since it starts as root. It writes one line, `COUNT BYTES
LEFT_OUT IDENTITY` or `!FAULT`, and holds until its standard input closes.
"""

import contextlib
import ctypes
import mmap
import os
import resource
import stat
import sys
import threading
from collections.abc import Iterator

_MAX_FILES = 4000
_MAX_NAMES = 100_000
_MPOL_INTERLEAVE = 3
# tmpfs, ramfs and hugetlbfs.
_MEMORY_FILE_SYSTEMS = (0x01021994, 0x858458F6, 0x958458F6)
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}
_libc = ctypes.CDLL(None)


def _become(uid: int, gid: int, groups: list[int], host_root: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if os.geteuid() != 0:
        return
    if host_root:
        os.chroot(host_root)
        os.chdir("/")
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def _allocate_on(nodes: list[int]) -> None:
    if nodes and (number := _SET_MEMPOLICY.get(os.uname().machine)):
        mask = sum(1 << node for node in nodes).to_bytes(128, "little")
        _libc.syscall(ctypes.c_long(number), _MPOL_INTERLEAVE, mask, ctypes.c_ulong(1025))


def _names(path: bytes) -> Iterator[bytes]:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        yield path
        return
    os.listdir(path)
    for folder, folders, names in os.walk(path):
        folders.sort()
        yield from (os.path.join(folder, name) for name in sorted(names))


def _is_in_memory(fd: int) -> bool:
    """Mapping a hole of such a file would take memory for good."""
    facts = (ctypes.c_long * 32)()
    return _libc.fstatfs(fd, facts) == 0 and facts[0] & 0xFFFFFFFF in _MEMORY_FILE_SYSTEMS


def _hold(path: bytes, left_bytes: int, held: list[tuple[int, mmap.mmap]]) -> str:
    left_out = 0
    for count, name in enumerate(_names(path)):
        if count >= _MAX_NAMES:
            break
        try:
            if not stat.S_ISREG(os.stat(name).st_mode):
                raise OSError(0, "not a file")
            fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            if _is_in_memory(fd):
                os.close(fd)
                raise OSError(0, "its file system is in memory already")
            size = os.fstat(fd).st_size
            if not 0 < size <= left_bytes or len(held) >= _MAX_FILES:
                left_out += size > 0
                os.close(fd)
                continue
            # The kernel reads it in. Nothing here touches it, so a truncation does no harm.
            held.append(
                (fd, mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ))
            )
            left_bytes -= size
        except (OSError, ValueError):
            if name == path:
                raise
            left_out += 1
    identity = hash(tuple(os.fstat(fd)[stat.ST_INO : stat.ST_DEV + 1] for fd, _ in held))
    return f"{len(held)} {sum(len(mapping) for _, mapping in held)} {left_out} {identity}"


def _main(path: str, host_root: str, most: str, nodes: str, uid: str, gid: str, *more: str) -> None:
    held: list[tuple[int, mmap.mmap]] = []

    def hold() -> None:
        try:
            said = _hold(os.fsencode(path), int(most), held)
        except (OSError, ValueError) as error:
            said = f"!{getattr(error, 'strerror', error)}"
        with contextlib.suppress(OSError):
            os.write(1, f"{said}\n".encode())

    _allocate_on([int(node) for node in nodes.split()])
    _become(int(uid), int(gid), list(map(int, more)), host_root)
    # It can end between two files. Within one that hangs, it is killed.
    threading.Thread(target=hold, daemon=True).start()
    os.read(0, 1)
    for fd, mapping in list(held):
        mapping.close()
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
