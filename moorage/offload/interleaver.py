"""Update parameters that are on a device: some subgroups there, the others on the CPU."""

import asyncio
import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterable
from typing import TypeVar

import torch

from moorage.checkpoint.capture.cuda import digest_in_place
from moorage.checkpoint.log import say
from moorage.checkpoint.providers.tensors import TensorBlock
from moorage.offload.calibration import Speeds, calibrate
from moorage.offload.device import Device
from moorage.offload.host import Host
from moorage.offload.layout import MASTER, Kind
from moorage.offload.remote import Workspace
from moorage.offload.staging import Staging
from moorage.offload.threads import Lanes
from moorage.offload.work import Pair, Part, Planes, Task, Update
from moorage.policies.offload import split

# Beyond one for each of the CPU's lanes: one coming down, one waiting, one going up.
_SPARE_STAGINGS = 3
_REMEMBERED_STEPS = 5
_STAGES = "gradients", "weights", "state-up", "device", "state-down"

T = TypeVar("T")


class Interleaver:
    """`begin` and `finish` are called in the job's thread, and the rest by the conductor."""

    def __init__(self, device: Device, host: Host, capacity: int, share: float | None) -> None:
        self._device, self._host, self._capacity = device, host, capacity
        # None: what the model finds best.
        self.share = share
        self._lanes = {stage: Lanes(stage) for stage in _STAGES}
        self._all_stagings = [Staging(capacity) for _ in range(host.lanes.count + _SPARE_STAGINGS)]
        self._speeds: Speeds | None = None
        self._seen: deque[Speeds] = deque(maxlen=_REMEMBERED_STEPS)
        self._workspace: Workspace | None = None
        self._steps = 0
        # Of the last step.
        self.on_device = self.subgroups = 0

    def begin(self, updates: list[Update]) -> None:
        """Whatever can fail for want of memory fails here, before anything has changed."""
        self._kind = kind = _commonest_kind(updates)
        for staging in self._all_stagings:
            self._device.pin(staging.memory)
        for update in updates:
            before, update.home.fingerprint = update.home.fingerprint, None
            update.may_have_changed = before is None or before != _fingerprint(update)
        if not all(u.weights.is_contiguous() and u.gradient.is_contiguous() for u in updates):
            for stage in ("gradients", "weights"):
                self._lanes[stage].submit(self._keep_a_page).result()
        if self.share != 0:
            planes = max(len(update.home.kind.names) for update in updates)
            self._workspace = Workspace.borrow(self._device, kind.device, self._capacity, planes)
        self._device.follow_job()
        self._steps += 1
        # Steps tell nothing of a device that they do not use, and one trial may have been unlucky.
        is_in_doubt = not self.on_device and self._steps.bit_count() == 1
        if self._workspace and (not self._speeds or (is_in_doubt and self._speeds.are_bits_equal)):
            self._calibrate(self._workspace)
        self._stagings = _queue_of(self._all_stagings)
        self._buffers = _queue_of(self._workspace.buffers if self._workspace else [])
        self._host_times: list[float] = []
        self._device_times: list[float] = []
        # Up, and down.
        self._page_times: tuple[list[float], list[float]] = [], []

    def assign(self, tasks: list[Task]) -> list[bool]:
        """For each, in the order in which they will come, whether the device updates it."""
        self.subgroups, buffers, speeds = len(tasks), self._buffers.qsize(), self._speeds
        if not (speeds and buffers):
            self.on_device = 0
        elif self.share is not None:
            self.on_device = round(self.share * len(tasks))
        elif not speeds.are_bits_equal:
            self.on_device = 0
        else:
            self.on_device = split.best_count(self._costs(speeds), len(tasks), buffers)
        return split.interleave(len(tasks), self.on_device)

    def _costs(self, speeds: Speeds) -> split.Costs:
        names = self._kind.names
        # FP32 weights are their own masters, and come down with their gradients.
        weights_s = speeds.page_s * (0.5 if MASTER in names else 2)
        state_s, delay_s = speeds.page_s * len(names), speeds.page_delay_s * len(names)
        return split.Costs(speeds.host_s, speeds.device_s, state_s, weights_s, delay_s)

    async def update_on_host(self, parts: list[Part], planes: Planes) -> None:
        staging = await self._stagings.get()
        down, staged, up = staging.stage(parts)
        await self._lanes["gradients"].run(self._device.download, down)
        took_s = await self._host.lanes.run(self._host.update, staged, planes)
        self._note(self._host_times, took_s / self._host.lanes.count, parts)
        await self._lanes["weights"].run(self._device.upload, up)
        self._stagings.put_nowait(staging)

    async def update_on_device(self, parts: list[Part], planes: Planes) -> None:
        buffer = await self._buffers.get()
        there = dict(zip(planes, buffer, strict=False))
        pairs = [(there[name], planes[name]) for name in planes]
        await self._lanes["state-up"].run(self._send_up, pairs)
        took_s = await self._lanes["device"].run(self._compute, parts, there)
        self._note(self._device_times, took_s, parts)
        await self._lanes["state-down"].run(self._bring_down, pairs)
        self._buffers.put_nowait(buffer)

    def finish(self, updates: list[Update]) -> None:
        for update in updates:
            update.home.fingerprint = _fingerprint(update)
        if speeds := self._speeds:
            self._seen.append(self._speeds_in_step(speeds))
            # One step may have met a pause.
            self._speeds = Speeds(*map(statistics.median_low, zip(*self._seen, strict=True)))

    async def end(self) -> None:
        """After a failure too. The device's memory goes back for the next forward pass."""
        for lanes in self._lanes.values():
            await lanes.drain()
        self._workspace, self._buffers = None, _queue_of([])

    def close(self) -> None:
        for lanes in self._lanes.values():
            lanes.close()
        self._device.close()

    def _speeds_in_step(self, speeds: Speeds) -> Speeds:
        """A real step shows them under the others' traffic, which a calibration cannot."""
        if all(self._page_times):
            # The quickest had the link to itself.
            page_s = max(map(min, self._page_times))
            delay_s = max(map(statistics.fmean, self._page_times)) - page_s
            speeds = speeds._replace(page_s=page_s, page_delay_s=delay_s)
        return speeds._replace(
            host_s=statistics.fmean(self._host_times or [speeds.host_s]),
            device_s=statistics.fmean(self._device_times or [speeds.device_s]),
        )

    def _calibrate(self, workspace: Workspace) -> None:
        try:
            speeds = calibrate(self._kind, self._host, self._device, workspace, self._all_stagings)
        except torch.cuda.OutOfMemoryError:
            return
        self._speeds = speeds
        self._seen.clear()
        if not speeds.are_bits_equal:
            then = (
                "the CPU updates all" if self.share is None else "the weights depend on the split"
            )
            say(f"{self._kind.device} rounds AdamW's update otherwise than the CPU, so {then}")

    def _keep_a_page(self) -> None:
        """Torch copies a strided tensor through a temporary, from this stream's own cache."""
        with self._device.computing(0):
            torch.empty((self._capacity,), dtype=torch.float32, device=self._kind.device)

    def _send_up(self, pairs: list[Pair]) -> None:
        # A page at a time, and after the CPU's small transfers, without which it would idle.
        for pair in pairs:
            self._device.pin(pair[1])
            began = time.perf_counter()
            self._lanes["weights"].let_pass()
            self._device.upload([pair])
            self._page_times[0].append(time.perf_counter() - began)

    def _bring_down(self, pairs: list[Pair]) -> None:
        for there, here in pairs:
            began = time.perf_counter()
            self._lanes["gradients"].let_pass()
            self._device.download([(here, there)])
            self._page_times[1].append(time.perf_counter() - began)

    def _compute(self, parts: list[Part], planes: Planes) -> float:
        assert self._workspace
        began = time.perf_counter()
        self._workspace.update(parts, planes)
        return time.perf_counter() - began

    def _note(self, times: list[float], took_s: float, parts: list[Part]) -> None:
        if (size := sum(part.size for part in parts)) > self._capacity // 2:
            times.append(took_s * self._capacity / size)


def _fingerprint(update: Update) -> bytes | None:
    """Tells whether the job has written to 16-bit weights, without bringing them over the link."""
    if MASTER in update.home.kind.names:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            return digest_in_place(TensorBlock(update.weights))
    return None


def _commonest_kind(updates: list[Update]) -> Kind:
    sizes: dict[Kind, int] = {}
    for update in updates:
        sizes[update.home.kind] = sizes.get(update.home.kind, 0) + update.weights.numel()
    return max(sizes, key=sizes.__getitem__)


def _queue_of(items: Iterable[T]) -> asyncio.Queue[T]:
    queue: asyncio.Queue[T] = asyncio.Queue()
    for item in items:
        queue.put_nowait(item)
    return queue
