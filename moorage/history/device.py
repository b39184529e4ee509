"""The level in a device's memory, and the thread that moves frames between it and the host.

Imported only for a tensor that is on a device.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from moorage.checkpoint.background import Background
from moorage.checkpoint.frames.blocks import within
from moorage.checkpoint.pool import BLOCK_BYTES
from moorage.checkpoint.providers.contract import Block
from moorage.checkpoint.providers.tensors import TensorBlock
from moorage.history.frames import DEVICE, Frame, Stage
from moorage.history.level import Level
from moorage.history.prefetch import raw_bytes_of
from moorage.history.store import Store
from moorage.protocol.history import Extents

_PINNED_FOR_ALL_DEVICES = 1
_MOST_UNDER_WAY = 4


class Cuda:
    """Orders the job's copies and ours, each on its own stream."""

    def __init__(self, name: str) -> None:
        self._device = device = torch.device(name)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._last_use: Any = None

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    @contextlib.contextmanager
    def in_job(self) -> Iterator[None]:
        """Queued behind the job's work, and not waited for."""
        stream = torch.cuda.current_stream(self._device)
        if self._last_use:
            stream.wait_event(self._last_use)
        try:
            yield
        finally:
            self._last_use = stream.record_event()

    @contextlib.contextmanager
    def beside_job(self) -> Iterator[None]:
        # A new thread is on device 0, and would make a context there.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if self._last_use:
                self._stream.wait_event(self._last_use)
            try:
                yield
            finally:
                self._stream.synchronize()

    def register(self, address: int, size_bytes: int) -> Callable[[], object] | None:
        """Returns how to undo it. Where it is refused, copies go through the driver's buffer."""
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if int(runtime.cudaHostRegister(address, size_bytes, _PINNED_FOR_ALL_DEVICES)) == 0:
            return partial(runtime.cudaHostUnregister, address)
        # The runtime keeps the error for this thread's next launch to trip over: let this be it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)
        return None


class Device(Level):
    def __init__(
        self,
        store: Store,
        name: str,
        size_bytes: int | None,
        driver: Cuda,
        on_host: Callable[[Frame], None],
        on_fault: Callable[[str], None],
    ) -> None:
        """With no size, as much as the host cache, up to a tenth of what the device has free."""
        size_bytes = size_bytes or min(store.host.size_bytes, driver.free_bytes() // 10)
        size_bytes = max(store.frame_bytes, size_bytes - size_bytes % BLOCK_BYTES)
        # The job's queued work may still use the block that the allocator gives.
        with torch.inference_mode(False), driver.in_job():
            self._memory = torch.empty(size_bytes, dtype=torch.uint8, device=name)
        super().__init__(DEVICE, size_bytes, store.order)
        self.space.give([(0, size_bytes)])
        self.name, self._store, self._driver = name, store, driver
        self._on_host, self._on_fault = on_host, on_fault
        self._waiting: OrderedDict[Frame, None] = OrderedDict()
        self._uploads = 0
        self._is_registered = False
        self._unregister: Callable[[], object] | None = None
        self._worker = Background("device")

    def write(self, extents: Extents, at: int, block: Block, start: int, size_bytes: int) -> None:
        assert isinstance(block, TensorBlock)
        with self._driver.in_job():
            for offset, count in within(extents, at, size_bytes):
                self._memory[offset : offset + count].copy_(block.bytes_at(start, count))
                start += count

    def read(self, extents: Extents, at: int, block: Block, start: int, size_bytes: int) -> None:
        with self._driver.in_job():
            for offset, count in within(extents, at, size_bytes):
                data = self._memory[offset : offset + count]
                if isinstance(block, TensorBlock):
                    block.write_tensor(start, data)
                else:
                    block.write(start, data.cpu().numpy().data)
                start += count

    def add(self, frame: Frame) -> None:
        frame.stage, self._waiting[frame] = Stage.ON_DEVICE, None

    def bury(self, frame: Frame) -> None:
        self._waiting.pop(frame, None)

    def advance(self) -> None:
        host = self._store.host
        while self._waiting:
            frame = next(iter(self._waiting))
            if not (extents := host.reserve(frame.raw_bytes)):
                return
            del self._waiting[frame]
            frame.stage = Stage.AWAY
            self._store.pin(frame)
            self._worker.submit(self._store.guarded(partial(self._download, frame, extents)))

    def prefetch(self, frame: Frame, wanted_at: int) -> bool:
        if not frame.on_device or self in frame.copies or DEVICE in frame.fetching or frame.fault:
            return True
        if self._store.host not in frame.copies or self._uploads >= _MOST_UNDER_WAY:
            return False
        if not (extents := self.reserve(frame.raw_bytes, wanted_at)):
            return False
        self._store.pin(frame)
        frame.fetching.add(DEVICE)
        self._uploads += 1
        self._worker.submit(self._store.guarded(partial(self._upload, frame, extents)))
        return True

    def _download(self, frame: Frame, extents: Extents) -> None:
        store, host, fault = self._store, self._store.host, None
        try:
            host.prepare(extents)
            self._copy(frame.copies[self], host.views(extents, frame.raw_bytes), upwards=False)
        except (RuntimeError, OSError) as error:
            fault = f"the copy from {self.name} failed: {error}"
        with store.changed:
            if fault:
                host.space.give(extents)
                self.add(frame)
                self._on_fault(fault)
            else:
                store.install(host, frame, extents)
                self._on_host(frame)
            store.unpin(frame)
            # After a fault, the next try comes with the next tick.
            store.changed.notify_all() if fault else store.advance()

    def _upload(self, frame: Frame, extents: Extents) -> None:
        store, host, fault = self._store, self._store.host, None
        try:
            views = host.views(frame.copies[host], frame.stored_bytes)
            views = [raw_bytes_of(frame, views).data] if frame.is_packed else views
            self._copy(extents, views, upwards=True)
        except (RuntimeError, ValueError, MemoryError) as error:
            fault = repr(error)
        with store.changed:
            frame.fetching.discard(DEVICE)
            frame.fault = fault
            self._uploads -= 1
            self.space.give(extents) if fault else store.install(self, frame, extents)
            store.unpin(frame)
            store.advance()

    def _copy(self, extents: Extents, views: list[memoryview], *, upwards: bool) -> None:
        host, at = self._store.host, 0
        with self._driver.beside_job():
            # Any sooner, registering would touch the rest while it holds the driver's lock.
            if not self._is_registered and host.touched_bytes == host.size_bytes:
                self._is_registered = True
                self._unregister = self._driver.register(host.pages.address, host.size_bytes)
            for view in views:
                near, done = torch.frombuffer(view, dtype=torch.uint8), 0
                for offset, count in within(extents, at, len(view)):
                    ends = self._memory[offset : offset + count], near[done : done + count]
                    target, source = ends if upwards else ends[::-1]
                    target.copy_(source, non_blocking=True)
                    done += count
                at += done

    def close(self, timeout_s: float) -> None:
        self._worker.submit(self._let_go)
        self._worker.close(timeout_s)

    def _let_go(self) -> None:
        with contextlib.suppress(RuntimeError), self._driver.beside_job():
            if self._unregister:
                self._unregister()
        del self._memory
