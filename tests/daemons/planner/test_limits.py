"""Time limits on real Slurm, whose shortest is a minute."""

import re

import pytest

from tests.daemons import admin
from tests.support import wait_for


@pytest.mark.lasts(120)
def test_continue_carries_a_job_across_its_limit_as_often_as_asked(start_cluster):
    cluster = start_cluster(3)
    library = cluster.counter("--time=1", "--ckpt-continue=1")
    signalled = cluster.sbatch(
        "trap 'echo saving; exit 0' USR1; echo up; while :; do sleep 0.1; done",
        *("--time=1", "--ckpt-signal=B:USR1", "--ckpt-continue=1"),
    )
    dependant = cluster.sbatch("true", f"--dependency=afterok:{signalled.id}")

    for job in (library, signalled):
        job.wait("TIMEOUT", timeout_s=200)
        assert job.restarts == 1
        assert "(continuation 1 of 1); it saved a checkpoint and lost no work" in job.log
        assert job.log.count("notice of time limit") == 2
    assert library.repeated_steps() == []
    assert dependant.state != "COMPLETED"


@pytest.mark.lasts(60)
def test_two_minute_job_is_told_why_and_by_when_and_runs_on(start_cluster):
    """P8."""
    cluster = start_cluster(site={"time_limit": {"lead": "10m"}})
    job = cluster.counter("--time=2", "-wn1")
    times = {"SLURM_TIME_FORMAT": "%s"}
    ends_at = int(cluster.out("squeue", "-h", "-j", job.id, "-o", "%e", env=times))

    job.wait_log("moorage: notice of time limit", timeout_s=100).wait_more_steps()
    assert abs(float(re.search(r"notice time-limit (\S+)", job.log)[1]) - ends_at) < 1
    assert len(job.steps()) > 300, "it was told in the first half of its time"
    wait_for(lambda: len(list(job.folder.glob("ckpt/checkpoint-*"))) == 1, "one checkpoint")

    # The off switch withdraws the notice, which is then owed again.
    admin.switch(cluster, False)
    job.wait_why("no longer to be stopped")
    admin.switch(cluster, True)
    job.wait_log("moorage: notice of time limit", 2)

    cluster.out("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    wait_for(lambda: admin.audit(cluster, action="unmark", job=job.id)[1:], "its withdrawal")
    assert job.finish().restarts == 0


@pytest.mark.lasts(40)
def test_job_that_exited_on_its_notice_is_not_completed_by_an_urgent_job_that_cannot_wait(cluster):
    script = "trap 'exit 0' USR1; while :; do sleep 0.1; done"
    victim = cluster.sbatch(script, "-N2", "--time=1", "--ckpt-signal=B:USR1")
    dependant = cluster.sbatch("true", f"--dependency=afterok:{victim.id}")
    victim.wait_why("it is saved", timeout_s=100)

    cluster.urgent(within="1s").wait("COMPLETED")
    assert victim.restarts == 1
    assert "lost no work" in victim.log
    assert dependant.field("Reason") == "Dependency"


@pytest.mark.lasts(60)
def test_victim_is_requeued_before_its_limit_while_another_still_saves(start_cluster):
    # A job that Slurm is sure to stop in time would be awaited, and be no victim.
    cluster = start_cluster(slurm_conf={"OverTimeLimit": "60"})
    short, slow = cluster.counter("--time=1"), cluster.counter()
    slow.touch("deaf")
    cluster.urgent("-N2", within="10m")

    short.wait_log("lost no work", timeout_s=100).wait("PENDING")
    assert (short.restarts, slow.restarts) == (1, 0)
