"""Carry one rank's shard from a node-local folder into another folder, checking each chunk."""

import contextlib
from typing import NamedTuple

from moorage.checkpoint import commit, manifest
from moorage.checkpoint.copies import LOCAL, FolderCopy
from moorage.checkpoint.direct import DirectFile, aligned_room
from moorage.checkpoint.folder import CheckpointId, Folder
from moorage.checkpoint.manifest import DamagedError, File, Manifest


class Piece(NamedTuple):
    file: File
    start: int
    size_bytes: int


def pieces_of(record: Manifest) -> list[Piece]:
    return [
        Piece(file, start, min(file.chunk_bytes, file.size_bytes - start))
        for file in record.shards[0].files
        for start in range(0, file.size_bytes, file.chunk_bytes)
    ]


def room_for(pieces: list[Piece]) -> memoryview:
    return aligned_room(max((piece.size_bytes for piece in pieces), default=1))


class Outlet:
    """Gives a shard's pieces. Whatever is wrong with them is a DamagedError."""

    def __init__(self, folder: Folder, which: CheckpointId) -> None:
        self._copy = FolderCopy(folder, which, LOCAL)

    def read(self, piece: Piece, room: memoryview) -> None:
        try:
            self._copy.read(piece.file, piece.start, room[: piece.size_bytes])
        except OSError as error:
            raise DamagedError(f"{piece.file.name}: {error.strerror}") from error

    def close(self) -> None:
        self._copy.close()


class Inlet:
    """Takes a shard's pieces into a draft. Closed unfinished, it leaves nothing there."""

    def __init__(self, folder: Folder, draft: str, record: Manifest) -> None:
        self._folder, self._draft, self._record = folder, draft, record
        self._files: dict[str, DirectFile] = {}
        self._is_whole = False

    def write(self, piece: Piece, room: memoryview) -> None:
        file, start, size_bytes = piece
        if manifest.checksum(room[:size_bytes]) != file.xxh3[start // file.chunk_bytes]:
            raise DamagedError(
                f"{file.name} fails its checksum in bytes {start} to {start + size_bytes}"
            )
        self._open(file).write(room, start, size_bytes)

    def _open(self, file: File) -> DirectFile:
        if file.name not in self._files:
            commit.start_draft(self._folder, self._draft)
            path = f"{self._draft}/{file.name}"
            self._files[file.name] = DirectFile(self._folder, path, file.size_bytes)
        return self._files[file.name]

    def finish(self) -> None:
        for file in self._record.shards[0].files:
            self._open(file).finish()
        commit.publish_record(self._folder, self._draft, self._record)
        self._is_whole = True

    def close(self) -> None:
        while self._files:
            name, file = self._files.popitem()
            file.close()
            if not self._is_whole:
                self._folder.remove(f"{self._draft}/{name}")


def carry(record: Manifest, outlet: Outlet, inlet: Inlet) -> None:
    """Closes both."""
    with contextlib.closing(outlet), contextlib.closing(inlet):
        room = room_for(pieces := pieces_of(record))
        for piece in pieces:
            outlet.read(piece, room)
            inlet.write(piece, room)
        inlet.finish()
