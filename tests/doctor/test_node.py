"""The checks of a node's hardware and system, on made-up /sys and /proc trees."""

import errno
import getpass
import os
import socket
import threading
from dataclasses import replace

import psutil
import pytest

from moorage.doctor import elf, examination, patience
from tests.doctor.reports import alarms, assert_says, lines, made_up, write
from tests.support import moorage
from tests.sysfs import kernel_tiers, node

CXL = node(1, (250, 30_000))
GPU = {"proc/driver/nvidia/gpus/0009:01:00.0/numa_status": "Node: 1\nStatus: online\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            CXL | kernel_tiers("0", "1"),
            "ok: NUMA node 1: 64.0 GiB of slower memory (250 ns, 30 GB/s)",
        ),
        (CXL | kernel_tiers("0-1"), "note...slower memory...in DRAM's tier...newer kernel"),
        (node(1, (130, 800_000)) | kernel_tiers("0-1"), "ok...high-bandwidth memory"),
        (CXL | GPU | kernel_tiers("0", "1"), "note...a GPU's...below DRAM...demotion_enabled"),
        (node(1), "note...unknown speed...not taken for a slow tier...HMAT"),
    ],
)
def test_a_numa_node_without_cpus_is_judged_by_its_figures(tmp_path, files, expected):
    write(tmp_path, node(0, (90, 200_000), "0-31") | files)
    found = lines(made_up(tmp_path, {"tiers": {"mode": "off"}}), "tiers")
    assert_says(found, "ok: NUMA node 0: 64.0 GiB of DRAM", expected)


DAMON, TWO = (
    {"sys/kernel/mm/damon/admin/kdamonds/nr_kdamonds": "0"},
    "ok: 2 tiers, of NUMA nodes 0; 1",
)


@pytest.mark.parametrize(
    ("files", "site", "expected"),
    [
        (CXL | DAMON, {}, [TWO]),
        (CXL, {}, [TWO, "note...writes alone...CONFIG_DAMON_SYSFS"]),
        (CXL | {"sys/kernel/mm/page_idle/bitmap": ""}, {}, [TWO, "note...CAP_SYS_ADMIN"]),
        (CXL | DAMON | {"proc/sys/vm/zone_reclaim_mode": "1"}, {}, [TWO, "warning...zone_reclaim"]),
        (node(1) | DAMON, {"tier_layout": [{"nodes": ["0", "1-2"]}]}, ["warning...node 2", TWO]),
        (node(1), {"tier_steering": {"capacity": "cxl"}}, ["warning...by cxl...has one tier"]),
    ],
)
def test_what_would_hamper_placement_is_named(tmp_path, files, site, expected):
    write(tmp_path, node(0, (90, 200_000), "0-31") | files)
    assert_says(
        lines(made_up(tmp_path, site, {"AvailableFeatures": "cxl"}), "tiers")[2:], *expected
    )


def test_steering_to_a_feature_that_no_node_has_is_an_error(tmp_path):
    site = {"tier_steering": {"bandwidth": "cxl", "capacity": "pmem"}}
    found = lines(made_up(tmp_path, site, {"AvailableFeatures": "old,cxl"}), "steering")
    assert_says(found, "ok: bandwidth jobs go to cxl", "error...no node has the feature pmem")


A100 = "GPU 0: NVIDIA A100 (UUID: GPU-1)\n"
MIG = (
    A100
    + "  MIG 3g.20gb     Device  0: (UUID: MIG-1)\n  MIG 3g.20gb     Device  1: (UUID: MIG-2)\n"
)
NO_DRIVER = "echo could not communicate with the NVIDIA driver; exit 9"


@pytest.mark.parametrize(
    ("smi", "gres", "expected"),
    [
        (f"printf '{A100 * 2}'", "gpu:a100:2(S:0)", "ok...2 x NVIDIA A100"),
        (f"printf '{MIG}{A100}'", "gpu:3g.20gb:2,gpu:a100:1,shard:8", "ok...2 x MIG instance"),
        (f"printf '{A100}'", "gpu:2", "error...1 x NVIDIA A100, but Slurm hands out 2...dmesg"),
        (f"printf '{A100 * 2}'", "", "warning...Gres=gpu:2 for n1"),
        (NO_DRIVER, "gpu:1", "error...could not communicate...reload the driver"),
        (NO_DRIVER, "", "ok: none found"),
        (None, "gpu:1", "warning...no nvidia-smi...install the driver"),
        (None, "", "ok: none found"),
    ],
)
def test_the_drivers_gpus_are_compared_with_slurms(tmp_path, smi, gres, expected):
    write(tmp_path, {"bin/nvidia-smi": f"#!/bin/sh\n{smi}\n"} if smi else {})
    assert_says(lines(made_up(tmp_path, node={"Gres": gres}), "gpus"), expected)


def test_a_gpu_without_a_driver_is_seen_on_the_bus(tmp_path):
    device = "sys/bus/pci/devices/0000:3b:00.0"
    write(tmp_path, {f"{device}/vendor": "0x10de\n", f"{device}/class": "0x030200\n"})
    assert_says(lines(made_up(tmp_path), "gpus"), "warning...PCI has 1 of NVIDIA's")


def test_kernel_features_are_listed_and_only_memfd_is_needed(tmp_path, monkeypatch):
    write(tmp_path, {"sys/kernel/mm/damon/admin": ""})
    host = made_up(tmp_path)
    assert_says(lines(host, "kernel"), "ok...memfd", "ok...has DAMON", "note...lacks cgroup v2")

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "memfd_create", refuse)
    assert_says(alarms(host, "kernel"), "error: no memfd...seccomp")


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"RealMemory": "256000", "MemSpecLimit": "34816"}, "ok...40.0 GiB"),
        ({"RealMemory": "200000"}, "ok"),
        ({"RealMemory": "256000", "MemSpecLimit": "2048"}, "warning...MemSpecLimit=34816 or more"),
    ],
)
def test_memory_for_both_kinds_of_pool_must_be_kept_from_jobs(tmp_path, node, expected):
    write(tmp_path, {"proc/meminfo": f"MemTotal: {256 << 20} kB\n"})
    site = {"flush_behind": {"mode": "enforce"}}
    host = made_up(tmp_path, site, node, SelectTypeParameters="CR_CORE_MEMORY")
    assert_says(lines(host, "memory"), expected)


def test_a_runtime_that_is_absent_broken_or_without_namespaces(public_folder):
    root = public_folder
    host = made_up(root)
    assert_says(alarms(host, "containers"), "warning: no apptainer or singularity")

    write(root, {"usr/bin/singularity": "#!/bin/sh\necho no libseccomp; exit 127\n"})
    fuse = "warning: /dev/fuse is missing"
    assert_says(alarms(host, "containers"), "error...does not run: no libseccomp", fuse)

    refusing = '#!/bin/sh\n[ "$1" = --version ] || { echo "refused for $(id -u)"; exit 255; }\n'
    write(root, {"usr/bin/singularity": refusing, "proc/sys/user/max_user_namespaces": "0\n"})
    write(root, {"dev/fuse": ""})
    (root / "dev/fuse").chmod(0o666)
    assert_says(
        alarms(host, "containers"),
        f"warning...refused for {patience.ordinary_user()[0]}...sysctl user.max_user_namespaces=",
    )


def test_an_image_cache_needs_a_folder_of_its_own(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch").chmod(0o1777)
    site = {
        "cluster": {"slurmd_user": getpass.getuser()},
        "containers": {"staging": "enforce", "cache_dir": f"{tmp_path}/scratch"},
    }
    found = alarms(made_up(tmp_path, site), "containers")
    assert_says(found[:1], "error...scratch can be written by other users")


def test_an_image_cache_must_not_be_shared(tmp_path):
    mounts = f"/dev/sda1 / ext4 rw 0 0\nserver:/x {tmp_path.resolve()} nfs4 rw 0 0\n"
    write(tmp_path, {"proc/self/mounts": mounts})
    site = {"containers": {"staging": "enforce", "cache_dir": f"{tmp_path}/cache/%n"}}
    assert_says(alarms(made_up(tmp_path, site), "containers")[:1], "error...cache/n1 is on nfs4")


def test_a_unit_or_a_job_container_that_defeats_the_node_daemon(public_folder):
    unit = "etc/systemd/system/moorage-node.service"
    write(public_folder, {unit: "KillMode=process\n", f"{unit}.d/site.conf": "KillMode=mixed\n"})
    site = {"node": {"run_dir": str(public_folder)}}
    host = made_up(
        public_folder, site, JobContainerType="job_container/tmpfs", SlurmdUser="slurm(64030)"
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
        daemon.bind(str(public_folder / "node.sock"))
        daemon.listen()
        assert_says(
            alarms(host, "node"),
            f"error...runs as uid {os.geteuid()}...SlurmdUser",
            "error: job_container/tmpfs hides...under /run",
            "warning...kill the flushers...KillMode=process",
        )


def test_old_and_mixed_releases_and_the_wrong_slurm_user(tmp_path):
    host = made_up(tmp_path, node={"Version": "20.11.9"}, SLURM_VERSION="21.08.8")
    assert_says(lines(host, "slurm"), "error...21.08.8...22.05 or later", "note...20.11 on n1")

    site = {"cluster": {"slurm_user": "root", "slurmd_user": "no-such-user"}}
    assert_says(
        lines(made_up(tmp_path, site, SlurmUser="slurm(64030)"), "users"),
        'error...but SlurmUser is slurm(64030)...cluster.slurm_user = "slurm"',
        'error...does not know...cluster.slurmd_user = "root"',
    )


def test_settings_that_work_against_preemption(tmp_path):
    host = made_up(tmp_path, {"preemption": {"mode": "enforce"}}, PreemptMode="GANG")
    assert_says(lines(host, "preemption"), "warning: PreemptMode=GANG")
    host.config_path.touch()
    assert_says(alarms(host, "config")[:1], "warning...nobody may be urgent...add an [[urgent]]")


def test_a_planner_that_nodes_cannot_reach_or_that_cannot_keep_its_state(tmp_path):
    # Without MUNGE, and on a port that is ours and closed, nobody is asked anything.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        site = {
            "cluster": {"munge_socket": str(tmp_path / "none")},
            "planner": {
                "host": "127.0.0.1",
                "port": closed.getsockname()[1],
                "state_dir": str(tmp_path),
            },
        }
        far = {"NodeHostName": "far.invalid", "NodeAddr": "far.invalid"}
        found = alarms(made_up(tmp_path, site, far, SlurmUser="slurm(64123)"), "planner")
    assert_says(
        found[:2],
        "error: planner.host is 127.0.0.1, which n1 cannot reach",
        "error: SlurmUser cannot write to planner.state_dir",
    )


@pytest.mark.parametrize("content", [b"", b"\x7fELF\x02\x01", b"\x7fELF\x02\x01" + b"\0" * 99])
def test_a_damaged_plugin_has_no_version(content):
    with pytest.raises(ValueError, match=r"^it "):
        elf.slurm_version(content)


def test_a_program_that_hangs_is_ended():
    before = set(psutil.Process().children())
    ran = patience.run(["sleep", "3000"], 0.1)
    assert ran.status is None and "gave no answer" in ran.output
    for child in set(psutil.Process().children()) - before:
        child.wait(60)


def test_a_check_that_hangs_or_crashes_costs_only_itself(tmp_path, monkeypatch):
    released = threading.Event()

    def hang(_):
        released.wait()
        yield from ()

    def crash(_):
        yield 1 / 0

    monkeypatch.setitem(examination.CHECKS, "kernel", (crash, ("node",)))
    host = made_up(tmp_path)
    assert_says(lines(host, "kernel", "gpus"), "error...ZeroDivisionError", "ok: none found")
    monkeypatch.setitem(examination.CHECKS, "tiers", (hang, ("node",)))
    found = lines(replace(host, timeout_s=0.01), "tiers")
    released.set()
    assert_says(found, "error: the check did not end...hung file system")


@pytest.mark.parametrize("option", ["--timeout=0", "--timeout=soon", "--role=janitor"])
def test_bad_options_exit_2(option):
    done = moorage("doctor", option)
    assert (done.returncode, done.stdout) == (2, "")
    assert option.partition("=")[2] in done.stderr and "Traceback" not in done.stderr
