"""Hand-overs on real Slurm while the planner, a node daemon or slurmctld goes away."""

import shutil
import signal

import pytest

from tests.support import wait_for

SHORT_LEASE = {"preemption": {"lease": "6s"}}

SCONTROL = shutil.which("scontrol")
ACTIONS = {
    "reserve": "create*",
    "attach": "*JobId=*ReservationName=moorage_*",
    "requeue": "requeue*",
    "detach": "*ReservationName=",
    "unreserve": "delete*",
    "release": "*StartTime=now+3",
}


def intercept(cluster, pattern, commands):
    """Restart the planner with an scontrol that first runs `commands` for matching arguments."""
    script = cluster.work / "intercept" / "scontrol"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\ncase "$*" in {pattern}) {commands};; esac\nexec {SCONTROL} "$@"')
    script.chmod(0o755)
    site = cluster.sandbox.config_path
    site.write_text(site.read_text().replace("[planner]", '[planner]\nslurm_backend = "commands"'))
    cluster.restart("planner", {"PATH": f"{script.parent}:{cluster.env['PATH']}"})


def arm(cluster, pattern, after):
    """Kill the planner just before or after one of its actions."""
    action = f'{SCONTROL} "$@"; ' if after else ""
    intercept(cluster, pattern, action + "kill -9 $PPID; exit")


def assert_handed_over(cluster, urgent, victim):
    urgent.wait("COMPLETED")
    victim.wait_log("starts at", 2).finish()
    assert victim.repeated_steps() == []
    assert victim.restarts == cluster.requeues_of(victim) == 1
    wait_for(lambda: not cluster.reservations(), "the reservation to go")


@pytest.mark.parametrize(
    ("action", "after"), [("reserve", False), ("requeue", False), *((a, True) for a in ACTIONS)]
)
def test_planner_killed_at_any_action_finishes_after_a_restart(cluster, action, after):
    victim = cluster.counter("-N2")
    arm(cluster, ACTIONS[action], after)
    urgent = cluster.urgent(within="2m", script="until [ -e go ]; do sleep 0.1; done")
    wait_for(lambda: not cluster.sandbox.pid("planner"), f"the planner to die at {action}")
    cluster.restart("planner")

    urgent.wait("RUNNING").touch("go")
    assert_handed_over(cluster, urgent, victim)
    assert cluster.story(victim.id).count("lost no work") == 1


@pytest.mark.lasts(25)
def test_victim_that_awaits_a_slower_one_comes_back_after_a_lease_without_the_planner(
    start_cluster,
):
    cluster = start_cluster(site=SHORT_LEASE, slurm_conf={"KillWait": "20"})
    quick = cluster.sleeper()
    cluster.sbatch("trap '' TERM; echo up; sleep 3000").wait_log("up")
    arm(cluster, "*StartTime=now+6", after=True)
    cluster.urgent("-N2")
    wait_for(lambda: not cluster.sandbox.pid("planner"), "the planner to die")

    # Slurm by itself would keep it for two minutes.
    assert quick.wait("RUNNING").restarts == 1


@pytest.mark.parametrize(
    "daemon", ["planner", pytest.param("node.n1", marks=pytest.mark.one_release), "slurmctld"]
)
def test_daemon_restarted_while_a_victim_saves(cluster, daemon):
    victim = cluster.counter("-N2")
    victim.touch("hang")
    urgent = cluster.urgent(within="3m")
    victim.wait_log("hanging")
    cluster.sandbox.kill(daemon, signal.SIGTERM if daemon == "slurmctld" else signal.SIGKILL)
    victim.remove("hang")
    wait_for(lambda: list(victim.folder.glob("ckpt/checkpoint-*")), "its checkpoint")
    cluster.sandbox.start(daemon)

    assert_handed_over(cluster, urgent, victim)


@pytest.mark.lasts(25)
def test_slurmctld_away_for_longer_than_the_lease(start_cluster):
    cluster = start_cluster(site=SHORT_LEASE)
    victim = cluster.counter("-N2")
    victim.touch("hang")
    urgent = cluster.urgent(within="4m")
    victim.wait_log("hanging")
    cluster.sandbox.kill("slurmctld", signal.SIGTERM)
    victim.remove("hang")
    victim.wait_more_steps()
    cluster.sandbox.start("slurmctld")

    assert_handed_over(cluster, urgent, victim)
    assert "hand-over undone" in urgent.why


def test_with_the_planner_gone_for_good_everything_expires_by_itself(start_cluster):
    cluster = start_cluster(site=SHORT_LEASE)
    victim = cluster.counter("-N2")
    victim.touch("hang")
    urgent = cluster.urgent(within="2m")
    victim.wait_log("hanging")
    cluster.sandbox.kill("planner")
    victim.remove("hang")

    victim.wait_more_steps()
    plain = cluster.sbatch("true", "-N2")
    assert victim.finish().restarts == 0
    urgent.wait("COMPLETED")
    plain.wait("COMPLETED")


def test_restarted_planner_undoes_the_hand_over_of_a_job_cancelled_meanwhile(cluster):
    victim = cluster.counter("-N2")
    arm(cluster, ACTIONS["requeue"], after=False)
    urgent = cluster.urgent(within="2m")
    wait_for(lambda: not cluster.sandbox.pid("planner"), "the planner to die")
    cluster.out("scancel", urgent.id)
    cluster.restart("planner")

    wait_for(lambda: not cluster.reservations(), "the reservation to go")
    assert victim.finish().restarts == 0
    assert "preempted" not in victim.log


def test_victim_cancelled_at_the_moment_of_its_requeue_is_not_revived(cluster):
    victim = cluster.counter("-N2")
    intercept(cluster, ACTIONS["requeue"], f"scancel {victim.id}")

    cluster.urgent().wait("COMPLETED")
    assert victim.wait("CANCELLED").restarts == 0


def test_planner_whose_memory_is_damaged_removes_its_reservation_and_starts_over(cluster):
    victim = cluster.counter("-N2")
    arm(cluster, ACTIONS["attach"], after=True)
    urgent = cluster.urgent(within="2m")
    wait_for(lambda: not cluster.sandbox.pid("planner"), "the planner to die")
    state = cluster.sandbox.folder / "state" / "planner"
    (state / "planner.json").write_text('{"version": 1, "handov')
    cluster.restart("planner")

    assert_handed_over(cluster, urgent, victim)
    assert (state / "planner.damaged").exists()


@pytest.mark.one_release
def test_planner_on_a_full_disk_still_hands_over_and_says_that_it_is_unwell(cluster):
    """P9."""
    (cluster.sandbox.folder / "state" / "planner" / "planner.new").symlink_to("/dev/full")
    victim = cluster.counter("-N2")

    assert_handed_over(cluster, cluster.urgent(), victim)
    status = cluster.run("moorage", "status")
    assert status.returncode == 1
    assert "No space left on device" in status.stdout
