"""Discovery of tiers, on made-up /sys trees."""

import pytest

from moorage import config, numa
from moorage.toml.faults import FaultsError
from tests.doctor.reports import write
from tests.sysfs import NODES, kernel_tiers, node

DRAM, CXL, PMEM, HBM = (90, 200_000), (250, 30_000), (400, 8_000), (130, 800_000)


def tiers(root, files, *layouts, host="n1"):
    write(root, files)
    return numa.tiers_of(config.from_table({"tier_layout": list(layouts)}, "f"), host, root)


HOME = node(0, DRAM, "0-31")
GPU = {"proc/driver/nvidia/gpus/0009:01:00.0/numa_status": "Node: 1\nStatus: online\n"}


@pytest.mark.parametrize(
    ("files", "levels"),
    [
        pytest.param({}, [(0,)], id="one node"),
        pytest.param(node(1, DRAM, "32-63"), [(0, 1)], id="two sockets"),
        pytest.param(node(1, PMEM) | node(2, CXL), [(0,), (2,), (1,)], id="by speed"),
        pytest.param(node(1, CXL) | node(2, (270, 28_000)), [(0,), (1, 2)], id="alike"),
        pytest.param(node(1, CXL, gb=0), [(0,)], id="offline"),
        pytest.param(node(1, (0, 0), "32-63", gb=0) | node(2, CXL), [(0,), (2,)], id="only CPUs"),
        pytest.param(node(1, HBM) | kernel_tiers("0", "1"), [(0,)], id="T1 HBM"),
        pytest.param(node(1, HBM) | node(2, CXL), [(0,), (2,)], id="T1 HBM and CXL"),
        pytest.param(node(1, CXL) | GPU, [(0,)], id="T1 GPU"),
        pytest.param(
            node(1, CXL) | {f"{NODES}/has_generic_initiator": "1"}, [(0,)], id="T1 device"
        ),
        pytest.param(node(1), [(0,)], id="T1 unknown"),
        pytest.param(node(1, CXL) | kernel_tiers("0-1"), [(0,), (1,)], id="T2 by HMAT"),
        pytest.param(node(1, DRAM) | node(1, CXL, access=1), [(0,), (1,)], id="from CPUs"),
        pytest.param({f"{NODES}/node1/meminfo": "\0junk"}, [(0,)], id="damaged"),
    ],
)
def test_tiers_follow_the_firmwares_figures(tmp_path, files, levels):
    assert list(tiers(tmp_path, HOME | files).levels) == levels


def test_memory_without_figures_is_slow_if_it_hangs_on_cxl_or_nvdimm(tmp_path):
    files = node(0, cpus="0-31") | node(1) | node(2) | node(3)
    (devices := tmp_path / "sys/bus/dax/devices").mkdir(parents=True)
    for number, bus in ((1, "ACPI0012:00/ndbus0"), (2, "ACPI0017:00/root0"), (3, "hmem.0")):
        folder = f"sys/devices/platform/{bus}/dax{number}.0"
        files[f"{folder}/target_node"] = f"{number}\n"
        (devices / f"dax{number}.0").symlink_to(tmp_path / folder)
    assert tiers(tmp_path, files).levels == ((0,), (2,), (1,))
    # Several cards together may have more bandwidth than one domain of DRAM.
    files |= node(0, (90, 100_000), "0-31") | node(2, (300, 128_000))
    assert tiers(tmp_path, files).levels == ((0,), (1, 2))


def test_a_task_uses_its_own_sockets_nodes_within_its_cpuset(tmp_path):
    found = tiers(
        tmp_path,
        node(0, DRAM, "0-3", "10 21 14 24")
        | node(1, DRAM, "4-7", "21 10 24 14")
        | node(2, CXL, "", "14 24 10 26")
        | node(3, CXL, "", "24 14 26 10"),
    )
    assert found.ladder({5}, range(4)) == ((1,), (3,))
    assert found.ladder({0, 5}, range(4)) == ((0, 1), (2, 3))
    assert found.ladder({5}, {1, 2}) == ((1,), (2,))
    assert found.ladder({5}, {1}) == ((1,), ())


def test_site_corrects_firmware_that_calls_cxl_dram(tmp_path):
    """T2. The first layout for the host counts, less what is not online."""
    files = HOME | node(1, DRAM) | kernel_tiers("0-1")
    layouts = (
        {"hosts": "cxl[01-32]", "nodes": ["0", "1,5"], "bandwidth": ["200G", "25G"]},
        {"hosts": "*", "nodes": ["0"]},
    )
    assert tiers(tmp_path, files).levels == ((0, 1),)
    told = tiers(tmp_path, files, *layouts, host="cxl07")
    assert (told.levels, told.memories[1].mb_per_s) == (((0,), (1,)), 25 * 1024)
    assert tiers(tmp_path, files, *layouts, host="cxl33").levels == ((0,),)


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ({"tier_layout": [{"nodes": ["0", "0-1"]}]}, "in two tiers"),
        ({"tier_layout": [{"nodes": ["0", "two"]}]}, "the fastest first"),
        ({"tier_layout": [{"nodes": ["3-1"]}]}, "the fastest first"),
        ({"tier_layout": [{"nodes": ["0-99999999999"]}]}, "the fastest first"),
        ({"tier_layout": [{"nodes": []}]}, "must name NUMA nodes"),
        ({"tier_layout": [{"nodes": ["0", "1"], "bandwidth": ["1G"]}]}, "for each tier"),
        ({"tier_layout": [{"nodes": ["0"], "hosts": "cxl[1-"}]}, "list of Slurm's nodes"),
        ({"tiers": {"headroom": 0.9}}, "at most 0.5"),
        ({"tiers": {"migration_rate": 0}}, "at least"),
        ({"tier_steering": {"capacity": "cxl|pmem"}}, "one feature"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(table, fault):
    with pytest.raises(FaultsError, match=fault):
        config.from_table(table, "moorage.toml")
