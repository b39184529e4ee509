"""What one rank holds while it may write to a folder: the attempt, a flusher, the last save."""

import contextlib
import errno
import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from moorage.checkpoint import launch
from moorage.checkpoint.attempt import FLUSH_WAIT_S, Attempt
from moorage.checkpoint.background import Background
from moorage.checkpoint.capture import fence
from moorage.checkpoint.capture.link import FlusherLink
from moorage.checkpoint.capture.run import Capture
from moorage.checkpoint.capture.save import Save
from moorage.checkpoint.commit import FENCED
from moorage.checkpoint.folder import WORK, CheckpointId, Folder, attempt_path, make_durably
from moorage.checkpoint.levels.ladder import Ladder
from moorage.checkpoint.levels.local import identity_of
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError
from moorage.protocol.flusher import Begin, Open

# How long closing waits for the flusher to delete old checkpoints and go.
_TIDY_S = 10.0
# How long a rank looks for what rank 0 has just made.
_VISIBLE_S = 3.0
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_ADVICE = "close its Checkpointer, use another folder, or read with moorage.load"
# More would not fit in a packet.
_MOST_DAMAGED = 200


class Writer:
    def __init__(self, directory: str, request: Open, on_durable: Callable[[Save], None]) -> None:
        self.directory = directory
        self._request, self._on_durable = request, on_durable
        self._claimed: Attempt | None = None
        self._sequence = 0
        self._last: Save | None = None
        self._capture: Capture | None = None
        self._child: launch.Child | None = None
        self.link: FlusherLink | None = None
        self.ladder = Ladder(None, None, partner=False)
        self.attempt = 0
        self.damaged: list[str] = []
        try:
            make_durably(directory)
            self.folder = Folder.at(directory)
        except OSError as error:
            raise CheckpointError(f"cannot use {directory}: {error.strerror}") from error
        self._background = Background("capture")

    def claim(self, *, to_read: bool) -> int:
        """On one rank only. Returns the attempt that all are to write under.

        A folder that is full or read-only can still be restored from: `to_read`, that gives 0.
        """
        try:
            self._claimed = self._claimed or Attempt(self.folder, say, _ADVICE)
        except (OSError, CheckpointError) as error:
            if to_read and isinstance(error, OSError) and error.errno in _UNWRITABLE:
                say(f"cannot write to {self.directory}: {error.strerror}; saves will fail")
                return 0
            raise CheckpointError(f"cannot write to {self.directory}: {error}") from error
        return self._claimed.number

    def identity(self) -> str:
        """What names this folder's copies on the nodes' disks."""
        try:
            return identity_of(self.folder, self.directory)
        except OSError as error:
            say(f"cannot write to {self.directory}: {error.strerror}; no local copy is made")
            return ""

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

    def start_own_flusher(self) -> None:
        """Without waiting for it: it gets ready during the job's first step."""
        if not self.link and not self._child:
            with contextlib.suppress(OSError):  # Connecting tries again, and says why not.
                self._child = launch.start_own(self._request.pool_bytes)

    def has_checkpoints(self) -> bool:
        with contextlib.suppress(OSError):  # Claiming the folder says what is wrong with it.
            return bool(self.folder.checkpoints())
        return True

    def connect_early(self) -> None:
        try:
            self.connect()
        except CheckpointError as error:
            say(f"{error}; trying again at the first save")

    def connect(self) -> FlusherLink:
        """The flusher, which is a new one if the last has died."""
        if not self.link or not self.link.is_open:
            if self.link:
                self.link.unpin()
            if not self.folder.exists(attempt_path(self.attempt)):
                raise CheckpointError(f"cannot write to {self.directory}: {FENCED}")
            request = replace(self._request, attempt=self.attempt, umask=launch.current_umask())
            folders = [self.folder.fd] + ([local.folder.fd] if (local := self.ladder.local) else [])
            child, self._child = self._child, None
            connection = launch.connect(folders, request, child)
            self.link = FlusherLink(connection, self.folder, self._on_durable)
        return self.link

    def new_save(self, step: int, began_at: float) -> Save:
        self._sequence += 1
        which = CheckpointId(self.attempt, self._sequence)
        self._last = Save(step, which, self.directory, began_at)
        return self._last

    def capture(
        self, link: FlusherLink, save: Save, capture: Capture, oldest: Save, *, optional: bool
    ) -> None:
        """`oldest` is the first save that any rank still waits for."""
        begin = Begin(
            save.which.sequence,
            save.step,
            save.began_at,
            files=[],
            damaged=self.damaged[:_MOST_DAMAGED],
            settled_before=oldest.which.sequence,
        )
        self._capture = capture
        self.ladder.send_to_partner(save)
        if rest := capture.start(save, link, begin, optional=optional):
            self._background.submit(rest)

    def fence(self) -> None:
        if capture := self._capture:
            capture.pass_fence()
            fence.lower_for(capture)

    def finish_talking(self) -> None:
        """Wait for the threads that use the job's MPI."""
        self._background.drain()
        self.ladder.finish_sending(FLUSH_WAIT_S)

    @property
    def must_leave(self) -> bool:
        """An urgent job waits for the node, and the flusher finishes the last save alone."""
        return bool(self._last and self._last.is_left_behind)

    def close(self, *, for_good: bool) -> None:
        """Not collective. A save under way gets a bounded time, and goes on without us after."""
        if self.folder.fd < 0:
            return
        tidy_s = 0 if self.must_leave else _TIDY_S
        try:
            if self._last and not self.must_leave:
                self._last.settled.wait(FLUSH_WAIT_S)
        finally:
            if self._capture:
                self._capture.give_up("the Checkpointer was closed during the capture")
                fence.lower_for(self._capture)
            fence.unwatch(self)
            self._background.close(_TIDY_S)
            if self.link:
                self.link.close(tidy_s, for_good=for_good)
            if self._child:
                self._child.end()
            self.ladder.close(tidy_s)
            if self._claimed:
                self._claimed.release()
            self.link = self._capture = None
            self.folder.close()
