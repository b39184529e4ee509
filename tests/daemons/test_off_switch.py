"""`cluster.enabled = false`, reloaded on the controller alone."""

import pytest

from tests.daemons import admin
from tests.support import wait_for


@pytest.mark.lasts(20)
def test_switch_undoes_a_hand_over_and_jobs_go_on_saving_until_it_is_on_again(start_cluster):
    cluster = start_cluster(2, site={"planner": {"poll": "1s"}})
    admin.serve_metrics(cluster)
    victim = cluster.counter("-wn2")
    urgent = admin.held_up_hand_over(cluster, victim, "-wn2")
    admin.switch(cluster, False)

    wait_for(lambda: not cluster.reservations(), "the reservation to go")
    victim.remove("hang")
    victim.wait_more_steps()
    assert "hand-over undone: Moorage is switched off" in cluster.story(urgent.id)
    assert victim.save() and victim.restarts == 0
    assert "Moorage is switched off (cluster.enabled = false)" in cluster.out("moorage", "status")
    assert admin.metric(cluster, "enabled") == 0
    assert "switched off" in cluster.run("moorage", "rehearse", victim.id).stderr
    for flags in (["--urgent=1m"], ["--ckpt-dir=c", "--ckpt-continue=1"]):
        assert "off at this site" in cluster.run("sbatch", *flags, "--wrap=true").stderr

    def leaves_slurm_alone():
        calls = admin.metric(cluster, "slurm_call_seconds_count")
        turns = admin.metric(cluster, "step_seconds_count")
        wait_for(lambda: admin.metric(cluster, "step_seconds_count") >= turns + 2, "two turns")
        return admin.metric(cluster, "slurm_call_seconds_count") == calls

    wait_for(leaves_slurm_alone, "the planner to stop asking Slurm")

    # The node's own file says on, and there is no planner to ask.
    cluster.sandbox.kill("planner")
    admin.edit(cluster, cluster={"enabled": True})
    cluster.restart("node.n1")
    wait_for(lambda: admin.audit(cluster, "node.n1", action="start", enabled=False), "its start")
    newcomer = cluster.sbatch("python count.py", "--ckpt-dir=ckpt", "-wn1").wait_log("step 2\n")
    newcomer.touch("save")
    assert "switched off at this site); starting one inside" in newcomer.wait_log("saved ").log
    assert newcomer.checkpoints() and not cluster.flushers("n1")
    assert admin.audit(cluster, "node.n1", action="start-flusher", outcome="refused")
    admin.edit(cluster, cluster={"enabled": False})
    cluster.restart("planner")
    assert urgent.state == "PENDING"

    admin.switch(cluster, True)
    urgent.wait("COMPLETED")
    assert "lost no work" in victim.log
    assert cluster.run("sbatch", "--urgent=1m", "--hold", "--wrap=true").returncode == 0
    admin.edit(cluster, cluster={"enabled": False})
    admin.reload(cluster, "node.n1")
    admin.wait_problem(cluster, "cluster.enabled is false in the file on n1")


@pytest.mark.one_release
def test_switch_releases_a_victim_that_is_held_for_its_flush_and_it_loses_nothing(
    start_cluster, disk
):
    """At this rate the flush would take hours."""
    site = {"flush_behind": {"mode": "enforce", "rate": "1K"}}
    cluster = start_cluster(1, python=disk.python, site=site)
    victim = cluster.counter(script="python count.py --floats=4000000")
    wait_for(lambda: cluster.reported(victim.id).flushes_behind, "word of its flusher")
    disk.stall()
    cluster.urgent().wait("COMPLETED")
    victim.wait_why("it is captured, and held")
    wait_for(lambda: admin.audit(cluster, "node.n1", action="pace-flusher"), "the pacing")
    wait_for(lambda: admin.audit(cluster, action="hold", job=victim.id), "the hold")
    disk.resume()
    admin.switch(cluster, False)

    victim.wait_log("rank 0 pid", 2).finish()
    assert "it is released before its captured checkpoint is durable" in cluster.story(victim.id)
    assert victim.starts()[1] > 0 and victim.repeated_steps() == []
