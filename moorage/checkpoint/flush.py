"""One rank's share of one save, from the pool to the disks and on to the commit.

With a node-local folder a chunk goes there first, which frees its slot, and is read back when the
shared file system is ready for it.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

import msgspec

from moorage.checkpoint import commit, manifest, prune
from moorage.checkpoint.direct import DirectFile, aligned_room
from moorage.checkpoint.folder import SHARD_FILE, CheckpointId, Folder, attempt_path
from moorage.checkpoint.levels.local import LocalFolder
from moorage.checkpoint.pace import Pace
from moorage.checkpoint.pool import Loan, Pool
from moorage.errors import CheckpointError
from moorage.protocol.flusher import Begin, Chunk, Durable, Failed, Open, Staged
from moorage.protocol.packets import ProtocolError
from moorage.units import printable

# One checksums a chunk while the others keep the disk's queue from running dry.
_WRITERS = 3
_OTHER_RANK = "another rank could not write its shard"


class Client(NamedTuple):
    request: Open
    folder: Folder
    local: LocalFolder | None
    pool: Pool
    loan: Loan
    pace: Pace
    send: Callable[[msgspec.Struct], None]


class _Chunks:
    """A queue that several threads drain, until it is ended."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Chunk, DirectFile | None] | None] = SimpleQueue()

    def put(self, chunk: Chunk, staged_in: DirectFile | None = None) -> None:
        self._queue.put((chunk, staged_in))

    def end(self) -> None:
        self._queue.put(None)

    def __iter__(self) -> Iterator[tuple[Chunk, DirectFile | None]]:
        yield from iter(self._queue.get, None)
        self.end()


class Flush:
    """One thread calls `add`, `end` and `cancel` while another is in `run`."""

    def __init__(self, client: Client, begin: Begin) -> None:
        if not all(SHARD_FILE.fullmatch(name) for name, _ in begin.files):
            raise ProtocolError("a save names a file that is no shard")
        self._client, self._begin, self._folder = client, begin, client.folder
        self.which = CheckpointId(client.request.attempt, begin.sequence)
        self._sums: list[dict[int, str]] = [{} for _ in begin.files]
        self._contents: dict[int, bytes] = {}
        self._broken_off: str | None = None
        self._error: Exception | None = None
        self._committed_here = self._committed = False
        self._captured = self._to_share = _Chunks()
        self._local_files: list[DirectFile] = []
        self._stager: threading.Thread | None = None
        if client.local and not client.local.is_broken:
            self._to_share = _Chunks()
            self._stager = threading.Thread(target=self._stage, args=(client.local,))
            self._stager.start()

    def add(self, chunk: Chunk) -> None:
        pool, loan, files = self._client.pool, self._client.loan, self._begin.files
        if chunk.part > len(files) or chunk.size_bytes > loan.chunk_bytes:
            raise ProtocolError("a chunk that is no part of the save")
        pool.note_filled(loan, chunk.pool_offset)
        if chunk.part < len(files):
            self._captured.put(chunk)
        else:
            self._contents[chunk.start] = bytes(self._slot(chunk)[: chunk.size_bytes])
            pool.note_written(loan, chunk.pool_offset, None)

    def end(self, broken_off: str | None) -> None:
        self._broken_off = broken_off
        self._captured.end()

    def cancel(self) -> None:
        self._error = self._error or CheckpointError(_OTHER_RANK)

    def run(self, client_gone: threading.Event) -> Durable | Failed | None:
        """The outcome, or None if it rests with other ranks and nobody is left to tell."""
        which, folder = self.which, self._folder
        try:
            if self._client.request.rank == 0:
                commit.sweep(folder, CheckpointId(which.attempt, self._begin.settled_before))
            commit.start_draft(folder, which.draft)
            self._share()
            commit.publish_record(folder, which.draft, self._record())
            self._committed = self._see_committed(client_gone)
            return Durable(which.sequence) if self._committed else None
        except Exception as error:  # Whatever it is, the job must not be left waiting.
            self._error = error
            self._write_shared([])
            reason = self._reason(error)
            commit.abandon(folder, which, reason)
            return Failed(which.sequence, reason)
        finally:
            if self._stager:
                self._stager.join()
            for file in self._local_files:
                file.close()
            if self._client.local and self._committed:
                self._client.local.note_committed(which)

    def tidy(self) -> None:
        """Deleting is slow, so it comes after the job has been told."""
        with contextlib.suppress(OSError):
            if self._committed_here:
                prune.delete_retired(self._folder, attempt_path(self.which.attempt))
            if self._client.local and self._committed:
                self._client.local.prune(self.which, spare=0)

    def _slot(self, chunk: Chunk) -> memoryview:
        return self._client.pool.memory[chunk.pool_offset :][: self._client.loan.chunk_bytes]

    def _sum(self, chunk: Chunk) -> str:
        sums = self._sums[chunk.part]
        if chunk.start not in sums:
            sums[chunk.start] = manifest.checksum(self._slot(chunk)[: chunk.size_bytes])
        return sums[chunk.start]

    def _free(self, chunk: Chunk) -> None:
        checksum = self._sums[chunk.part].get(chunk.start)
        self._client.pool.note_written(self._client.loan, chunk.pool_offset, checksum)

    def _stage(self, local: LocalFolder) -> None:
        """A local disk that fails costs only its copy: the rest goes on from the pool."""
        files, fault = self._local_files, None
        try:
            for chunk, _ in self._captured:
                try:
                    if not files:
                        local.start(self.which)
                        for name, size in self._begin.files:
                            files.append(local.create(self.which, name, size))
                    self._sum(chunk)
                    files[chunk.part].write(self._slot(chunk), chunk.start, chunk.size_bytes)
                except BaseException:
                    self._to_share.put(chunk)
                    raise
                self._free(chunk)
                self._to_share.put(chunk, files[chunk.part])
            self._to_share.end()
            record = self._record()
            for file in files:
                file.finish()
            local.publish(record)
        except Exception as error:
            fault = printable(str(error), 500)
            for chunk, _ in self._captured:
                self._to_share.put(chunk)
            self._to_share.end()
            local.discard(self.which, [name for name, _ in self._begin.files])
        self._client.send(Staged(self.which.sequence, None if self._broken_off else fault))

    def _share(self) -> None:
        with contextlib.ExitStack() as stack:
            files = []
            for name, size in self._begin.files:
                files.append(DirectFile(self._folder, f"{self.which.draft}/{name}", size))
                stack.callback(files[-1].close)
            chunks = sum(size for _, size in self._begin.files) // self._client.loan.chunk_bytes
            others = [
                threading.Thread(target=self._write_shared, args=(files,))
                for _ in range(min(_WRITERS - 1, chunks))
            ]
            with contextlib.ExitStack() as writing:
                for thread in others:
                    thread.start()
                    writing.callback(thread.join)
                self._write_shared(files)
            if self._error or self._broken_off:
                raise self._error or CheckpointError(self._broken_off)
            for file in files:
                file.finish()

    def _write_shared(self, files: list[DirectFile]) -> None:
        """After an error it still drains the queue, since the capture needs its slots back."""
        spare = None
        for chunk, staged_in in self._to_share:
            try:
                if self._error or self._broken_off:
                    continue
                checksum, room = self._sum(chunk), self._slot(chunk)
                if staged_in:
                    room = spare = spare or aligned_room(len(room))
                    self._read_back(staged_in, chunk, room, checksum)
                self._client.pace.spend(chunk.size_bytes)
                files[chunk.part].write(room, chunk.start, chunk.size_bytes)
            except Exception as error:
                self._error = self._error or error
            finally:
                if not staged_in:
                    self._free(chunk)

    def _read_back(self, file: DirectFile, chunk: Chunk, room: memoryview, checksum: str) -> None:
        try:
            file.read(room, chunk.start, chunk.size_bytes)
            if manifest.checksum(room[: chunk.size_bytes]) == checksum:
                return
            fault = "gave back other bytes than it took"
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        assert self._client.local
        self._client.local.is_broken = True
        raise CheckpointError(f"the local disk {fault}; later saves go round it")

    def _record(self) -> manifest.Manifest:
        if self._broken_off:
            raise CheckpointError(self._broken_off)
        begin, request = self._begin, self._client.request
        chunk_bytes = self._client.loan.chunk_bytes
        files = [
            manifest.File(name, size, chunk_bytes, [sums[at] for at in range(0, size, chunk_bytes)])
            for (name, size), sums in zip(begin.files, self._sums, strict=True)
        ]
        contents = b"".join(piece for _, piece in sorted(self._contents.items()))
        return manifest.Manifest(
            attempt=request.attempt,
            sequence=begin.sequence,
            step=begin.step,
            captured_at=begin.captured_at,
            ranks=request.ranks,
            shards=[manifest.Shard(request.rank, files, msgspec.Raw(contents))],
        )

    def _see_committed(self, client_gone: threading.Event) -> bool:
        """Every flusher keeps trying, in case the last to publish died or saw a stale listing."""
        folder, which, request = self._folder, self.which, self._client.request
        began = time.monotonic()
        while True:
            if commit.try_commit(folder, which, request.ranks, str(request.rank)):
                self._committed_here = True
                with contextlib.suppress(OSError):
                    prune.retire(folder, which, request.keep, self._begin.damaged)
                return True
            # In this order: a commit also takes the record away.
            reason = commit.failure(folder, which)
            dropped = not commit.has_record(folder, which, request.rank)
            if commit.is_committed(folder, which):
                return True
            if dropped or reason is not None or self._error:
                raise CheckpointError(reason or _OTHER_RANK)
            # Adds at most a twentieth to the wait, and spares the file server in a long one.
            if client_gone.wait(min(0.002 + (time.monotonic() - began) / 20, 0.5)):
                return False

    def _reason(self, error: Exception) -> str:
        with contextlib.suppress(OSError):
            if known := commit.failure(self._folder, self.which):
                return printable(known, 500)
        request = self._client.request
        return printable(f"rank {request.rank}: " * (request.ranks > 1) + str(error), 500)
