"""Try the device, its link and the CPU on made-up numbers: their speeds, and whether they agree."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from moorage.offload.device import Device
from moorage.offload.host import Host
from moorage.offload.layout import MASTER, Home, Kind
from moorage.offload.remote import Workspace
from moorage.offload.staging import Staging
from moorage.offload.work import Part, Terms, Update

_ROUNDS = 3
_TERMS = Terms(7, 1e-3, 0.9, 0.999, 1e-8, 0.01, maximize=False)


class Speeds(NamedTuple):
    """Seconds for one subgroup's update by all the CPU's lanes or the device, and for one page."""

    host_s: float
    device_s: float
    page_s: float
    are_bits_equal: bool
    # What a page also waits, in a real step.
    page_delay_s: float = 0


def calibrate(
    kind: Kind, host: Host, device: Device, workspace: Workspace, stagings: list[Staging]
) -> Speeds:
    """In the job's thread. It overwrites the workspace and three stagings."""
    pages = [page for staging in stagings[1:3] for page in staging.memory.chunk(2)]
    here = dict(zip(kind.names, pages, strict=False))
    there = dict(zip(kind.names, workspace.buffers[0], strict=False))
    capacity, generator = len(pages[0]), torch.Generator().manual_seed(0)
    for page in pages:
        page.uniform_(generator=generator)
    weights = pages[0].to(kind.device, kind.dtype, copy=True)
    gradient = pages[1].to(kind.device, kind.dtype, copy=True).sub_(0.5)
    update = Update(Home(kind, (capacity,)), weights, gradient, _TERMS, MASTER not in kind.names)
    parts = [Part(update, 0, capacity, 0)]
    down, staged, _ = stagings[0].stage(parts)
    device.follow_job()

    device.download(down)
    up = [(there[name], here[name]) for name in kind.names]
    page_s = _seconds(lambda: device.upload(up)) / len(up)
    device_s = _seconds(lambda: workspace.update(parts, there))
    host_s = statistics.median(
        host.lanes.submit(host.update, staged, here).result() for _ in range(_ROUNDS)
    )

    found = stagings[0].memory.chunk(2)[0]
    are_equal = True
    for name in kind.names:
        device.download([(found, there[name])])
        are_equal &= torch.equal(found, here[name])
    found = found.view(kind.dtype)[:capacity]
    device.download([(found, weights)])
    are_equal &= torch.equal(found, staged[0].update.weights)
    back_s = _seconds(lambda: device.download([(b, a) for a, b in up])) / len(up)
    return Speeds(host_s / host.lanes.count, device_s, max(page_s, back_s), are_equal)


def _seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)
