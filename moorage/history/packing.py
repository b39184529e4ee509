"""Frames in the host cache wait here until the policy sends them raw or has them packed."""

import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from moorage.checkpoint.background import Background
from moorage.checkpoint.frames.blocks import padded, within
from moorage.history import codec
from moorage.history.frames import Frame, Stage
from moorage.history.outflow import Outflow
from moorage.history.store import Store
from moorage.policies.history import batching
from moorage.policies.history.batching import Choice, Load, Model

Chooser = Callable[[Load, Model], Choice]
_PACKED_PART_BYTES = 128 << 10


class Packing:
    def __init__(
        self, store: Store, outflow: Outflow, worker: Background, choose: Chooser | None
    ) -> None:
        """With no `choose`, all goes raw."""
        self._store, self._outflow, self._worker, self._choose = store, outflow, worker, choose
        # Before they are sampled; and after, all together and by how well they pack.
        self._unseen: OrderedDict[Frame, None] = OrderedDict()
        self._pending: OrderedDict[Frame, None] = OrderedDict()
        self._bands = [OrderedDict[Frame, None]() for _ in range(codec.BANDS)]
        self._band_bytes = [0] * codec.BANDS
        self._unsent_bytes = self._packed_bytes = self._packing_bytes = 0
        self._free_at: float | None = None
        self._calibration = codec.Calibration()
        self._pace_s_per_byte = 0.0
        self.lenders_have_room = False

    @property
    def backlog_s(self) -> float:
        """Until a frame that came now would have its turn."""
        unsent_s = self._unsent_bytes * self._outflow.link_s_per_byte
        return self._outflow.backlog_s + unsent_s

    def note_pace(self, size_bytes: int, took_s: float) -> None:
        """A pause says little of the burst that follows it, so it counts only so far."""
        found, was = took_s / max(1, size_bytes), self._pace_s_per_byte
        self._pace_s_per_byte += (min(found, 4 * was or found) - was) / 6

    def stop_packing(self) -> None:
        self._choose = None

    def add(self, frame: Frame) -> None:
        frame.stage, self._unseen[frame] = Stage.PENDING, None
        self._unsent_bytes += frame.raw_bytes

    def bury(self, frame: Frame) -> None:
        if frame.stage is Stage.PENDING:
            self._take(frame)

    @property
    def _is_held(self) -> bool:
        """A short run is over before the flusher has started, and has no core to spare."""
        store = self._store
        return not (self._outflow.is_up or store.job_waits or store.free_share < 0.5)

    def advance(self) -> None:
        if self._is_held:
            return
        while self._unseen:
            self._look_at(next(iter(self._unseen)))
        # The packer takes the oldest, and the link whichever packs worst.
        while self._pending:
            worst = next(iter(next(band for band in reversed(self._bands) if band)))
            frame = worst if self._free_at else next(iter(self._pending))
            model = self._model(frame)
            choice = self._choose(self._load(frame), model) if self._choose else "raw"
            if choice == "wait" or (choice == "compress" and self._free_at):
                return
            self._take(frame)
            self._outflow.add(frame) if choice == "raw" else self._start(frame, model)

    def _look_at(self, frame: Frame) -> None:
        """No sample is needed where the link keeps up."""
        host, link = self._store.host, self._outflow.link_s_per_byte
        is_idle = self._choose is batching.choose and batching.keeps_up(self._load(frame), link)
        if not self._choose or is_idle:
            self._take(frame)
            self._outflow.add(frame)
            return
        frame.ratio = self._calibration.sample(
            host.pages.memory, frame.copies[host], frame.raw_bytes, frame.width
        )
        del self._unseen[frame]
        self._pending[frame] = self._bands[codec.band_of(frame.ratio)][frame] = None
        self._band_bytes[codec.band_of(frame.ratio)] += frame.raw_bytes
        self._packed_bytes += int(frame.raw_bytes * frame.ratio)

    def _model(self, frame: Frame) -> Model:
        pack_s_per_byte = self._calibration.s_per_byte[codec.band_of(frame.ratio)]
        return Model(codec.CALL_S, pack_s_per_byte, frame.ratio, self._outflow.link_s_per_byte)

    def _load(self, frame: Frame) -> Load:
        store, outflow = self._store, self._outflow
        rates = self._calibration.s_per_byte
        return Load(
            frame.raw_bytes,
            unsent_bytes=self._unsent_bytes,
            unsent_pack_s=codec.CALL_S * len(self._pending)
            + sum(rate * self._band_bytes[band] for band, rate in rates.items()),
            unsent_packed_bytes=self._packed_bytes,
            backlog_s=outflow.backlog_s + self._packing_bytes * outflow.link_s_per_byte,
            packer_s=max(self._free_at - time.monotonic(), 1e-6) if self._free_at else 0,
            pace_s=frame.raw_bytes * self._pace_s_per_byte,
            free_share=store.free_share,
            has_other_room=self.lenders_have_room or outflow.disks_have_room,
        )

    def _take(self, frame: Frame) -> None:
        self._unsent_bytes -= frame.raw_bytes
        if frame in self._unseen:
            del self._unseen[frame]
            return
        del self._pending[frame], self._bands[codec.band_of(frame.ratio)][frame]
        self._band_bytes[codec.band_of(frame.ratio)] -= frame.raw_bytes
        self._packed_bytes -= int(frame.raw_bytes * frame.ratio)

    def _start(self, frame: Frame, model: Model) -> None:
        frame.stage = Stage.AWAY
        self._store.pin(frame)
        self._free_at = time.monotonic() + model.call_s + frame.raw_bytes * model.pack_s_per_byte
        self._packing_bytes = int(frame.raw_bytes * model.ratio)
        self._worker.submit(self._store.guarded(partial(self._pack, frame)))

    def _pack(self, frame: Frame) -> None:
        """The packed bytes take the raw ones' place, so packing never needs room."""
        store, host, began = self._store, self._store.host, time.monotonic()
        views = host.views(frame.copies[host], frame.raw_bytes)
        sizes = _merged([size for size, _ in frame.parts] or [frame.raw_bytes], frame.ratio)
        try:
            packed = codec.pack(views, frame.width, self._calibration.level, sizes)
        except (MemoryError, codec.Error):
            packed = []
        took_s, stored_bytes = time.monotonic() - began, sum(padded(len(each)) for each in packed)
        with store.changed:
            self._calibration.learn(frame.ratio, frame.raw_bytes, took_s)
            if packed and frame.live and stored_bytes < padded(frame.raw_bytes):
                store.changed.wait_for(lambda: frame.pins == 1)
                self._replace(frame, sizes, packed)
            self._free_at, self._packing_bytes = None, 0
            self._outflow.add(frame)
            store.unpin(frame)
            store.advance()

    def _replace(self, frame: Frame, sizes: list[int], packed: list[bytes]) -> None:
        host, start = self._store.host, 0
        for each in packed:
            part = memoryview(each)
            frame.stored_bytes = start + len(part)
            for at, count in within(frame.copies[host], start, len(part)):
                host.pages.memory[at : at + count], part = part[:count], part[count:]
            start = padded(frame.stored_bytes)
        frame.is_packed = True
        frame.parts = list(zip(sizes, map(len, packed), strict=True)) if packed[1:] else []
        host.trim(frame, frame.stored_bytes)


def _merged(sizes: list[int], ratio: float) -> list[int]:
    """The better parts pack, the more go together, so that padding them wastes little."""
    merged = [0]
    for size_bytes in sizes:
        if merged[-1] * ratio >= _PACKED_PART_BYTES:
            merged.append(0)
        merged[-1] += size_bytes
    return merged
