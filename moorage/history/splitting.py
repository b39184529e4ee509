"""Take a durable batch apart, so that a snapshot that is read by itself is fetched by itself."""

import bisect
import itertools

from moorage.checkpoint.frames.blocks import padded, within
from moorage.history.frames import DEVICE, DURABLE, Frame, Stage
from moorage.history.ledger import Ledger
from moorage.history.store import Store
from moorage.protocol.history import Place


def can_split(frame: Frame) -> bool:
    is_busy = frame.pins or frame.is_wanted or frame.lender is not None
    return len(frame.parts) > 1 and frame.stage is Stage.DURABLE and not is_busy


def split(store: Store, ledger: Ledger, frame: Frame) -> None:
    """Each part becomes a frame, with its share of every copy. No byte moves."""
    place = frame.place
    assert place
    copies = {level: level.hand_over(frame) for level in list(frame.copies)}
    raw_starts = [0, *itertools.accumulate(raw_bytes for raw_bytes, _ in frame.parts)]
    pieces, start = [], 0
    for (raw_bytes, stored_bytes), raw_start, xxh3 in zip(
        frame.parts, raw_starts, place.parts, strict=False
    ):
        piece = Frame(frame.number, Stage.DURABLE, DURABLE)
        piece.place, piece.xxh3 = Place(place.file, place.start + start, stored_bytes, xxh3), xxh3
        piece.raw_bytes, piece.stored_bytes, piece.width = raw_bytes, stored_bytes, frame.width
        piece.is_packed, piece.on_device = frame.is_packed, frame.on_device
        piece.used_at = frame.used_at
        for level, extents in copies.items():
            first, size = (raw_start, raw_bytes) if level.depth == DEVICE else (start, stored_bytes)
            piece.copies[level] = within(extents, first, padded(size))
        pieces.append(piece)
        start += padded(stored_bytes)
    # First, in case a signal handler breaks this off: a count that is too high only costs room.
    ledger.files[place.file] += len(pieces)
    for row in frame.rows:
        # A row that shares its frame is its snapshot's last.
        if row.entry.rows and row.entry.rows[-1] is row:
            index = bisect.bisect_right(raw_starts, row.at) - 1
            piece = pieces[index]
            row.entry.rows[-1] = row._replace(frame=piece, at=row.at - raw_starts[index])
            piece.rows.append(row.entry.rows[-1])
            piece.live += 1
    # The ledger may still have to go through its rows.
    frame.stage = Stage.GONE
    ledger.files[place.file] -= 1
    store.loose.pop(frame, None)
    for piece in pieces:
        store.order.note_new(piece)
        store.reconsider((piece,))
        store.bury_if_dead(piece)
