"""A program that opens an image with its user's rights, and hands its bytes to the node daemon.

Run by path and without site-packages, since it starts as root, for every step with an image.
Its standard input is a socket. It writes a line that identifies the file or names a fault, and
then the whole file for each byte that it is sent, followed by `=` if the file has not changed.
"""

import os
import stat
import sys


def _become(uid: int, gid: int, groups: list[int], host_root: str) -> None:
    if os.geteuid() != 0:
        return
    if host_root:
        os.chroot(host_root)
        os.chdir("/")
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def _identity(fd: int) -> bytes:
    file = os.fstat(fd)
    if not stat.S_ISREG(file.st_mode):
        raise OSError(0, "not a file")
    numbers = (file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_dev, file.st_ino)
    return " ".join(map(str, numbers)).encode()


def _main(path: str, host_root: str, uid: str, gid: str, *groups: str) -> None:
    try:
        _become(int(uid), int(gid), list(map(int, groups)), host_root)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        identity = _identity(fd)
        head = os.pread(fd, 64, 0)
        if not head.startswith(b"hsqs") and head[32:41] != b"SIF_MAGIC":
            raise OSError(0, "not an image")
    except OSError as error:
        os.write(0, f"!{error.strerror}\n".encode())
        return
    os.write(0, identity + b"\n")
    size = int(identity.split()[0])
    while os.read(0, 1):
        sent = 0
        while sent < size and (count := os.sendfile(0, fd, sent, size - sent)):
            sent += count
        if _identity(fd) != identity:
            return
        os.write(0, b"=")


if __name__ == "__main__":
    _main(*sys.argv[1:])
