"""Programs without the library: how they are asked to save, and the guard on their exit."""

import json

from tests.cluster import Job
from tests.support import wait_for

# Saves and exits 0 on USR1, the second task more slowly. Once it has saved, it runs to its end.
PROGRAM = """
cat > program <<'END'
[ -e saved.$SLURM_PROCID ] && exit 0
trap 'sleep $SLURM_PROCID; touch saved.$SLURM_PROCID; exit 0' USR1
echo ready; while :; do sleep 0.1; done
END
"""


def test_victim_that_exits_after_saving_never_looks_completed(cluster):
    folder = cluster.new_folder()
    script = f'#!/bin/bash{PROGRAM}srun bash program\necho "next line $SLURM_RESTART_COUNT"'
    (folder / "job.sh").write_text(script)
    flags = ["--wait", "--parsable", "-N2", "--ckpt-signal=USR1", f"--chdir={folder}"]
    with cluster.spawn("sbatch", *flags, folder / "job.sh") as waiting:
        job = wait_for(lambda: cluster.out("squeue", "-h", "-o", "%i"), "the job")
        victim = Job(cluster, job, folder).wait_log("ready", 2).wait_askable()
        dependant = cluster.sbatch("true", f"--dependency=afterok:{victim.id}")
        urgent = cluster.urgent("-N2", script="until [ -e go ]; do sleep 0.1; done").wait("RUNNING")

        assert (folder / "saved.0").exists() and (folder / "saved.1").exists()
        assert "next line" not in victim.log
        assert "lost no work" in victim.log
        assert dependant.field("Reason") == "Dependency"
        assert waiting.poll() is None
        urgent.touch("go")
        assert waiting.wait() == 0
    assert "next line 1" in victim.log
    dependant.wait("COMPLETED")


def test_batch_shell_can_pass_the_signal_on_and_wait_for_its_step(cluster):
    script = f"""{PROGRAM}
trap 'scancel --signal=USR1 $SLURM_JOB_ID; wait; exit 0' USR1
srun bash program & wait"""
    victim = cluster.sbatch(script, "-N2", "--ckpt-signal=B:SIGUSR1").wait_log("ready", 2)
    victim.wait_askable()

    assert cluster.delay_of(cluster.urgent(within="5m")) < 60
    assert victim.wait("COMPLETED").restarts == 1
    assert "lost no work" in victim.log


def test_program_that_works_on_says_saved_with_a_touch_and_can_read_the_notice(cluster):
    script = """
trap 'cp "$MOORAGE_NOTICE_FILE" .; touch "$MOORAGE_SAVED_FILE"' USR2
echo ready; until [ -e stop ]; do sleep 0.1; done"""
    victim = cluster.sbatch(script, "-N2", "--ckpt-signal=B:12").wait_log("ready").wait_askable()
    urgent = cluster.urgent(within="5m")

    assert cluster.delay_of(urgent) < 60
    notice = json.loads((victim.folder / "notice.json").read_text())
    assert notice["reason"] == "preemption"
    assert urgent.submitted_at < notice["deadline"] < urgent.submitted_at + 300
    assert "it saved a checkpoint and lost the" in victim.log


def test_touch_without_a_notice_lowers_the_jobs_price(cluster):
    script = 'until [ -e save ]; do sleep 0.1; done; touch "$MOORAGE_SAVED_FILE"; sleep 300'
    job = cluster.sbatch(script, "--ckpt-signal=B:USR1").wait_askable()

    assert "no checkpoint since it started" in job.why
    job.touch("save")
    job.wait_why("last durable checkpoint")


def test_program_that_dies_of_the_signal_is_requeued_and_not_said_to_have_saved(cluster):
    script = "srun bash -c 'echo ready; exec sleep 300'"
    victim = cluster.sbatch(script, "-N2", "--ckpt-signal=USR1").wait_log("ready", 2).wait_askable()

    assert cluster.delay_of(cluster.urgent(within="5m")) < 60
    assert victim.restarts == 1
    assert "its save failed" in victim.log


def test_command_runs_once_in_the_job_and_its_success_means_saved(cluster):
    command = '--ckpt-command=echo "asked $SLURM_JOB_ID $(cat "$MOORAGE_NOTICE_FILE")"; touch done'
    script = "srun bash -c 'echo ready; exec sleep 300'"
    victim = cluster.sbatch(script, "-N2", command).wait_log("ready", 2).wait_askable()

    assert cluster.delay_of(cluster.urgent(within="5m")) < 60
    assert victim.log.count(f'asked {victim.id} {{"reason":"preemption"') == 1
    assert (victim.folder / "done").exists()
    assert "it saved a checkpoint" in victim.log


def test_command_that_fails_does_not_hold_the_urgent_job_up(cluster):
    victim = cluster.sleeper("-N2", "--ckpt-command=exit 3").wait_askable()

    assert cluster.delay_of(cluster.urgent(within="5m")) < 60
    assert "its save failed" in victim.log


def signalled_victim(cluster, on_signal):
    """A victim that has had its signal, and acts on it when `go` appears."""
    script = f"""
[ -n "$SLURM_RESTART_COUNT" ] && exit 0
trap 'echo signalled; until [ -e go ]; do sleep 0.1; done; {on_signal}' USR1
echo ready; while :; do sleep 0.1; done"""
    victim = cluster.sbatch(script, "-N2", "--ckpt-signal=B:USR1").wait_log("ready").wait_askable()
    urgent = cluster.urgent(within="5m")
    return victim.wait_log("signalled"), urgent


def test_guard_requeues_the_victim_itself_when_the_daemons_are_dead(start_cluster):
    cluster = start_cluster(site={"preemption": {"lease": "6s"}})
    victim, urgent = signalled_victim(cluster, "exit 0")
    for daemon in ("planner", "node.n1", "node.n2"):
        cluster.sandbox.kill(daemon)
    victim.touch("go")

    urgent.wait("COMPLETED")
    assert victim.wait("PENDING").restarts == 1
    assert "does not count as complete" in victim.log


def test_victim_that_exits_after_the_urgent_job_was_cancelled_comes_back(cluster):
    victim, urgent = signalled_victim(cluster, "exit 0")
    cluster.out("scancel", urgent.id)
    victim.wait_why("no longer to be stopped")
    victim.touch("go")

    assert victim.wait("COMPLETED").restarts == 1
    assert "requeued, because it exited" in victim.why


def test_guard_lets_go_of_a_program_that_reported_finishing(cluster):
    victim, urgent = signalled_victim(cluster, 'touch "$MOORAGE_FINISHED_FILE"; exit 0')
    victim.touch("go")

    urgent.wait("COMPLETED")
    assert victim.wait("COMPLETED").restarts == 0


def test_guard_does_not_revive_a_job_that_its_owner_cancelled(start_cluster):
    cluster = start_cluster(site={"preemption": {"lease": "6s"}})
    victim, urgent = signalled_victim(cluster, "exit 0")
    cluster.sandbox.kill("planner")
    cluster.out("scancel", victim.id)

    urgent.wait("COMPLETED")
    assert victim.wait("CANCELLED").restarts == 0


def test_victim_that_requeues_itself_is_requeued_once(cluster):
    victim, urgent = signalled_victim(cluster, "scontrol requeue $SLURM_JOB_ID; exit 0")
    victim.touch("go")

    urgent.wait("COMPLETED")
    assert victim.wait("COMPLETED").restarts == cluster.requeues_of(victim) == 1
