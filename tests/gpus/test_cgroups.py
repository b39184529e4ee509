"""The driver's limits need Slurm on cgroup v2, so a guest. The stand-in only records them."""

import shutil

import pytest

from tests.gpus.stand_in import MIB, MODEL, Gpus
from tests.guest.machine import Guest, Memory, can_boot
from tests.guest.node import Node
from tests.support import require

pytestmark = [pytest.mark.thorough, pytest.mark.lasts(200), pytest.mark.timeout(900)]


def test_driver_limits_the_jobs_cgroup_follows_its_lease_and_an_orphan_counts(
    tmp_path, built_stand_in
):
    require(can_boot() and shutil.which("sbatch"), "QEMU, a kernel for it, and Slurm")
    with Guest(tmp_path, [Memory(2048, 100, 100, has_cpus=True)], hmat=False) as guest:
        options = Gpus(guest.exchange / "gpus", built_stand_in, [[MODEL]]).options()
        # Locks on the exchange would be the emulator's.
        guest.sh("cp -r /run/exchange/gpus /run/gpus; touch /run/gpus/n1/0/limits")
        guest.sh("chmod -R a+rwX /run/gpus")
        gpus = {
            "environment": {"LD_LIBRARY_PATH": "/run/gpus", "STAND_IN_GPUS": "/run/gpus"},
            "gres": options["slurm_conf"]["NodeName=n1"],
            **options["etc"],
        }
        node = Node(guest, options["site"], gpus=gpus)

        def limits():
            rows = [line.split() for line in guest.read("/run/gpus/n1/0/limits").splitlines()]
            assert all(soft == hard for _, soft, hard in rows)
            return [(cgroup.rpartition("/")[2], int(hard) // MIB) for cgroup, _, hard in rows]

        script = "python /run/gpus/stepper.py --extra=3000; touch done; sleep 3000"
        job = node.sbatch(f"echo by $MOORAGE_GPU_ENFORCEMENT; {script}", "--gpu-mem=2G", uid=0)
        job.wait(lambda: "step 5" in job.log, "to step")
        assert "the driver refuses more" in job.log and "by driver" in job.log
        assert limits()[:2] == [(f"job_{job.id}", 2048), (f"job_{job.id}", 8192)]
        (guest.exchange / "stop").touch()
        job.wait(lambda: limits()[-1][1] == 2048 and guest.run("ls done")[0] == 0, "to give back")
        job.end()
        (guest.exchange / "stop").unlink()

        orphan = "(setsid /run/gpus/occupy orphan 3000 &); sleep 3000"
        job = node.sbatch(orphan, "--gpu-mem=2G").wait_end()
        assert (
            "ending this job: it uses 2.9 GiB of GPU 0 of n1, over its limit of 2.0 GiB" in job.log
        )
        assert "Traceback" not in node.log()
