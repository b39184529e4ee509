"""The staged images: files of the daemon's, each readable by the users who have shown that they
can read the same bytes themselves."""

import contextlib
import fcntl
import os
import shutil
import signal
import struct
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

import msgspec

from moorage.config import Containers
from moorage.daemons import audit
from moorage.daemons.node.images.source import StagingError
from moorage.policies.staging import Bounds, Staged, make_room
from moorage.protocol.image_cache import OWN_FILE, why_unfit

# From telling a task of an image until it has it open.
_PROMISE_S = 3
# Slurm drains a node whose spool is full, and that may be on this disk.
_KEEP_FREE_SHARE, _KEEP_FREE_BYTES = 0.1, 8 << 30
_MAX_IDENTITIES = 16


class _Image(msgspec.Struct):
    size_bytes: int
    used_at: float = 0
    # For each user, the files of theirs that were found to hold these bytes.
    identities: dict[int, list[str]] = {}


class _Index(msgspec.Struct):
    version: Literal[1]
    images: dict[str, _Image]


class Cache:
    """Safe for threads."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._drafts: list[tuple[int, int]] = []
        folder.mkdir(0o711, parents=True, exist_ok=True)
        if fault := why_unfit(folder, os.geteuid()):
            raise StagingError(f"{folder} {fault}; give containers.cache_dir a folder of its own")
        # Those that a crash could still spoil, which the index therefore leaves out.
        self._unsynced: set[str] = set()
        folder.chmod(0o711)
        try:
            images = msgspec.json.decode((folder / "index.json").read_bytes(), type=_Index).images
        except (OSError, msgspec.MsgspecError):
            images = {}
        self._images = {
            digest: each for digest, each in images.items() if self._is_whole(digest, each)
        }
        for path in folder.iterdir():
            if OWN_FILE.fullmatch(path.name) and path.stem not in self._images:
                path.unlink()

    def find(self, uid: int, identity: str) -> Path | None:
        with self._lock:
            for digest, image in self._whole_images().items():
                if identity in image.identities.get(uid, ()):
                    image.used_at = time.time()
                    self._write_index()
                    return self._path(digest)
        return None

    def has_size(self, size_bytes: int) -> bool:
        with self._lock:
            return any(image.size_bytes == size_bytes for image in self._images.values())

    def share(self, digest: str, uid: int, identity: str) -> Path | None:
        """Let one more user read an image, if it is here."""
        with self._lock:
            return self._admit(digest, uid, identity) if digest in self._whole_images() else None

    @contextlib.contextmanager
    def draft(self, uid: int, size_bytes: int, site: Containers) -> Iterator[IO[bytes]]:
        """A new file, for which room has been made."""
        with self._lock:
            self._make_room(uid, size_bytes, site)
            self._drafts.append((uid, size_bytes))
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix="draft-") as file:
                # Before any copying, since a file system may have no ACLs.
                _let_read(Path(file.name), [os.geteuid()])
                yield file
        finally:
            with self._lock:
                self._drafts.remove((uid, size_bytes))

    def publish(self, draft: IO[bytes], digest: str, uid: int, identity: str) -> Path:
        draft.flush()
        with self._lock:
            if digest not in self._whole_images():
                os.link(draft.name, self._path(digest))
                self._images[digest] = _Image(draft.tell())
                self._unsynced.add(digest)
            return self._admit(digest, uid, identity)

    def make_durable(self, path: Path) -> None:
        """After its tasks have started, since they need not wait for the disk."""
        if path.stem in self._unsynced:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                os.fsync(file.fileno())
                with self._lock:
                    self._unsynced.discard(path.stem)
                    self._write_index()

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest}.sif"

    def _is_whole(self, digest: str, image: _Image) -> bool:
        try:
            return self._path(digest).stat().st_size == image.size_bytes
        except OSError:
            return False

    def _whole_images(self) -> dict[str, _Image]:
        """An administrator may delete them at any time."""
        for digest in [d for d, image in self._images.items() if not self._is_whole(d, image)]:
            self._remove(digest)
        return self._images

    def _remove(self, digest: str) -> None:
        self._path(digest).unlink(missing_ok=True)
        del self._images[digest]

    def _admit(self, digest: str, uid: int, identity: str) -> Path:
        image = self._images[digest]
        _let_read(self._path(digest), {uid, *image.identities})
        image.identities[uid] = [identity, *image.identities.get(uid, ())][:_MAX_IDENTITIES]
        image.used_at = time.time()
        self._write_index()
        return self._path(digest)

    def _make_room(self, uid: int, size_bytes: int, site: Containers) -> None:
        now = time.time()
        staged = [
            Staged(
                digest,
                image.size_bytes,
                # The first user to bring an image pays for it.
                owner=next(iter(image.identities), None),
                used_at=image.used_at,
                in_use=abs(now - image.used_at) < _PROMISE_S or _is_open(self._path(digest)),
            )
            for digest, image in self._whole_images().items()
        ]
        disk = shutil.disk_usage(self._folder)
        spare = disk.free - int(min(_KEEP_FREE_SHARE * disk.total, _KEEP_FREE_BYTES))
        node_bytes = min(site.cache, spare + sum(each.size_bytes for each in staged))
        staged += [Staged("", size, owner, now, in_use=True) for owner, size in self._drafts]
        evicted = make_room(staged, uid, size_bytes, Bounds(node_bytes, site.cache_per_user))
        if evicted is None:
            raise StagingError("there is no room, within the site's bounds and the disk's")
        for each in evicted:
            self._remove(each.digest)
            audit.record(
                "evict-image",
                "it was unused for longest, and another needs the room",
                digest=each.digest,
                bytes=each.size_bytes,
                unused_s=now - each.used_at,
            )

    def _write_index(self) -> None:
        """Without it, the images are copied again after a restart."""
        draft = self._folder / "draft-index"
        durable = {name: each for name, each in self._images.items() if name not in self._unsynced}
        with contextlib.suppress(OSError):
            draft.touch(0o600)
            draft.write_bytes(msgspec.json.encode(_Index(1, durable)))
            draft.replace(self._folder / "index.json")


def _let_read(path: Path, uids: Iterable[int]) -> None:
    """Sets a POSIX ACL, in the form of linux/posix_acl_xattr.h."""
    owner, user, group, mask, other, read, nobody = 1, 2, 4, 16, 32, 4, 0xFFFFFFFF
    entries = [(owner, read, nobody), *((user, read, uid) for uid in sorted(uids))]
    entries += [(group, 0, nobody), (mask, read, nobody), (other, 0, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError as error:
        raise StagingError(f"cannot set an ACL in {path.parent}: {error.strerror}") from None


def _is_open(path: Path) -> bool:
    """The kernel grants a lease only on a file that nobody else has open or mounted."""
    with open(path, "rb") as file:
        try:
            # Someone who opens it meanwhile raises this signal, in place of a fatal SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
