"""A host's files, or an image's under a folder, changed so that no reader sees half of one."""

import contextlib
import errno
import os
import socket
import stat
import time
from pathlib import Path

_MAX_LINKS = 40


class Tree:
    """Takes paths as the host sees them."""

    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root

    @property
    def is_live(self) -> bool:
        return self.root == Path("/")

    def target(self, path: Path) -> Path:
        """`path` with its links followed. Those of an image lead into the image, never out."""
        reached, ahead, links = Path("/"), list(path.parts), 0
        while ahead:
            part = ahead.pop(0)
            step = reached.parent if part == ".." else reached / part
            if not self._under_root(step).is_symlink():
                reached = step
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(self._under_root(path)))
            else:
                ahead[:0] = self._under_root(step).readlink().parts
        return reached

    def real(self, path: Path) -> Path:
        """Where to open it."""
        return self._under_root(self.target(path))

    def entry(self, path: Path) -> Path:
        """As `real`, but a link stands for itself."""
        return self.real(path.parent) / path.name

    def read(self, path: Path) -> bytes | None:
        try:
            return self.real(path).read_bytes()
        except FileNotFoundError:
            return None

    def text(self, path: Path) -> str | None:
        """Any bytes survive the way to text and back through `encode`."""
        content = self.read(path)
        return None if content is None else content.decode(errors="surrogateescape")

    def matches(self, pattern: Path) -> list[Path]:
        """As glob(3), for wildcards in the last part."""
        folder = self.real(pattern.parent)
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
        return [pattern.parent / name for name in names if glob_matches(name, pattern.name)]

    def missing_folders(self, folder: Path) -> list[Path]:
        """Outermost first."""
        folder = self.target(folder)
        return [up for up in (*reversed(folder.parents), folder) if not self.real(up).exists()]

    def make_folders(self, folder: Path) -> list[Path]:
        made = []
        for missing in self.missing_folders(folder):
            with contextlib.suppress(FileExistsError):
                self.real(missing).mkdir(0o755, parents=True)
                made.append(missing)
        return made

    def remove_if_empty(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            self.entry(folder).rmdir()

    def write(self, path: Path, content: bytes, mode: int = 0o644) -> None:
        """A file that is there keeps its owner, mode, ACL and label, and a link stays a link."""
        real = self.real(path)
        draft = _draft_of(real)
        try:
            draft.unlink(missing_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(content)
                file.flush()
                if real.exists():
                    _take_over(file.fileno(), real)
                else:
                    os.fchmod(file.fileno(), mode)
                os.fsync(file.fileno())
            # A new inode: slurmd has the old plugin mapped.
            draft.replace(real)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise OSError(error.errno, error.strerror, str(real)) from None
        _sync(real.parent)

    def remove(self, path: Path) -> None:
        self.entry(path).unlink(missing_ok=True)
        _sync(self.entry(path).parent)

    def remove_draft(self, path: Path) -> None:
        """What a killed run left."""
        # Asked first, since unlinking fails on a read-only file system even where there is nothing.
        if (draft := _draft_of(self.real(path))).exists():
            draft.unlink()

    def touch(self, path: Path) -> None:
        old = self.real(path).stat()
        os.utime(self.real(path), ns=(old.st_atime_ns, _later_than(old)))

    def _under_root(self, path: Path) -> Path:
        return self.root / path.relative_to(path.anchor)


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def glob_matches(name: str, pattern: str) -> bool:
    return Path(name).match(pattern) and (pattern.startswith(".") or not name.startswith("."))


def _draft_of(path: Path) -> Path:
    """No wildcard matches a leading dot. Hosts that share the folder do not share a draft."""
    return path.with_name(f".{path.name}.{socket.gethostname()}.moorage-draft")


def _take_over(fd: int, old_path: Path) -> None:
    old, new = old_path.stat(), os.fstat(fd)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        os.fchown(fd, old.st_uid, old.st_gid)
    os.fchmod(fd, stat.S_IMODE(old.st_mode))
    try:
        for name in os.listxattr(old_path):
            os.setxattr(fd, name, os.getxattr(old_path, name))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
    if old_path.suffix == ".lua" and int(new.st_mtime) <= int(old.st_mtime):
        os.utime(fd, ns=(new.st_atime_ns, _later_than(old)))


def _later_than(old: os.stat_result) -> int:
    """slurmctld reads job_submit.lua again only when its time has grown by a whole second."""
    return max(time.time_ns(), (int(old.st_mtime) + 1) * 10**9)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
