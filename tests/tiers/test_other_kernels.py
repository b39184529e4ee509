"""The placer by itself, on kernels without DAMON."""

import json
from types import SimpleNamespace

import pytest

from tests.guest.machine import Guest, Memory, can_boot, three_tiers
from tests.guest.node import Job, install_workload
from tests.support import require, wait_for

pytestmark = [pytest.mark.lasts(90), pytest.mark.timeout(600)]


def place(guest, command, site):
    install_workload(guest)
    levels = guest.start_placer(f"{command} >slurm-1.out 2>&1", site)
    return levels, Job(SimpleNamespace(guest=guest), "1")


def findings(guest):
    def written():
        text = (guest.exchange / "placer.log").read_text()
        assert "Traceback" not in text, text
        lines = [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["moved"]]

    return wait_for(written, "the placer to tell of its moves")[-1]


@pytest.mark.thorough
def test_site_corrects_a_kernel_that_sees_one_tier_and_pages_keep_to_their_socket(tmp_path):
    """T2, with neither HMAT nor a source of heat but writes."""
    require(can_boot("6.1"), "QEMU and a kernel for it")
    dram = [Memory(384, 100, 100, socket, has_cpus=True) for socket in (0, 1)]
    cxl = [Memory(512, 250, 40, socket) for socket in (0, 1)]
    with Guest(tmp_path, dram + cxl, kernel="6.1", hmat=False) as guest:
        assert guest.sh("cat /sys/devices/virtual/memory_tiering/*/nodelist") == "0-3"
        # A job with a class is passed over by this, which would otherwise do the placer's work.
        guest.write("/proc/sys/kernel/numa_balancing", "0")
        site = {"tier_layout": [{"nodes": ["0-1", "2-3"]}]}
        command = "taskset -c 1 workload 400 hot=0.1 huge=1 start=3"
        levels, job = place(guest, command, site)
        assert levels == [[0, 1], [2, 3]]
        assert job.wait_ready().lines()[0].shares == (0, 0, 0, 1)
        job.wait_share(0.99, node=1)
        assert [size > 0 for size in job.megabytes()] == [False, True, False, True]
        assert findings(guest)["heat"] == "writes"


@pytest.mark.skipif(not can_boot("idle-pages"), reason="docs/testing.md builds this kernel")
@pytest.mark.parametrize("huge", [1, 0])
def test_idle_page_tracking_tells_hot_pages_that_are_only_read_from_warm_ones(tmp_path, huge):
    with Guest(tmp_path, three_tiers(384, 768, 256), kernel="idle-pages") as guest:
        command = f"workload 512 hot=0.2 noise=0.1 write=0 huge={huge} start=1"
        _, job = place(guest, command, {"tiers": {"heat": "idle-pages"}})
        job.wait_share(0.88)
        assert findings(guest)["heat"] == "idle-pages"
