"""Reads a site's files with care, and says who else can read or change them."""

import contextlib
import errno
import os
import pwd
import stat
from collections.abc import Collection
from pathlib import Path

_MAX_BYTES = 16 << 20


def read_bytes(path: Path) -> bytes:
    """Opening a FIFO or a device could block, or act."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    with path.open("rb") as file:
        return file.read(_MAX_BYTES)


def read(path: Path) -> str:
    return read_bytes(path).decode(errors="replace")


def value(path: Path) -> str:
    """Of a file in /sys or /proc; empty where there is none."""
    try:
        return read(path).strip()
    except OSError:
        return ""


def closed_to(path: Path, uid: int | None, wanted: int = os.R_OK) -> Path | None:
    """The file or folder that keeps that user out, or, with None, users at large."""
    groups: list[int] = []
    if uid == 0:
        return None
    with contextlib.suppress(KeyError):
        if uid is not None:
            entry = pwd.getpwuid(uid)
            groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    for each, needed in _way_to(path, wanted):
        found = each.stat()
        shift = 6 if found.st_uid == uid else 3 if found.st_gid in groups else 0
        if (found.st_mode >> shift) & needed != needed and not _has_acl(each):
            return each
    return None


def open_to_change(path: Path, trusted: Collection[int]) -> Path | None:
    """The file or folder through which someone else could replace it."""
    groups = {0}
    for uid in trusted:
        with contextlib.suppress(KeyError):
            groups.add(pwd.getpwuid(uid).pw_gid)
    for each, _ in _way_to(path, 0):
        found = each.stat()
        is_guarded = each.is_dir() and found.st_mode & stat.S_ISVTX
        writers = stat.S_IWOTH | (0 if found.st_gid in groups else stat.S_IWGRP)
        if found.st_uid not in trusted or (found.st_mode & writers and not is_guarded):
            return each
    return None


def how_to_open(path: Path, closed: Path) -> str:
    """A folder above it may be someone's own."""
    return f"chmod o+r {path}" if closed == path else f"move it, or run `chmod o+x {closed}`"


def how_to_protect(path: Path, weak: Path) -> str:
    if weak == path:
        return f"chown root {path} && chmod go-w {path}"
    return f"move it out of {weak}, to where only root can write"


def _way_to(path: Path, wanted: int) -> list[tuple[Path, int]]:
    folders = dict.fromkeys([*reversed(path.absolute().parents), *reversed(path.resolve().parents)])
    return [*((folder, os.X_OK) for folder in folders), (path, wanted)]


def _has_acl(path: Path) -> bool:
    try:
        return any("acl" in name for name in os.listxattr(path))
    except OSError:
        return False
