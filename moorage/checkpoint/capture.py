"""The job's side of a flusher: copy a snapshot into the pool, and hear what became of it."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal

from moorage.checkpoint import commit, launch
from moorage.checkpoint.folder import CheckpointId, Folder
from moorage.checkpoint.layout import Layout, Part
from moorage.checkpoint.providers.frozen import FrozenBlock
from moorage.errors import BadInputError, CheckpointError
from moorage.protocol import packets
from moorage.protocol.flusher import FROM_FLUSHER, Begin, Durable, Failed, Filled, Grant, Open


class Save:
    """One save, on its way to being durable."""

    def __init__(self, step: int, which: CheckpointId, directory: str) -> None:
        self.step = step
        self.which = which
        self.began_at = time.time()
        self.settled = threading.Event()
        self.capture_s: float | None = None
        self.notice: int | None = None
        self._directory = directory
        self._failure: str | None = None
        self._reported = False

    def wait(self, until: Literal["captured", "durable"] = "durable") -> None:
        """Block until the save survives this process, or this node. Not a collective call."""
        if until not in ("captured", "durable"):
            raise BadInputError(f'wait({until!r}): write "captured" or "durable"')
        # The copy is eager, so a Save is captured by the time that anyone holds it.
        if until == "durable":
            self.settled.wait()
            self._reported = False
            self.raise_new_failure()

    def settle(self, failure: str | None) -> None:
        self._failure = failure
        self.settled.set()

    def mark_reported(self) -> None:
        self._reported = True

    def raise_new_failure(self) -> None:
        """Raise if it has failed and the job has not yet been told."""
        if self._failure is not None and not self._reported:
            self._reported = True
            raise CheckpointError(
                f"step {self.step} was not saved in {self._directory}: {self._failure}"
            )


class FlusherLink:
    """Carries one save at a time. A thread listens, so outcomes need no call from the job."""

    def __init__(self, folder: Folder, request: Open, on_durable: Callable[[Save], None]) -> None:
        self._sock, self._pool, self._process = launch.connect(folder, request)
        self._folder, self._on_durable = folder, on_durable
        self.outlives_job = self._process is None
        self._grants: SimpleQueue[Grant | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._save: Save | None = None
        self._closing = False
        self.is_open = True
        self._listener = threading.Thread(target=self._listen, name="moorage-flusher", daemon=True)
        self._listener.start()

    def capture(self, save: Save, layout: Layout, text: bytes, damaged: list[str]) -> None:
        """Returns with the save either captured or settled as failed."""
        with self._lock:
            if not self.is_open:
                self._lose(save)
                return
            self._save = save
        contents = Part("contents")
        contents.append(FrozenBlock.of_bytes(text), 0, len(text))
        files, parts = layout.parts, [*layout.parts, contents]
        sizes = [(file.name, file.size_bytes) for file in files]
        begin = Begin(
            save.which.sequence, save.step, save.began_at, sizes, contents.size_bytes, damaged
        )
        try:
            packets.send(self._sock, begin)
            left_bytes = sum(part.size_bytes for part in parts)
            while left_bytes and (grant := self._grants.get()):
                room = memoryview(self._pool)[grant.pool_offset :][: grant.size_bytes]
                for block, start, size in parts[grant.part].spans(grant.start, len(room)):
                    block.read(start, room[:size])
                    room = room[size:]
                packets.send(self._sock, Filled(grant.pool_offset))
                left_bytes -= grant.size_bytes
            if self.outlives_job and not left_bytes:
                save.capture_s = time.time() - save.began_at
        except OSError:
            self.hang_up()
            save.settled.wait()
        except BaseException:
            self.hang_up()  # The flusher then drops the part that it has.
            save.mark_reported()
            raise

    def close(self, timeout_s: float) -> None:
        """Let the flusher finish and go, waiting that long for it."""
        self._closing = True
        self.hang_up()
        if threading.current_thread() is not self._listener:
            self._listener.join(timeout_s)

    def hang_up(self) -> None:
        """Unless closing, this gives up on a save that still waits for other ranks."""
        self.is_open = False
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def _listen(self) -> None:
        with contextlib.suppress(OSError, EOFError, packets.ProtocolError):
            while True:
                message, _ = packets.receive(self._sock, FROM_FLUSHER)
                if isinstance(message, Grant):
                    self._grants.put(message)
                elif isinstance(message, Durable | Failed) and (save := self._save):
                    self._save = None
                    if isinstance(message, Durable):
                        self._on_durable(save)
                    save.settle(message.reason if isinstance(message, Failed) else None)
        with self._lock:
            self.hang_up()
            if self._save:
                self._lose(self._save)
        self._grants.put(None)
        self._sock.close()
        if self._process:
            self._process.wait()

    def _lose(self, save: Save) -> None:
        reason = "the flusher ended before the save was durable"
        # A flusher that was hung up on after the capture leaves the commit to the other ranks'.
        if not self._closing:
            commit.abandon(self._folder, save.which, reason)
        save.settle(reason)
