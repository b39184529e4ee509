"""One rank's share of one save, from the pool to the disk and on to the commit."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue

import msgspec

from moorage.checkpoint import commit, manifest, prune
from moorage.checkpoint.folder import CheckpointId, Folder, attempt_path
from moorage.checkpoint.pace import Pace
from moorage.checkpoint.pool import Pool
from moorage.errors import CheckpointError
from moorage.protocol.flusher import Begin, Durable, Failed, Grant, Open
from moorage.units import printable


class Flush:
    """One thread calls `add` and `end` while another is in `run`."""

    def __init__(
        self, folder: Folder, pool: Pool, client: Open, begin: Begin, chunk_bytes: int, pace: Pace
    ) -> None:
        self._pace = pace
        self._folder, self._pool, self._client, self._begin = folder, pool, client, begin
        self._chunk_bytes = chunk_bytes
        self._which = CheckpointId(client.attempt, begin.sequence)
        self._queue: SimpleQueue[Grant | None] = SimpleQueue()
        self._broken_off: str | None = None
        self._committed_here = False

    def add(self, chunk: Grant) -> None:
        self._queue.put(chunk)

    def end(self, broken_off: str | None = None) -> None:
        self._broken_off = broken_off
        self._queue.put(None)

    def run(self, client_gone: threading.Event) -> Durable | Failed | None:
        """The outcome, or None if it rests with other ranks and nobody is left to tell."""
        chunks: Iterator[Grant] = iter(self._queue.get, None)
        try:
            if self._client.rank == 0:
                commit.sweep(self._folder, before=self._which)
            commit.start_draft(self._folder, self._which)
            commit.publish_record(self._folder, self._which, self._write(chunks))
            return Durable(self._which.sequence) if self._see_committed(client_gone) else None
        except Exception as error:  # Whatever it is, the job must not be left waiting.
            reason = self._reason(error)
            commit.abandon(self._folder, self._which, reason)
            for chunk in chunks:
                self._pool.give_back(chunk.pool_offset)
            return Failed(self._which.sequence, reason)

    def tidy(self) -> None:
        """Deleting is slow, so it comes after the job has been told."""
        if self._committed_here:
            with contextlib.suppress(OSError):
                prune.delete_retired(self._folder, attempt_path(self._which.attempt))

    def _write(self, chunks: Iterator[Grant]) -> manifest.Manifest:
        begin, client = self._begin, self._client
        contents = bytearray(begin.contents_bytes)
        sums: list[dict[int, str]] = [{} for _ in begin.files]
        with contextlib.ExitStack() as stack:
            fds = []
            for name, _ in begin.files:
                fds.append(self._folder.create(f"{self._which.draft}/{name}"))
                stack.callback(os.close, fds[-1])
            for chunk in chunks:
                data = self._pool.memory[chunk.pool_offset : chunk.pool_offset + chunk.size_bytes]
                try:
                    if chunk.part == len(fds):
                        contents[chunk.start : chunk.start + len(data)] = data
                    else:
                        sums[chunk.part][chunk.start] = manifest.checksum(data)
                        self._pace.spend(len(data))
                        _write_all(fds[chunk.part], data, chunk.start)
                finally:
                    self._pool.give_back(chunk.pool_offset)
            if self._broken_off:
                raise CheckpointError(self._broken_off)
            for fd in fds:
                os.fsync(fd)
        files = [
            manifest.File(name, size, self._chunk_bytes, [found[at] for at in sorted(found)])
            for (name, size), found in zip(begin.files, sums, strict=True)
        ]
        return manifest.Manifest(
            attempt=client.attempt,
            sequence=begin.sequence,
            step=begin.step,
            captured_at=begin.captured_at,
            ranks=client.ranks,
            shards=[manifest.Shard(client.rank, files, msgspec.Raw(bytes(contents)))],
        )

    def _see_committed(self, client_gone: threading.Event) -> bool:
        """Every flusher keeps trying, in case the last to publish died or saw a stale listing."""
        folder, which, client = self._folder, self._which, self._client
        began = time.monotonic()
        while True:
            if commit.try_commit(folder, which, client.ranks, str(client.rank)):
                self._committed_here = True
                with contextlib.suppress(OSError):
                    prune.retire(folder, which, client.keep, self._begin.damaged)
                return True
            # In this order: a commit also takes the record away.
            reason = commit.failure(folder, which)
            dropped = not commit.has_record(folder, which, client.rank)
            if commit.is_committed(folder, which):
                return True
            if dropped or reason is not None:
                raise CheckpointError(reason or "another rank could not write its shard")
            # Adds at most a twentieth to the wait, and spares the file server in a long one.
            if client_gone.wait(min(0.002 + (time.monotonic() - began) / 20, 0.5)):
                return False

    def _reason(self, error: Exception) -> str:
        with contextlib.suppress(OSError):
            if known := commit.failure(self._folder, self._which):
                return printable(known, 500)
        rank = f"rank {self._client.rank}: " if self._client.ranks > 1 else ""
        return printable(f"{rank}{error}", 500)


def _write_all(fd: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)
