"""The model's split against a sweep of splits, on an emulated device with ten sets of rates."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from moorage.offload import OffloadedAdamW

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.offload.emulated import Emulated, attached

SUBGROUPS = 40
# Elements of a subgroup, in a cache of 64 pages of 256 KiB.
CAPACITY = 1 << 16
# The emulation runs this much slower than the rates say, so that its sleeps, and not this
# machine's own copies and arithmetic, set the pace.
SLOWER = 800
LEARNING_STEPS, REPEATS = 5, 3


class Profile(NamedTuple):
    """Assumed, in billions of parameters a second; `link` is for FP32 ones, each way."""

    name: str
    link: float
    device: float
    host: float
    downcast: float
    # How many subgroups fit in the device's free memory.
    buffers: int = 3

    @property
    def published_share(self) -> float:
        denominator = 1 / self.host + 1 / self.downcast - 1 / (2 * self.link)
        return 1 / (1 + (3 / self.link + 1 / self.device) / denominator) if denominator > 0 else 0


PROFILES = [
    Profile("PCIe 3, few cores", 3, 25, 1, 4),
    Profile("PCIe 3, many cores", 3, 25, 4, 12),
    Profile("PCIe 4", 6, 35, 2, 8),
    Profile("PCIe 5, few cores", 13, 60, 1.5, 6),
    Profile("PCIe 5, many cores", 13, 60, 8, 20),
    Profile("coherent link", 60, 60, 4, 12),
    Profile("narrow link", 1, 25, 4, 12),
    Profile("slow device", 6, 1.5, 2, 8),
    Profile("PCIe 4, room for two", 6, 35, 2, 8, buffers=2),
    Profile("PCIe 4, room for one", 6, 35, 2, 8, buffers=1),
]


def sweep(profile: Profile, folder: str) -> dict[str, object]:
    # Slow rates are slowed less, so that each profile takes about as long.
    host = 1 / (1 / profile.host + 1 / profile.downcast)
    scale = 1e9 / SLOWER * min(16 / (host + profile.link / 3) / 2, 4)
    free_bytes = 4 * CAPACITY * (4 + 3 * profile.buffers)
    device = Emulated(4 * profile.link * scale, profile.device * scale, free_bytes)
    weights = torch.nn.Parameter(torch.randn(SUBGROUPS * CAPACITY).bfloat16())
    weights.grad = torch.randn_like(weights)
    with attached(device, host * scale):
        optimizer = OffloadedAdamW([weights], paths=[folder], host_cache=64 * 4 * CAPACITY)
        for _ in range(LEARNING_STEPS):
            optimizer.step()
        interleaver = optimizer._tenancy.store.interleavers[weights.device]

        def step_s(count: int | None) -> float:
            interleaver.share = None if count is None else count / SUBGROUPS
            began = time.perf_counter()
            optimizer.step()
            return time.perf_counter() - began

        step_s(None)
        chosen, published = interleaver.on_device, round(profile.published_share * SUBGROUPS)
        times = {count: step_s(count) for count in range(SUBGROUPS + 1)}
        # The contenders get more tries than the rest, and each the same number.
        contenders = {chosen, published, *sorted(times, key=times.__getitem__)[:3]}
        for _ in range(REPEATS):
            times |= {count: min(times[count], step_s(count)) for count in contenders}
        optimizer.close()
    best = min(times, key=times.__getitem__)
    return {
        "profile": profile.name,
        "on_device": {"model": chosen, "published": published, "best": best},
        "model_vs_best": times[chosen] / times[best],
        "published_vs_best": times[published] / times[best],
        "speedup_vs_cpu_only": times[0] / times[chosen],
    }


def measure() -> dict[str, object]:
    with tempfile.TemporaryDirectory(prefix="moorage-split-", dir="/var/tmp") as folder:
        rows = [sweep(profile, folder) for profile in PROFILES]
    return {
        "split_vs_best": max(row["model_vs_best"] for row in rows),
        "published_split_vs_best": max(row["published_vs_best"] for row in rows),
        "split_profiles": rows,
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
