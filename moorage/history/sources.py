"""Read a frame's stored bytes, verified, from the nearest place beyond the cache that has them."""

import contextlib
import os
import threading
from collections.abc import Callable

from moorage.checkpoint.folder import Folder
from moorage.checkpoint.frames import blocks
from moorage.history.disks import Disk
from moorage.history.frames import Frame
from moorage.history.store import Store
from moorage.protocol.history import Place

LENDER, FOLDER = "lender", "folder"


class _Segment:
    def __init__(self, folder: Folder, name: str) -> None:
        self.name, self.fd = name, -1
        self.fd = blocks.bypass_page_cache(folder.open(name))

    def __del__(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fd)


class Sources:
    def __init__(self, store: Store, folder: Folder) -> None:
        self._store, self._folder = store, folder
        # The last that each thread has read.
        self._segments: dict[int, _Segment] = {}
        # Gives a lent frame's bytes, or why not.
        self.recall: Callable[[Frame], memoryview | str] | None = None

    def nearest(self, frame: Frame) -> Disk | str:
        for disk in self._store.disks:
            if disk in frame.copies and not (disk.is_broken and frame.place):
                return disk
        return FOLDER if frame.lender is None else LENDER

    def load(self, frame: Frame, views: list[memoryview]) -> str | None:
        """Without the lock, and with the frame pinned. Returns the fault, if it has failed."""
        source, fault = self.nearest(frame), "it is in no level"
        if isinstance(source, Disk):
            if not (found := self._from_disk(source, frame, views)):
                return None
            source.give_up(f"it {found}")
            fault = f"the level {source.path} {found}"
        if source == LENDER and self.recall:
            if isinstance(data := self.recall(frame), str):
                fault = data
            else:
                for view in views:
                    count = min(len(view), len(data))
                    view[:count], data = data[:count], data[count:]
                if _is_right(frame, views):
                    return None
                fault = "its lender gave back other bytes than it took"
        if not frame.place:
            return fault
        # Opened anew, a file that another node has written to shows its new end.
        return self._from_folder(frame, frame.place, views) and self._from_folder(
            frame, frame.place, views
        )

    def _from_disk(self, disk: Disk, frame: Frame, views: list[memoryview]) -> str | None:
        try:
            blocks.read(disk.fd, frame.copies.get(disk, []), views)
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        return None if _is_right(frame, views) else "gave back other bytes than it took"

    def _from_folder(self, frame: Frame, place: Place, views: list[memoryview]) -> str | None:
        segment = self._segments.pop(thread := threading.get_ident(), None)
        try:
            if not segment or segment.name != place.file:
                segment = _Segment(self._folder, place.file)
            blocks.read(segment.fd, [(place.start, blocks.padded(place.size_bytes))], views)
        except OSError as error:
            return f"{place.file}: {error.strerror}"
        if not _is_right(frame, views):
            end = place.start + place.size_bytes
            return f"{place.file} fails its checksum in bytes {place.start} to {end}"
        self._segments[thread] = segment
        return None

    def close(self) -> None:
        self._segments.clear()


def _is_right(frame: Frame, views: list[memoryview]) -> bool:
    return blocks.checksum(views, frame.stored_bytes) == frame.xxh3
