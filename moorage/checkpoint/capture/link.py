"""The job's end of a flusher. A thread listens, so outcomes need no call from the job."""

import contextlib
import functools
import socket
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

import msgspec

from moorage.checkpoint import commit, launch
from moorage.checkpoint.capture.save import Save
from moorage.checkpoint.capture.slots import Slots
from moorage.checkpoint.folder import Folder
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError
from moorage.protocol import flusher as wire
from moorage.protocol import packets

ENDED = "the flusher ended before the save was durable"
_ANSWER_S = 2.0


class FlusherLink:
    def __init__(
        self,
        connection: launch.Connection,
        folder: Folder,
        on_durable: Callable[[Save], None],
    ) -> None:
        self._sock, pool, chunk_bytes, self._process = connection
        self._folder, self._on_durable = folder, on_durable
        self.outlives_job = self._process is None
        # The node daemon's pool is outside the job's memory limit only if its flusher allocates.
        self.slots = Slots(pool, chunk_bytes, may_allocate=not self.outlives_job)
        self.is_open = True
        self._located: SimpleQueue[wire.Located] = SimpleQueue()
        self._lock = threading.Lock()
        self._saves: dict[int, Save] = {}
        self._closing = False
        self._local_fault: str | None = None
        self._listener = threading.Thread(target=self._listen, name="moorage-flusher", daemon=True)
        self._listener.start()

    def send(self, message: msgspec.Struct) -> None:
        try:
            packets.send(self._sock, message)
        except OSError:
            self.hang_up()
            raise CheckpointError(ENDED) from None

    def warm(self, size_bytes: int) -> None:
        """Have the pool made ready in the background, so that the first save finds it warm."""
        self.slots.expect(size_bytes)
        with contextlib.suppress(CheckpointError):
            self.send(wire.Want(size_bytes))

    def begin(self, save: Save, begin: wire.Begin) -> None:
        """From here on the save is settled by the flusher's word, or by its end."""
        with self._lock:
            if not self.is_open:
                self._lose(save)
                raise CheckpointError(ENDED)
            self._saves[begin.sequence] = save
            save.cancel = functools.partial(self._cancel, save)
        self.slots.expect(sum(size for _, size in begin.files))
        self.send(begin)

    def give_back(self, offsets: list[int]) -> None:
        for start in range(0, len(offsets), wire.MOST_IN_A_PACKET):
            self.send(wire.Returned(offsets[start : start + wire.MOST_IN_A_PACKET]))

    def _cancel(self, save: Save) -> None:
        with contextlib.suppress(CheckpointError):
            self.send(wire.Cancel(save.which.sequence))

    def locate(self, checksums: list[str]) -> dict[str, int]:
        """Where in the pool chunks were last seen. A late answer can only give wrong hints."""
        found: dict[str, int] = {}
        with contextlib.suppress(CheckpointError, Empty):
            for start in range(0, len(checksums), wire.MOST_IN_A_PACKET):
                self.send(wire.Locate(asked := checksums[start : start + wire.MOST_IN_A_PACKET]))
                offsets = self._located.get(timeout=_ANSWER_S).offsets
                found |= {c: at for c, at in zip(asked, offsets, strict=False) if at is not None}
        return found

    def close(self, timeout_s: float, *, for_good: bool) -> None:
        """Let the flusher finish and go, waiting that long for it."""
        self._closing = True
        if for_good:
            with contextlib.suppress(CheckpointError):
                self.send(wire.Goodbye())
        self.hang_up()
        self._listener.join(timeout_s)
        self.unpin()

    def unpin(self) -> None:
        """Only when no capture is under way."""
        self.slots.unpin(list(self.slots.pinned))

    def hang_up(self) -> None:
        """Unless closing, this gives up on a save that still waits for other ranks."""
        self.is_open = False
        # First, since the flusher then takes the slots back, and may free their pages.
        self.slots.stop_touching()
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def _listen(self) -> None:
        with contextlib.suppress(OSError, EOFError, packets.ProtocolError):
            while True:
                with contextlib.suppress(ConnectionResetError, CheckpointError):
                    self._hear(packets.receive(self._sock, wire.FROM_FLUSHER)[0])
        self.slots.fail(ENDED)
        with self._lock:
            self.hang_up()
            while self._saves:
                self._lose(self._saves.popitem()[1])
        self._sock.close()
        if self._process:
            self._process.wait()

    def _hear(self, message: wire.FromFlusher) -> None:
        match message:
            case wire.Grant():
                self.give_back(self.slots.receive(message))
            case wire.Reclaim(count):
                self.give_back(self.slots.surrender(count))
            case wire.NoRoom(reason):
                self.slots.fail(reason)
            case wire.Located():
                self._located.put(message)
            case wire.Staged(sequence, fault) if sequence in self._saves:
                save = self._saves[sequence]
                if fault and fault != self._local_fault:
                    say(f"step {save.step} has no copy on this node's disk: {fault}")
                self._local_fault = fault
                save.staged.set()
            case wire.Durable(sequence) if sequence in self._saves:
                self._on_durable(save := self._saves.pop(sequence))
                save.settle(None)
            case wire.Failed(sequence, reason) if sequence in self._saves:
                self._saves.pop(sequence).settle(reason)

    def _lose(self, save: Save) -> None:
        # A flusher that was hung up on after the capture leaves the commit to the other ranks'.
        if not self._closing:
            commit.abandon(self._folder, save.which, ENDED)
        save.settle(ENDED)
