"""Unmodified programs under `sbatch --mem-tier`, with cgroup v2, on a kernel that has three tiers.

Placement is read from the kernel: from move_pages in the program, numa_maps and vmstat.
"""

import re
import shutil

import pytest

from tests.daemons.admin import audit_lines
from tests.guest.machine import Guest, can_boot, three_tiers
from tests.guest.node import PATIENCE_S, Node
from tests.support import require, wait_for

# One guest serves them all.
pytestmark = [pytest.mark.xdist_group("tiers"), pytest.mark.lasts(400), pytest.mark.timeout(600)]

DRAM_MB, MB = 768, 1 << 20
KDAMONDS = "/sys/kernel/mm/damon/admin/kdamonds"
ENFORCE = {"mode": "enforce", "set_weights": True, "cpu": 0.5}
METRICS = {"metrics_host": "127.0.0.1", "metrics_port": 9100}


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    require(can_boot() and shutil.which("sbatch"), "QEMU, a kernel for it, and Slurm")
    memories = three_tiers(DRAM_MB, 2 * DRAM_MB, DRAM_MB)
    with Guest(tmp_path_factory.mktemp("guest"), memories, swap_mb=DRAM_MB) as guest:
        # The exchange has no page cache, and this mount of it has.
        guest.sh("mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 cached /mnt")
        yield Node(guest, {"tiers": ENFORCE, "planner": METRICS})


@pytest.fixture
def node(booted):
    before = len(booted.log())
    yield booted
    for job in booted.jobs:
        print(f"--- job {job.id}", *job.log.splitlines()[-8:], sep="\n")
    booted.clear()
    print(said := booted.log()[before:])
    assert "Traceback" not in said


def shares(job):
    sizes = job.wait_ready().megabytes()[:3]
    return [size / sum(sizes) for size in sizes]


def migrated_bytes(node):
    """Of huge pages, which compaction leaves where they are."""
    return node.counters()["thp_migration_success"] * 2 * MB


def test_each_class_is_allocated_from_its_first_page(node):
    wanted = {
        "latency": [1, 0, 0],
        "short": [1, 0, 0],
        "bandwidth": [100 / 150, 40 / 150, 10 / 150],
        "capacity": [0, 0, 1],
        None: [1, 0, 0],
    }
    # Processes this small are never moved.
    jobs = {kind: node.workload(kind, "12 idle=1 huge=0") for kind in wanted}
    step = node.sbatch("srun --mem-tier=capacity workload 12 idle=1", "--mem-tier=latency")
    for kind, job in jobs.items():
        assert shares(job) == pytest.approx(wanted[kind], abs=0.02), kind
    assert shares(step) == [0, 0, 1]
    # The kernel's NUMA balancing passes over a process that has a policy.
    policies = {
        kind: node.guest.read(f"/proc/{job.pid}/numa_maps").split()[1] for kind, job in jobs.items()
    }
    assert policies["latency"] == policies["short"] == "interleave=static:0"
    assert policies[None] == "default"
    assert "moorage:" not in jobs[None].end().log


def test_class_holds_inside_an_image(node):
    require(shutil.which("apptainer"), "Apptainer")
    node.guest.sh(
        "mkdir -p /run/image && cd /run/image && mkdir -p bin dev etc proc sys tmp var/tmp"
        " .singularity.d && touch etc/passwd etc/group && cp /bin/busybox bin"
        " && ln -s busybox bin/sh && cp /usr/local/bin/workload bin/only-inside"
    )
    job = node.sbatch("only-inside 12 idle=1", "--mem-tier=capacity", "--sif=/run/image")
    assert job.wait_ready().lines()[0].shares[:3] == (0, 0, 1)


def test_mem_bind_mbind_and_cpusets_are_respected(node):
    bound = node.sbatch("srun --mem-bind=map_mem:0 workload 40 idle=1", "--mem-tier=capacity")
    own = node.workload("capacity", "40 idle=1 bind=1")
    confined = node.workload("capacity", "40 idle=1")
    assert shares(confined) == [0, 0, 1]
    (cgroup,) = re.findall(r"0::(.*)", node.guest.read(f"/proc/{confined.pid}/cgroup"))
    node.guest.write(f"/sys/fs/cgroup{cgroup}/cpuset.mems", "0")
    # This one shows that the placer has been at work meanwhile.
    free = node.workload("capacity", "40 idle=1 start=0")
    free.wait(lambda: shares(free) == [0, 0, 1], "to be moved")
    free.wait(lambda: free.status()["demoted_bytes"] == 40 * MB, "to be counted")

    assert (shares(bound), shares(own), shares(confined)) == ([1, 0, 0], [0, 1, 0], [1, 0, 0])
    assert sum(confined.status()["failed_bytes"].values()) == 0


def test_hot_huge_pages_are_told_from_warm_ones_followed_and_counted(node):
    """T3 and T4."""
    before = migrated_bytes(node)
    job = node.workload("latency", f"{DRAM_MB} hot=0.2 noise=0.1 huge=1 seed=1").wait_ready()
    assert job.lines()[0].shares[0] < 0.2
    job.wait_share(0.88)
    job.move_hot_part()
    assert job.lines(phase=1)[0].shares[0] < 0.7
    job.wait(lambda: job.lines(phase=1)[4:] and job.share() >= 0.88, "to be followed")

    def counted():
        entry = job.status()
        moved = entry["promoted_bytes"] + entry["demoted_bytes"]
        return moved == pytest.approx(migrated_bytes(node) - before, rel=0.05) and entry

    entry = job.wait(counted, "to be counted as the kernel counts")
    hot_bytes = 0.2 * DRAM_MB * MB
    assert hot_bytes < entry["promoted_bytes"] < 4 * hot_bytes
    assert [size / MB for size in entry["tier_bytes"]] == pytest.approx(job.megabytes()[:3], abs=24)
    assert entry["batches"] >= (entry["promoted_bytes"] + entry["demoted_bytes"]) / (32 * MB)
    page = node.guest.sh("busybox wget -Y off -qO- http://127.0.0.1:9100/metrics")
    series = (
        f'job_migrated_bytes_total{{class="latency",direction="promoted",slurm_job="{job.id}"}}'
    )
    assert float(page.partition(series)[2].split()[0]) >= entry["promoted_bytes"]
    assert f'job_memory_bytes{{class="latency",slurm_job="{job.id}",tier="2"}} 0.0' in page
    assert audit_lines(node.log(), action="migrate", job=job.id, why="hot", heat="damon")
    # Or the job would take most of the one CPU while Python loads.
    table = node.guest.sh("nice -n -19 moorage status; true")
    assert re.search(rf"^ *{job.id} +user5001 +latency +[\d.]+ MiB +[\d.]+ MiB", table, re.M), table

    node.guest.sh(f"kill {job.pid}")
    summary = job.wait_end().log.splitlines()[-1]
    assert re.search(r"--mem-tier=latency on n1: .* in tier 0 .*MiB promoted, .*MiB dem", summary)
    wait_for(lambda: node.guest.sh(f"cat {KDAMONDS}/nr_kdamonds") == "0", "DAMON to be given back")


@pytest.mark.thorough
def test_users_share_the_fast_tier_equally_however_much_they_claim(node):
    greedy = [node.workload("latency", "300 huge=1").wait_ready() for _ in range(2)]
    late = node.workload("latency", "300 huge=1", uid=5002).wait_ready()

    def fast_mb():
        return sum(job.megabytes()[0] for job in greedy), late.megabytes()[0]

    def is_even():
        first, second = fast_mb()
        return min(first, second) > 0.8 * max(first, second)

    late.wait(is_even, "to get its half")
    assert min(fast_mb()) > 80
    # Room is left for the next to arrive.
    assert shares(node.workload("short", "12 idle=1", uid=5003)) == [1, 0, 0]


def test_pinned_and_forked_pages_and_an_exit_mid_move_stop_nothing(node):
    pinned = node.workload("capacity", "40 idle=1 huge=0 start=0 pin=4")
    forked = node.workload("capacity", "40 idle=1 huge=1 start=0 fork=1")
    doomed = node.workload("capacity", "200 idle=1 huge=0 start=0").wait_ready()
    doomed.wait(lambda: doomed.megabytes()[2], "to be on the move")
    node.guest.sh(f"kill -KILL {doomed.pid}")

    forked.wait(lambda: shares(forked) == [0, 0, 1], "to be moved")
    pinned.wait(lambda: pinned.wait_ready().megabytes()[0] <= 4, "to be moved but for its buffer")
    assert pinned.megabytes()[0] == 4
    pinned.wait(lambda: pinned.status()["failed_bytes"]["pinned"] >= 4 * MB, "to be counted")
    assert node.guest.status()["problems"] == []
    assert "pinned or busy" in pinned.end().log


@pytest.mark.thorough
def test_input_is_held_once_for_those_who_may_read_it_and_freed_after_the_last(node):
    (folder := node.guest.exchange / "inputs").mkdir()
    (folder / "open").write_bytes(b"x" * 32 * MB)
    (folder / "closed").touch(0o600)

    def cached_mb():
        return int(node.guest.sh("fincore -nbo RES /mnt/inputs/open")) / MB

    def holders():
        return [
            pid
            for pid, line in node.guest.children("node.n1").items()
            if "/mnt/inputs/open" in line
        ]

    assert cached_mb() == 0
    flags = ("--mem-tier=capacity", "--mem-input=/mnt/inputs/open,/mnt/inputs/closed,/run/hollow")
    node.guest.sh("truncate -s 1G /run/hollow")
    first, last = (node.sbatch("sleep 999", *flags, uid=uid) for uid in (5001, 5002))
    held = lambda: audit_lines(node.log(), action="hold-input", job=last.id)  # noqa: E731
    last.wait(lambda: len(held()) == 3 and len(holders()) == 2, "to have its inputs")
    line = re.search(
        r"file=/mnt/inputs/open .*", node.guest.read(f"/proc/{holders()[0]}/numa_maps")
    )[0]
    assert "mapmax=2 " in line
    assert re.findall(r"N(\d)=(\d+)", line) == [("2", "8192")]

    assert "/mnt/inputs/open: 32.0 MiB in 1 file held" in first.end().log
    assert "/mnt/inputs/closed: not held: Permission denied" in first.log
    assert "/run/hollow: not held: its file system is in memory already" in first.log
    wait_for(lambda: len(holders()) == 1, "the first to let go")
    assert cached_mb() == 32
    last.end()
    wait_for(lambda: cached_mb() == 0, "it to be freed")


def test_job_of_three_times_dram_spills_to_the_next_tiers_and_not_to_swap(node):
    before = node.counters()
    job = node.workload("latency", f"{3 * DRAM_MB} idle=1").wait_ready()

    def all_of_it():
        """The kernel does not count pages while it is demoting them."""
        sizes = job.megabytes()[:3]
        return sum(sizes) == pytest.approx(3 * DRAM_MB, abs=4) and sizes

    dram, cxl, _ = job.wait(all_of_it, "to be in memory")
    assert (dram > DRAM_MB / 4, cxl > 1.5 * DRAM_MB) == (True, True)
    after = node.counters()
    assert [after[name] - before[name] for name in ("pswpout", "oom_kill")] == [0, 0]


@pytest.mark.thorough
def test_file_cache_makes_way_for_a_job_and_for_the_headroom(node):
    with open(node.guest.exchange / "filler", "wb") as filler:
        filler.truncate(DRAM_MB * MB)
    node.guest.sh("cat /mnt/filler >/dev/null")

    def free_mb():
        text = node.guest.read("/sys/devices/system/node/node0/meminfo")
        return int(re.search(r"MemFree: +(\d+)", text)[1]) >> 10

    before, full_mb = node.counters()["pswpout"], free_mb()
    job = node.workload("short", "100 idle=1 huge=0").wait_ready()
    job.wait_share(0.99)
    job.wait(lambda: free_mb() > full_mb + 0.02 * DRAM_MB, "to leave free pages")
    assert node.counters()["pswpout"] == before
    node.guest.sh("dd if=/mnt/filler iflag=nocache count=0")


@pytest.mark.thorough
def test_observing_moves_nothing_and_a_restarted_daemon_takes_up_running_jobs(node):
    node.reload(tiers={"mode": "observe"})
    try:
        job = node.workload("capacity", "40 idle=1")
        said = {"action": "migrate", "outcome": "observed", "job": job.id}
        wait_for(lambda: audit_lines(node.log(), **said), "what it would do", PATIENCE_S)
        assert shares(job)[2] == 0
    finally:
        node.guest.reload({"tiers": ENFORCE})
    node.guest.restart("node.n1")
    job.wait(lambda: shares(job) == [0, 0, 1], "to be moved")


@pytest.mark.thorough
def test_damon_that_another_program_uses_is_left_alone(node):
    node.guest.write(f"{KDAMONDS}/nr_kdamonds", "2")
    job = node.workload("latency", f"{DRAM_MB} hot=0.1 huge=1").wait_ready()
    job.wait_share(0.9)
    assert "heat from writes (another program is using DAMON" in node.log()
    assert node.guest.sh(f"cat {KDAMONDS}/nr_kdamonds; echo 0 >{KDAMONDS}/nr_kdamonds") == "2"
