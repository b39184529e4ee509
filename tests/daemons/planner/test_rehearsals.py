"""`moorage rehearse` on real Slurm."""

import json
import re

import pytest

from tests.cluster import Job


def refusal(cluster, *arguments, user=None):
    done = cluster.run("moorage", "rehearse", *arguments, user=user)
    assert not done.stdout
    return done.returncode, done.stderr


def assert_undisturbed(job):
    job.wait_more_steps()
    assert "at a trust of 98%" in job.why
    assert job.finish().restarts == 0
    assert job.steps() == list(range(1, len(job.steps()) + 1))


def test_job_on_two_nodes_is_timed_and_goes_on_and_the_planner_uses_its_time(start_cluster, disk):
    cluster = start_cluster(python=disk.python, site={"preemption": {"mode": "observe"}})
    job = cluster.counter("-N2", script="srun --mpi=pmix python count.py --mpi")
    assert "the site's default" in job.why
    disk.stall()
    with cluster.spawn("moorage", "rehearse", job.id, "--json") as command:
        job.wait_log("rehearsal of a notice").let_age(4)
        disk.resume()
        timed = json.loads(command.communicate()[0])

    assert command.returncode == 0
    assert timed["captured_seconds"] + 2 < timed["durable_seconds"] < timed["allowed_seconds"]
    assert (timed["job"], timed["flushes_behind"]) == (job.id, False)
    assert len(job.checkpoints()) == 1
    assert re.search(r"a save takes \d+ s \(measured.*rehearsed: captured", job.why, re.S)
    assert cluster.reported(job.id).save_seconds > 3.5
    again = cluster.out("moorage", "rehearse", job.id)
    assert re.fullmatch(rf"Job {job.id}: captured .* and durable .* until it is durable\.", again)
    assert_undisturbed(job)


def test_one_element_of_an_array_rehearses_alone(start_cluster):
    cluster = start_cluster(site={"flush_behind": {"mode": "enforce"}})
    array = cluster.sbatch("python count.py", "--array=0-3", "--ckpt-dir=ckpt")
    for index in range(2):
        Job(cluster, f"{array.id}_{index}", array.folder).wait_log("step 2\n").wait_askable()

    assert cluster.json("rehearse", f"{array.id}_1")["flushes_behind"]
    assert {path.parent.name for path in array.folder.glob("ckpt/*/checkpoint-*")} == {"1"}
    status, said = refusal(cluster, array.id)
    assert status == 2 and "is an array; name one element" in said
    status, said = refusal(cluster, f"{array.id}_3")
    assert status == 1 and "it is pending" in said


@pytest.mark.one_release
def test_what_cannot_rehearse_is_told_why_and_left_alone(start_cluster):
    cluster = start_cluster(3)
    ended = cluster.sbatch("true").wait("COMPLETED")
    plain = cluster.sleeper()
    signalled = cluster.sleeper("--ckpt-signal=B:USR1").wait_askable()
    commanded = cluster.sleeper("--ckpt-command=touch asked").wait_askable()
    pending = cluster.sbatch("true", "--ckpt-dir=ckpt")

    for arguments, expected_status, expected in [
        (["999"], 2, "neither Slurm nor the planner knows it"),
        (["x"], 2, "not a job id"),
        ([plain.id, "--within=5x"], 2, "--within=5x: not a time"),
        ([plain.id, "--within=2h"], 2, "the site gives a save 10 min at most"),
        ([ended.id], 1, "it is completed"),
        ([pending.id], 1, "it is pending"),
        ([plain.id], 1, "it has no open Checkpointer"),
        ([signalled.id], 1, "--ckpt-signal, which may end the program"),
        ([commanded.id], 1, "--ckpt-command, which may end the program"),
    ]:
        status, said = refusal(cluster, *arguments)
        assert status == expected_status and expected in said
    assert (signalled.state, (commanded.folder / "asked").exists()) == ("RUNNING", False)


@pytest.mark.one_release
def test_job_that_does_not_answer_in_time_is_not_trusted_less(cluster):
    job = cluster.counter()
    job.touch("deaf")
    job.wait_more_steps()

    status, said = refusal(cluster, job.id, "--within=1s")
    assert status == 1 and "no durable save within 1 s" in said
    job.remove("deaf")
    assert_undisturbed(job)
    assert not job.checkpoints()


@pytest.mark.one_release
def test_job_that_dies_during_a_rehearsal_fails_as_it_would_have(cluster):
    job = cluster.counter()
    job.touch("hang")
    with cluster.spawn("moorage", "rehearse", job.id) as command:
        job.wait_log("hanging")
        cluster.out("kill", "-KILL", re.search(r"pid (\d+)", job.log)[1])

        assert "before the save was durable" in command.communicate()[0]
    assert (command.returncode, job.wait("FAILED").restarts) == (1, 0)


@pytest.mark.one_release
def test_real_hand_over_takes_the_place_of_a_rehearsal(cluster):
    victim = cluster.counter("-N2")
    victim.touch("hang")
    with cluster.spawn("moorage", "rehearse", victim.id) as command:
        victim.wait_log("hanging")
        urgent = cluster.urgent(within="5m")

        assert f"a real notice, for urgent job {urgent.id}" in command.communicate()[0]
    assert command.returncode == 1
    assert "it has a real notice" in refusal(cluster, victim.id)[1]
    victim.remove("hang")
    urgent.wait("COMPLETED")
    assert victim.wait_log("starts at", 2).finish().repeated_steps() == []


@pytest.mark.one_release
def test_planner_that_dies_ends_the_rehearsal_and_not_the_job(cluster):
    job = cluster.counter()
    job.touch("hang")
    with cluster.spawn("moorage", "rehearse", job.id) as command:
        job.wait_log("hanging")
        cluster.restart("planner")

        assert "no answer from the planner" in command.communicate()[0]
    job.remove("hang")
    assert cluster.json("rehearse", job.id)["durable_seconds"] > 0
    assert_undisturbed(job)


@pytest.mark.one_release
def test_only_its_owner_or_an_administrator_may_rehearse_a_job(start_cluster, public_python):
    cluster = start_cluster(1, python=public_python)
    job = cluster.counter(user="daemon")

    status, said = refusal(cluster, job.id, user="bin")
    assert status == 1 and "only its owner or an administrator" in said
    assert not job.checkpoints()
    for user in ("daemon", "root"):
        assert cluster.json("rehearse", job.id, user=user)["job"] == job.id
