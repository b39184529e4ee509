"""What a history is made of. Snapshots are cut into rows, and rows lie side by side in frames.

A frame is what moves between levels: a piece of a large snapshot, or a batch of small ones.
"""

import enum
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from moorage.protocol.history import Extents, Place

if TYPE_CHECKING:
    from moorage.history.level import Level

# How far from the job a copy is. A lender counts as a local disk.
DEVICE, HOST, LOCAL, DURABLE = range(4)
# Rows begin on such boundaries, so that shuffling lines up the bytes of every row's numbers.
ALIGN_BYTES = 16


class Form(msgspec.Struct, frozen=True, array_like=True):
    """What a snapshot's bytes mean. A "tree" has as its shape the place of its description."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int
    device: str = ""


class Entry:
    """One version of a snapshot."""

    __slots__ = ("form", "key", "older", "rows", "serial")

    def __init__(self, key: int, serial: int, form: Form) -> None:
        self.key, self.serial, self.form = key, serial, form
        self.rows: list[Row] = []
        # The version that this replaces, which is kept until this is durable.
        self.older: Entry | None = None


class Row(NamedTuple):
    entry: Entry
    frame: "Frame"
    # Where in the snapshot, and where in the frame's raw bytes.
    start: int
    at: int
    size_bytes: int


class Stage(enum.Enum):
    """A frame's way out, in order."""

    OPEN = enum.auto()
    ON_DEVICE = enum.auto()
    PENDING = enum.auto()
    READY = enum.auto()
    # With a worker, the flusher or a lender, who will answer.
    AWAY = enum.auto()
    DURABLE = enum.auto()
    LOST = enum.auto()
    GONE = enum.auto()


class Frame:
    __slots__ = (
        "copies",
        "fault",
        "fetching",
        "floor",
        "is_packed",
        "is_wanted",
        "lender",
        "live",
        "number",
        "on_device",
        "owner",
        "parts", "pins",
        "place",
        "ratio",
        "raw_bytes",
        "rows",
        "stage",
        "stored_bytes",
        "ticket",
        "used_at",
        "uses",
        "width",
        "xxh3",
    )  # fmt: skip

    def __init__(self, number: int, stage: Stage, floor: int) -> None:
        self.number, self.stage = number, stage
        self.rows: list[Row] = []
        # How many of the rows still count.
        self.live = 0
        self.raw_bytes = self.stored_bytes = 0
        # A batch's, raw and stored, if it has several. Each holds whole rows, in whole blocks.
        self.parts: list[tuple[int, int]] = []
        # The size of its numbers, and what a sample of it packs to.
        self.width = 1
        self.ratio = 1.0
        # A device holds it raw, and every other level as it is stored.
        self.is_packed = self.on_device = False
        self.copies: dict[Level, Extents] = {}
        # Its farthest whole copy. Any nearer one can go.
        self.floor = floor
        self.place: Place | None = None
        self.xxh3: str | None = None
        self.ticket: int | None = None
        self.pins = 0
        self.fetching: set[int] = set()
        self.fault: str | None = None
        # Its places in the hinted order.
        self.uses: list[int] = []
        self.used_at = 0
        self.is_wanted = False
        # The rank that holds it for us; or the rank and attempt that we hold it for.
        self.lender: int | None = None
        self.owner: tuple[int, int] | None = None
