"""Become a folder's one writer: claim the next attempt, let older ones finish, and fence them."""

import contextlib
import errno
import secrets
import time
from collections.abc import Callable

from moorage.checkpoint import commit, manifest, presence, prune
from moorage.checkpoint.folder import RECORDS, WORK, CheckpointId, Folder, attempt_path
from moorage.checkpoint.presence import Process
from moorage.errors import CheckpointError
from moorage.units import printable

WRITER = "writer.json"
FLUSHER_PREFIX = "flusher-"
# How long restore waits for an earlier attempt's flush.
FLUSH_WAIT_S = 120.0
# A writer that was just killed takes a moment to go, the longer the more memory it has.
_DYING_S = 1.0
_POLL_S = 0.02


class Attempt:
    """Held by rank 0 from its first call until it closes."""

    def __init__(
        self, folder: Folder, warn: Callable[[str], None], advice: str, after: int = 0
    ) -> None:
        """`advice` is for whoever finds another writer at work. The number is above `after`."""
        self._folder, self._advice, self._after = folder, advice, after
        folder.make_directory(WORK)
        claim = f"{WORK}/claim-{secrets.token_hex(8)}"
        try:
            self.number = self._claim(claim)
        finally:
            folder.remove(claim)
        self._heartbeat = presence.Heartbeat(folder, f"{attempt_path(self.number)}/{WRITER}")
        try:
            for older in folder.attempts():
                if older < self.number:
                    self._wait_for_flushers(older, warn)
                    self._commit_finished_drafts(older)
                    folder.rename(attempt_path(older), f"{WORK}/fenced-{older:06d}")
            self._delete_fenced()
            folder.sync(WORK)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """The directory stays, so that its number is never used again."""
        self._heartbeat.stop()
        home = attempt_path(self.number)
        with contextlib.suppress(OSError):
            self._folder.rename(f"{home}/{WRITER}", f"{home}/closed.json")

    def _claim(self, claim: str) -> int:
        folder = self._folder
        while True:
            folder.make_directory(claim)
            try:
                presence.announce(folder, f"{claim}/{WRITER}")
                # Beats are dated by the file system's clock, which need not be this node's.
                self._clock_offset_s = folder.stat(f"{claim}/{WRITER}").st_mtime - time.monotonic()
            except FileNotFoundError:
                # A writer that got in first has swept this claim away as an abandoned one.
                continue
            earlier = folder.attempts()
            for attempt in earlier:
                self._refuse_if_live(attempt)
            committed = (which.attempt for which in folder.checkpoints())
            number = 1 + max([self._after, *earlier, *committed])
            if folder.attempts() != earlier:
                continue
            try:
                presence.announce(folder, f"{claim}/{WRITER}")
                # Of two that rename at once, the second finds the target not empty.
                folder.rename(claim, attempt_path(number))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                    raise
                continue
            if max(folder.attempts(), default=0) == number:
                return number
            folder.remove(attempt_path(number))

    def _is_silent(self, beat: float) -> bool:
        return time.monotonic() + self._clock_offset_s - beat > presence.SILENCE_S

    def _refuse_if_live(self, attempt: int) -> None:
        path = f"{attempt_path(attempt)}/{WRITER}"
        this, began = Process.this(), time.monotonic()
        first = seen = presence.look(self._folder, path)
        while seen:
            writer, beat = seen
            waited_s = time.monotonic() - began
            running = writer.is_running()
            requeued = this.job and writer.job == this.job and writer.restarts < this.restarts
            if requeued or running is False:
                return
            if waited_s > _DYING_S if running else seen != first:
                job = f", job {writer.job}" if writer.job else ""
                raise CheckpointError(
                    f"process {writer.pid} on {printable(writer.host + job)} is writing to this "
                    f"folder; {self._advice}"
                )
            if not running and (self._is_silent(beat) or waited_s > presence.SILENCE_S):
                return
            time.sleep(_POLL_S)
            seen = presence.look(self._folder, path)

    def _wait_for_flushers(self, attempt: int, warn: Callable[[str], None]) -> None:
        home = attempt_path(attempt)
        give_up = time.monotonic() + FLUSH_WAIT_S
        for name in self._folder.names(home):
            while name.startswith(FLUSHER_PREFIX) and self._is_at_work(f"{home}/{name}"):
                if time.monotonic() > give_up:
                    warn(f"gave up on the previous run's flush after {FLUSH_WAIT_S:g} s")
                    return
                time.sleep(_POLL_S)

    def _is_at_work(self, path: str) -> bool:
        if not (seen := presence.look(self._folder, path)):
            return False
        running = seen[0].is_running()
        return not self._is_silent(seen[1]) if running is None else running

    def _commit_finished_drafts(self, attempt: int) -> None:
        """Finish for a flusher that died between the last record and the commit."""
        for name in filter(str.isdecimal, self._folder.names(attempt_path(attempt))):
            which = CheckpointId(attempt, int(name))
            with contextlib.suppress(OSError, manifest.DamagedError):
                record = manifest.decode(self._folder.read(f"{which.draft}/{RECORDS}/0.json"))
                commit.try_commit(self._folder, which, record.ranks, "restore")

    def _delete_fenced(self) -> None:
        """This also stops a rename whose path was looked up before the fence, or is cached."""
        for name in self._folder.names(WORK):
            stale = name.startswith("claim-") and not self._is_at_work(f"{WORK}/{name}/{WRITER}")
            if stale or name.startswith("fenced-"):
                prune.delete_retired(self._folder, f"{WORK}/{name}")
                self._folder.remove(f"{WORK}/{name}")
