"""The state that a history's parts share, under one lock."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from moorage.checkpoint.pool import BLOCK_BYTES
from moorage.checkpoint.providers.contract import Bytes
from moorage.errors import CheckpointError
from moorage.history.clerk import Clerk
from moorage.history.disks import Disk
from moorage.history.frames import Entry, Frame, Stage
from moorage.history.host import Host
from moorage.history.level import Level
from moorage.history.order import Order
from moorage.protocol.history import Extents

if TYPE_CHECKING:
    from moorage.history.device import Device

# Large enough that a frame's bookkeeping costs little beside its copy, and small enough that it
# is packed within the CPU's cache.
_FRAME_BYTES = 2 << 20
# How long a batch stays open at least. Each frame costs the job's Python some 100 µs.
LINGER_S = 0.02
_POLL_S = 0.05


class Store:
    """Methods need `changed` held. After a change, call `advance` or ring the clerk."""

    def __init__(self, cache_bytes: int, entries: dict[int, Entry]) -> None:
        # The job takes it directly: that is quicker, and no signal handler comes in between.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.clerk = Clerk(LINGER_S)
        self.entries = entries
        self.order = Order(entries)
        self.host = Host(cache_bytes, self.order, self.changed)
        self.device: Device | None = None
        self.disks: list[Disk] = []
        # Many frames fit in the cache, so that filling, flushing and prefetch overlap.
        self.frame_bytes = min(_FRAME_BYTES, cache_bytes // 16 // BLOCK_BYTES * BLOCK_BYTES)
        # A few frames' raw bytes outside the cache: unpacked, or read when it had no room.
        self.loose: dict[Frame, Bytes] = {}
        # Each starts whatever its part can start now.
        self.movers: list[Callable[[], None]] = []
        # Each is told of a frame that nothing needs any more.
        self.undertakers: list[Callable[[Frame], None]] = []
        self.job_waits = self.is_closed = False
        self._dead: deque[Frame] = deque()
        self._crash: Exception | None = None
        self._clock = 0

    @property
    def has_dead(self) -> bool:
        return bool(self._dead)

    @property
    def free_share(self) -> float:
        return self.host.room_bytes / self.host.size_bytes

    def advance(self) -> None:
        """Not in a call of the job's, where a signal handler could break it off halfway."""
        if not self.is_closed:
            self._bury()
            for move in self.movers:
                move()
            if self._dead:
                self.clerk.ring()
        self.changed.notify_all()

    def guarded(self, task: Callable[[], object]) -> Callable[[], None]:
        """For a thread of ours: whatever goes wrong in it, the job must not be left waiting."""

        def run() -> None:
            try:
                task()
            except Exception as error:
                self._crash = self._crash or error

        return run

    def wait(self) -> None:
        self.raise_if_crashed()
        self.changed.wait(_POLL_S)

    def raise_if_crashed(self) -> None:
        if error := self._crash:
            raise CheckpointError(f"the history has failed in the background: {error!r}") from error

    def note_use(self, frame: Frame) -> None:
        frame.used_at = self._clock = self._clock + 1

    def install(self, level: Level, frame: Frame, extents: Extents) -> None:
        frame.copies[level] = extents
        self.note_use(frame)
        self.secure(frame, level.depth)

    def secure(self, frame: Frame, depth: int) -> None:
        """It has a whole copy that far away."""
        frame.floor = max(frame.floor, depth)
        self.reconsider((frame,))

    def reconsider(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            for level in frame.copies:
                level.reconsider(frame)

    def pin(self, frame: Frame) -> None:
        """Its copies stay where they are, so they can be used without the lock."""
        frame.pins += 1
        self.reconsider((frame,))

    def unpin(self, frame: Frame) -> None:
        frame.pins -= 1
        self.reconsider((frame,))
        self.bury_if_dead(frame)

    def release(self, entry: Entry | None) -> None:
        """Forget a version of a snapshot, and all older ones."""
        while entry:
            rows, entry.rows = entry.rows, []
            for row in rows:
                row.frame.live -= 1
                self.bury_if_dead(row.frame)
            entry.older, entry = None, entry.older

    def bury_if_dead(self, frame: Frame) -> None:
        if not frame.live:
            self._dead.append(frame)

    def _bury(self) -> None:
        while self._dead:
            frame = self._dead.popleft()
            if not frame.live and not frame.pins and frame.stage not in (Stage.OPEN, Stage.GONE):
                for undertake in self.undertakers:
                    undertake(frame)

    def close(self) -> None:
        """A closed History may be kept for long, and must not keep its memory."""
        self.loose.clear()
        vars(self.host).pop("pages").close()

    def free(self, frame: Frame) -> None:
        frame.stage, frame.uses = Stage.GONE, []
        self.loose.pop(frame, None)
        for level in list(frame.copies):
            level.remove(frame)
