"""Sharing memory over time, through the real node daemon."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import moorage
from tests.daemons.admin import audit
from tests.gpus.stand_in import MIB, PROGRAMS, stepper, wait_tenant
from tests.support import wait_for

pytestmark = pytest.mark.one_release

KINDS = {"perceptron": "train", "convolution": "train", "inference": "infer"}
STEPS = 6


def pid_of(job):
    return int(re.search(r"^pid (\d+)", job.wait_log("pid ").log, re.M)[1])


def result_of(text):
    return json.loads(re.search(r"^\{.*", text, re.M)[0])


class Gauge(threading.Thread):
    """The most that some processes have held together, by the kernel's count."""

    def __init__(self, pids):
        super().__init__(daemon=True)
        self._pids, self.most, self.done = pids, 0, threading.Event()
        self.start()

    def run(self):
        while not self.done.wait(0.002):
            # Of two sweeps the lesser, since one can meet a process before it frees its memory
            # and the next after it has taken that.
            sweeps = [[self._held(pid) for pid in self._pids] for _ in range(2)]
            self.most = max(self.most, sum(map(min, *sweeps)))

    def _held(self, pid):
        try:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        except OSError:
            return 0
        return int(found[1]) << 10 if found else 0


@pytest.mark.lasts(200)
@pytest.mark.timeout(900)
@pytest.mark.thorough
def test_peaks_of_one_and_a_half_budgets_fit_with_leases_and_not_without(gpu_cluster, monkeypatch):
    # Or a third of the time goes on page faults.
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "1")

    def run_alone(kind):
        argv = [sys.executable, PROGRAMS / "model.py", kind, str(STEPS)]
        return result_of(subprocess.check_output(argv, text=True))

    alone = {kind: run_alone(kind) for kind in KINDS}
    budget_mib = int(sum(each["peak"] for each in alone.values()) / 1.5 / MIB)
    model = {"type": "cpu", "memory": f"{budget_mib}M", "shards": budget_mib}
    cluster = gpu_cluster([model])

    def start(words):
        (cluster.work / "go").unlink(missing_ok=True)
        jobs = {
            kind: cluster.sbatch(
                f"exec python $STAND_IN_GPUS/model.py {kind} {words}",
                f"--gpu-mem={alone[kind]['rest'] // MIB + 48}M",
                f"--gpu-role={role}",
            )
            for kind, role in KINDS.items()
        }
        gauge = Gauge([pid_of(job) for job in jobs.values()])
        (cluster.work / "go").touch()
        return jobs, gauge

    jobs, gauge = start(STEPS)
    for kind, job in jobs.items():
        assert result_of(job.wait("COMPLETED", 500).log)["digest"] == alone[kind]["digest"]
        assert re.search(r"used \S+ MiB between steps.* for leases; next time ask for", job.log)
        assert "over its limit" not in job.log
    gauge.done.set()
    print(f"alone: {alone}; budget {budget_mib} MiB; together {gauge.most / MIB:.0f} MiB")
    assert max(each["peak"] for each in alone.values()) < gauge.most <= budget_mib * MIB

    jobs, gauge = start("1000 --no-leases")
    wait_for(lambda: gauge.most > budget_mib * MIB, "the budget to be exceeded", 200)
    gauge.done.set()


def test_dead_or_hung_holder_loses_its_lease_and_a_restart_loses_nobody_theirs(gpu_cluster):
    cluster = gpu_cluster(gpus={"lease_timeout": "1s", "grace": "1s"}, pairing={"mode": "off"})
    first, second, third = (stepper(cluster, words="--extra=4000", size="1G") for _ in range(3))
    for job in (first, second, third):
        job.wait_more_steps()
    cluster.restart("node.n1")
    for job in (first, second, third):
        job.wait_more_steps()
        assert "over its limit" not in job.log and "without leases" not in job.log

    first.touch("hang")
    first.wait("FAILED")
    assert first.log.index("has lost its lease") < first.log.index("ending this job: it uses 4.0")
    assert first.id in {line["job"] for line in audit(cluster, "node.n1", action="revoke-lease")}
    third.wait_more_steps()

    second.touch("hang")
    os.kill(pid_of(second.wait_log("hanging")), signal.SIGKILL)
    third.wait_more_steps()
    assert "or --gpu-mem=5G never to wait for memory" in third.finish().log


def test_new_tenants_share_is_recalled_first_and_a_step_that_cannot_fit_is_told(gpu_cluster):
    cluster = gpu_cluster(pairing={"mode": "off"})
    borrower = stepper(cluster, words="--extra=5000", size="1G")
    wait_tenant(cluster, borrower, lambda job, _: job.peak_bytes == 5100 * MIB, "to borrow")
    borrower.touch("hang")
    borrower.wait_log("hanging")
    owner = cluster.sbatch("occupy owner 4000", "--gpu-mem=4G")
    assert "occupying" not in owner.wait_log("so this job starts when it is back").log
    owner.cluster.out("scancel", owner.id)
    owner.wait("CANCELLED")
    owner = cluster.sbatch("occupy owner 4000", "--gpu-mem=4G").wait_log("when it is back")
    borrower.remove("hang")
    owner.wait_log("occupying")
    borrower.wait_log("a step takes 4.9 GiB more, and GPU 0 has only 3.9 GiB that is no other job")
    borrower.wait_why("waits until a neighbour ends")
    giant = stepper(cluster, words="--extra=9000", size="1G").wait("FAILED")
    assert "LeaseError: no lease: a step takes 8.8 GiB more, and GPU 0 has only 2.9" in giant.log
    owner.finish()
    borrower.wait_more_steps()


def test_outside_a_job_it_does_nothing_and_bad_arguments_are_named():
    with moorage.gpu.lease(peak="1G", latency=0.1), moorage.gpu.lease():
        assert "moorage-lease" not in {thread.name for thread in threading.enumerate()}
    for wrong in ({"peak": "much"}, {"peak": -1}, {"peak": 0.5}, {"latency": "50ms"}):
        with pytest.raises(ValueError, match=r"not a (size|time); write"):
            moorage.gpu.lease(**wrong)
