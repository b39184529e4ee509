"""The units of `moorage install --image`, run line by line on a plain Slurm."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from moorage.demo.jobs.place import ON_HOST, place_of
from moorage.images import own_namespace
from moorage.slurm import in_image
from tests.cluster import PROGRAMS, as_user
from tests.images.shelf import MARKS, run
from tests.install.debian import System
from tests.install.test_guide import SLURM_CONF
from tests.support import ROOT, require, wait_for

pytestmark = MARKS

USER = "daemon"
# This machine, with throw-away settings and state. A chroot would be denied user namespaces.
# Changes stay in memory, since unmounting an overlay would sync the whole disk beneath it.
BOOT = """
set -e
mount -t tmpfs tmpfs "$PWD"
cd "$PWD"
for name in etc var/lib var/log var/cache usr/local usr/sbin; do
    mkdir -p upper/$name work/$name
    mount -t overlay -o "lowerdir=/$name,upperdir=upper/$name,workdir=work/$name" overlay /$name
done
for name in /run /etc/slurm /etc/munge /var/lib/slurm; do
    mount -t tmpfs -o mode=755 tmpfs $name
done
mount -t proc proc /proc
hostname head
ip link set lo up
ip address add 127.0.0.2/8 dev lo
exec bash -c 'echo up; cat; exit'
"""
START = """
install -d -o munge /run/munge /etc/munge
install -d -o slurm /var/lib/slurm/slurmctld
runuser -u munge mungekey && runuser -u munge munged && slurmctld && slurmd
"""
POLICY = f"""
[[urgent]]
users = ["{USER}"]
max_nodes = 1

[victims]
partitions = ["batch"]
min_run_time = "0s"
"""


@pytest.fixture
def system(tmp_path):
    require(os.geteuid() == 0 and shutil.which("sbatch"), "root and Slurm")
    system = System("/", tmp_path, BOOT)
    yield system
    for log in system.path("/var/log").glob("moorage*"):
        print(f"--- {log.name}", log.read_text(errors="replace"), sep="\n")
    system.close()


def start_slurm(system):
    system.write("/etc/slurm/slurm.conf", re.sub(r"Prolog=.*\n", "", SLURM_CONF))
    system.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    stand_in = ROOT / "tests" / "install" / "programs" / "systemctl.py"
    system.write("/usr/local/sbin/systemctl", stand_in.read_text(), 0o755)


def below(system, *words):
    """Python's processes with these words on their command lines, by our own process ids."""
    ours = os.readlink(system.path("/proc/1/ns/pid"))
    found = []
    for process in psutil.process_iter(["cmdline"]):
        argv = process.info["cmdline"] or [""]
        if argv[0] == in_image.PYTHON and set(words) <= set(argv):
            try:
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/pid") == ours)
            except OSError:
                continue
    return found


def capabilities(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return {int(bits, 16) for bits in re.findall(r"Cap(?:Prm|Eff):\s(\w+)", status)}


@pytest.mark.thorough
def test_units_run_both_daemons_in_the_image_through_a_handover(shelf, system, public_folder):
    image, folder, work = shelf.image("runtime"), public_folder / "image", public_folder / "work"
    # /dev/fuse may be closed to users, and then SlurmUser needs a folder.
    unpack = (in_image.find_runtime(), "build", "--sandbox", folder, image)
    run(sys.executable, "-I", own_namespace.__file__, *unpack)
    folder.chmod(0o755)
    work.mkdir()
    os.chown(work, as_user(USER)["user"], -1)
    shutil.copy(PROGRAMS / "count.py", work)
    moorage = f"{sys.executable} -m moorage"

    start_slurm(system)
    system.shell(f"{moorage} install --role controller --role node --hook --image {folder}")
    system.shell(START)
    system.shell("systemctl enable --now moorage-planner")
    toml = system.path("/etc/moorage/moorage.toml")
    rules = toml.read_text().replace('mode = "observe"', 'mode = "enforce"') + POLICY
    toml.write_text(rules.replace('staging = "observe"', 'staging = "enforce"'))
    system.shell("systemctl reload moorage-planner")
    system.shell(f"{moorage} install --image {image} && systemctl enable --now moorage-node")

    (planner,), (node,) = below(system, "daemon", "planner"), below(system, "daemon", "node")
    assert ON_HOST not in (place_of(planner.pid), place_of(node.pid))
    assert (planner.username(), capabilities(planner)) == ("slurm", {0})
    assert {bits.bit_count() for bits in capabilities(node)} == {len(in_image.CAPABILITIES)}

    # The daemon's own root has no /tmp of the host's, where this image lies.
    system.shell(f"srun --sif={image} true")
    assert list(system.path("/var/cache/moorage").rglob("*.sif"))

    flags = f"--exclusive --sif={folder} --ckpt-dir=ckpt -o log"
    system.shell(f"cd {work}; touch log; sbatch {flags} --wrap='python count.py'", USER)
    log = (work / "log").read_text
    wait_for(lambda: "step 2\n" in log(), "the job", 120)
    status = f"{moorage} status --json"
    wait_for(lambda: json.loads(system.shell(status))["checkpointing"], "the planner to know it")
    assert "head\n" in system.shell(f"cd {work}; srun --exclusive --urgent=2m hostname", USER)
    wait_for(lambda: re.search(r"(?s)starts at [1-9].* step ", log()), "the job to resume", 120)
    steps = [int(step) for step in re.findall(r"step (\d+)\n", log())]
    assert steps == list(range(1, len(steps) + 1))

    def flushers():
        return below(system, "moorage.checkpoint.flusher")

    wait_for(lambda: len(flushers()) == 1, "the flusher")
    (flusher,) = flushers()
    assert place_of(flusher.pid) == place_of(node.pid)
    assert (flusher.username(), capabilities(flusher)) == (USER, {0})
    system.shell("systemctl disable --now moorage-node moorage-planner")
    assert not below(system, "daemon")
    # The flusher keeps its image. No process has read this file, so the kernel must now.
    assert "GNU" in Path(f"/proc/{flusher.pid}/root/usr/share/common-licenses/GPL-3").read_text()
    (work / "save").touch()
    wait_for(lambda: "saved " in log(), "a save")
    assert flushers() == [flusher]
    assert "Traceback" not in system.shell("cat /var/log/moorage-*.log")
