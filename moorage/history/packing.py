"""Frames in the host cache wait here until the policy sends them raw or has them packed."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from moorage.checkpoint.background import Background
from moorage.checkpoint.frames.blocks import padded
from moorage.history import codec
from moorage.history.frames import Frame, Stage
from moorage.history.outflow import Outflow
from moorage.history.store import Store
from moorage.policies.history import batching
from moorage.policies.history.batching import Choice, Load, Model

Chooser = Callable[[Load, Model], Choice]


class Packing:
    def __init__(
        self, store: Store, outflow: Outflow, worker: Background, choose: Chooser | None
    ) -> None:
        """With no `choose`, all goes raw."""
        self._store, self._outflow, self._worker, self._choose = store, outflow, worker, choose
        self._pending: OrderedDict[Frame, None] = OrderedDict()
        self._unseen: deque[Frame] = deque()
        self._pending_bytes = self._packing_bytes = 0
        self._free_at: float | None = None
        self._calibration = codec.Calibration()
        self.pace_s_per_byte = 0.0
        self.lenders_have_room = False
        self.raw_bytes = self.stored_bytes = 0

    @property
    def backlog_s(self) -> float:
        """Until a frame that came now would have its turn."""
        unsent_s = self._pending_bytes * self._outflow.link_s_per_byte
        return self._outflow.backlog_s + unsent_s

    def stop_packing(self) -> None:
        self._choose = None

    def add(self, frame: Frame) -> None:
        frame.stage, self._pending[frame] = Stage.PENDING, None
        self._pending_bytes += frame.raw_bytes
        self._unseen.append(frame)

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
        self._decide_in_turn()
        # What will never be packed need not wait behind what will.
        while self._unseen:
            frame = self._unseen.popleft()
            if frame in self._pending and self._ratio(frame) > batching.INCOMPRESSIBLE:
                self._take(frame)
                self._pass_on(frame)

    def _decide_in_turn(self) -> None:
        while self._pending:
            frame = next(iter(self._pending))
            choice, model = self._decide(frame)
            if choice == "wait" or (model and choice == "compress" and self._free_at):
                return
            self._take(frame)
            if choice == "raw" or not model:
                self._pass_on(frame)
                continue
            frame.stage = Stage.AWAY
            self._store.pin(frame)
            self._free_at = (
                time.monotonic() + model.call_s + frame.raw_bytes * model.pack_s_per_byte
            )
            self._packing_bytes = int(frame.raw_bytes * model.ratio)
            self._worker.submit(partial(self._pack, frame))

    def _decide(self, frame: Frame) -> tuple[Choice, Model | None]:
        store, outflow = self._store, self._outflow
        link = outflow.link_s_per_byte
        load = Load(
            frame.raw_bytes,
            queued_bytes=self._pending_bytes - frame.raw_bytes,
            backlog_s=outflow.backlog_s + self._packing_bytes * link,
            packer_s=max(self._free_at - time.monotonic(), 1e-6) if self._free_at else 0,
            pace_s=0 if store.job_waits else frame.raw_bytes * self.pace_s_per_byte,
            free_share=store.free_share,
            has_other_room=self.lenders_have_room or outflow.disks_have_room,
        )
        # No sample is needed where the link keeps up.
        is_idle = self._choose is batching.choose and batching.keeps_up(load, link)
        if not self._choose or is_idle:
            return "raw", None
        ratio = self._ratio(frame)
        model = Model(codec.CALL_S, self._calibration.s_per_byte(ratio), ratio, link)
        return self._choose(load, model), model

    def _ratio(self, frame: Frame) -> float:
        if frame.ratio is None:
            host = self._store.host
            frame.ratio = self._calibration.sample(
                host.pages.memory, frame.copies[host], frame.raw_bytes, frame.width
            )
        return frame.ratio

    def _take(self, frame: Frame) -> None:
        del self._pending[frame]
        self._pending_bytes -= frame.raw_bytes

    def _pass_on(self, frame: Frame) -> None:
        self.raw_bytes += frame.raw_bytes
        self.stored_bytes += frame.stored_bytes
        self._outflow.add(frame)

    def _pack(self, frame: Frame) -> None:
        """The packed bytes take the raw ones' place, so packing never needs room."""
        store, host, began = self._store, self._store.host, time.monotonic()
        views = host.views(frame.copies[host], frame.raw_bytes)
        try:
            packed = memoryview(codec.pack(views, frame.width))
        except MemoryError:
            packed = None
        took_s = time.monotonic() - began
        with store.changed:
            self._calibration.learn(frame.ratio or 0, frame.raw_bytes, took_s)
            if packed and frame.live and padded(len(packed)) < padded(frame.raw_bytes):
                store.changed.wait_for(lambda: frame.pins == 1)
                frame.is_packed, frame.stored_bytes = True, len(packed)
                for view in host.views(frame.copies[host], len(packed)):
                    view[:], packed = packed[: len(view)], packed[len(view) :]
                host.trim(frame, frame.stored_bytes)
            self._free_at, self._packing_bytes = None, 0
            self._pass_on(frame)
            store.unpin(frame)
            store.advance()
