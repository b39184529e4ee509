"""What one rank holds while it may write to a folder: the attempt, a flusher, the last save."""

import contextlib
import errno
import os
import time
from collections.abc import Callable

from moorage.checkpoint.attempt import FLUSH_WAIT_S, Attempt
from moorage.checkpoint.capture import FlusherLink, Save
from moorage.checkpoint.commit import FENCED
from moorage.checkpoint.folder import WORK, CheckpointId, Folder, attempt_path
from moorage.checkpoint.launch import current_umask
from moorage.checkpoint.layout import Layout
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError
from moorage.protocol.flusher import VERSION, Open

# How long closing waits for the flusher to delete old checkpoints and go.
_TIDY_S = 10.0
# How long a rank looks for what rank 0 has just made.
_VISIBLE_S = 3.0
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
# Time for our flusher to find out by itself that another rank's has failed.
_HEAR_S = 1.0
# More would not fit in a packet.
_MOST_DAMAGED = 200


class Writer:
    def __init__(
        self,
        directory: str,
        rank: int,
        ranks: int,
        keep: int,
        pool_bytes: int | None,
        on_durable: Callable[[Save], None],
    ) -> None:
        self.directory = directory
        self._rank, self._ranks, self._keep, self._pool_bytes = rank, ranks, keep, pool_bytes
        self._on_durable = on_durable
        self._claimed: Attempt | None = None
        self._link: FlusherLink | None = None
        self._sequence = 0
        self.attempt = 0
        self.damaged: list[str] = []
        self.last: Save | None = None
        try:
            _make_durably(directory)
            self.folder = Folder.at(directory)
        except OSError as error:
            raise CheckpointError(f"cannot use {directory}: {error.strerror}") from error

    def claim(self, *, to_read: bool) -> int:
        """On one rank only. Returns the attempt that all are to write under.

        A folder that is full or read-only can still be restored from: `to_read`, that gives 0.
        """
        try:
            self._claimed = self._claimed or Attempt(self.folder, say)
        except (OSError, CheckpointError) as error:
            if to_read and isinstance(error, OSError) and error.errno in _UNWRITABLE:
                say(f"cannot write to {self.directory}: {error.strerror}; saves will fail")
                return 0
            raise CheckpointError(f"cannot write to {self.directory}: {error}") from error
        return self._claimed.number

    def check_shared(self) -> None:
        """Raise unless this rank sees the attempt that rank 0 claimed."""
        give_up = time.monotonic() + _VISIBLE_S
        while self.attempt not in self.folder.attempts():
            if time.monotonic() > give_up:
                raise CheckpointError(
                    f"{self.directory} is not the folder that rank 0 writes to; "
                    "all ranks need one folder, on a shared file system"
                )
            # Changing a directory makes NFS drop what it has cached about it.
            with contextlib.suppress(OSError):
                os.utime(self.folder.fd)
                os.utime(WORK, dir_fd=self.folder.fd)
            time.sleep(0.1)

    def connect(self) -> FlusherLink:
        """The flusher, which is a new one if the last has died."""
        if not self._link or not self._link.is_open:
            if not self.folder.exists(attempt_path(self.attempt)):
                raise CheckpointError(f"cannot write to {self.directory}: {FENCED}")
            request = Open(
                VERSION,
                attempt=self.attempt,
                rank=self._rank,
                ranks=self._ranks,
                keep=self._keep,
                umask=current_umask(),
                pool_bytes=self._pool_bytes,
            )
            self._link = FlusherLink(self.folder, request, self._on_durable)
        return self._link

    def new_save(self, step: int) -> Save:
        self._sequence += 1
        return Save(step, CheckpointId(self.attempt, self._sequence), self.directory)

    def capture(self, link: FlusherLink, save: Save, layout: Layout, text: bytes) -> None:
        self.last = save
        link.capture(save, layout, text, self.damaged[:_MOST_DAMAGED])
        if not link.is_open:
            save.raise_new_failure()

    def give_up_last(self) -> None:
        """Once any rank has raised over the last save, no other waits for it or raises again."""
        if self.last:
            self.last.mark_reported()
            if self._link and not self.last.settled.wait(_HEAR_S):
                self._link.hang_up()

    def is_busy(self) -> bool:
        """Whether the last save is still under way. Raises, once, if it has failed."""
        if not self.last:
            return False
        busy = not self.last.settled.is_set()
        self.last.raise_new_failure()
        return busy

    def close(self) -> None:
        """Not collective. A save under way gets a bounded time, and goes on without us after."""
        if self.folder.fd < 0:
            return
        try:
            if self.last and self.last.settled.wait(FLUSH_WAIT_S):
                self.last.raise_new_failure()
        except CheckpointError as error:
            say(str(error))
        finally:
            if self._link:
                self._link.close(_TIDY_S)
            if self._claimed:
                self._claimed.release()
            self._link = None
            self.folder.close()


def _make_durably(directory: str) -> None:
    if os.path.lexists(directory):
        return
    parent = os.path.dirname(directory)
    _make_durably(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(directory)
    # A parent may let us write to it but not read it.
    with contextlib.suppress(PermissionError), contextlib.closing(Folder.at(parent)) as above:
        above.sync()
