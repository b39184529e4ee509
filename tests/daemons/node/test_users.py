"""Two ordinary users on one root node daemon. They are system accounts that every Debian has."""

import json
import os
import pwd
from itertools import product

import psutil
import pytest

from tests.cluster import as_user
from tests.support import wait_for

ALICE, BOB = "daemon", "bin"

# Greets a node daemon with the given JSON, and prints its answer and how many descriptors came.
GREET = """
import socket, sys
sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
sock.connect(sys.argv[1])
sock.send(sys.argv[2].encode())
answer, fds, _, _ = socket.recv_fds(sock, 4096, 4)
print(answer.decode(), len(fds))
"""


@pytest.fixture
def cluster(start_cluster, public_python):
    return start_cluster(
        1,
        python=public_python,
        site={"urgent": [{"users": [BOB], "max_nodes": 1}]},
        slurm_conf={"PartitionName=main": "Nodes=ALL Default=YES", "PrivateData": "jobs"},
    )


def node_socket(cluster):
    return cluster.sandbox.folder / "run" / "n1" / "node.sock"


def flushers(cluster):
    return psutil.Process(cluster.sandbox.pid("node.n1")).children()


def test_checkpoints_and_flusher_are_the_users_own_and_closed_to_others(cluster):
    victim = cluster.counter(script="umask 077; python count.py", user=ALICE)
    victim.save()
    (flusher,) = flushers(cluster)
    alice = pwd.getpwnam(ALICE)

    assert set(flusher.uids()) == {alice.pw_uid} and set(flusher.gids()) == {alice.pw_gid}
    assert "0" not in cluster.out("grep", "Groups", f"/proc/{flusher.pid}/status").split()
    assert not {"PATH", "SLURM_CONF", "SLURM_JOB_ID"} & flusher.environ().keys()
    files = list((victim.folder / "ckpt").rglob("*"))
    assert {(path.stat().st_uid, path.stat().st_mode & 0o077) for path in files} == {
        (alice.pw_uid, 0)
    }
    load = f"import moorage; moorage.load('{victim.folder}/ckpt')"
    assert cluster.run("python", "-c", load, user=ALICE).returncode == 0
    assert "Permission denied" in cluster.run("python", "-c", load, user=BOB).stderr

    cluster.urgent("--exclusive", user=BOB).wait("COMPLETED")
    assert victim.wait_log("starts at", 2).finish().repeated_steps() == []
    wait_for(lambda: not flushers(cluster), "the flushers to end with their jobs")


def test_outsider_cannot_join_anothers_job_whatever_it_claims(cluster):
    victim = cluster.counter(user=ALICE)
    claims = {"job": int(victim.id), "raw_id": int(victim.id), "uid": as_user(ALICE)["user"]}

    for role, launcher in product(["flusher", "notices", "command", "plugin"], [[], ["srun"]]):
        hello = json.dumps({"type": "hello", "version": 1, "role": role, **claims})
        said = cluster.out(
            *(*launcher, "env", f"SLURM_JOB_ID={victim.id}", "python", "-c", GREET),
            *(node_socket(cluster), hello),
            user=BOB,
        )
        assert said.startswith('{"type":"refused"') and said.endswith(" 0"), (role, launcher)


def test_job_that_poses_as_anothers_is_served_as_itself(cluster):
    victim = cluster.counter(user=ALICE)
    poser = cluster.counter(script=f"SLURM_JOB_ID={victim.id} python count.py", user=BOB)
    poser.save()

    assert sorted(flusher.username() for flusher in flushers(cluster)) == sorted([ALICE, BOB])
    assert "no checkpoint since it started" in victim.why
    assert not list(victim.folder.glob("ckpt/checkpoint-*"))


def test_another_user_cannot_trigger_a_save_or_answer_for_a_job(cluster):
    victim = cluster.counter(user=ALICE)
    folder = cluster.sandbox.folder / "run" / "n1" / "jobs" / f"{victim.id}.0"

    for name in ("saved", "finished", "mark", "notice.json", "step.0"):
        assert cluster.run("touch", folder / name, user=BOB).returncode != 0
    order = json.dumps({"type": "notice", "id": 1, "reason": "preemption", "wait": True})
    assert "refused" in cluster.out("python", "-c", GREET, node_socket(cluster), order, user=BOB)
    victim.wait_more_steps()
    assert not list(victim.folder.glob("ckpt/checkpoint-*"))


def test_no_flag_or_variable_makes_root_write_anywhere(cluster):
    closed = cluster.work / "closed"
    closed.mkdir(mode=0o755)
    victim = cluster.counter(user=ALICE)
    (cluster.work / "link").symlink_to(closed)
    before = sorted((victim.folder / "ckpt").rglob("writer.json"))
    variables = "--export=ALL,SLURMD_NODENAME=../../work0/closed,SLURM_RESTART_COUNT=/../../.."

    for target in (closed, closed / "new", cluster.work / "link", victim.folder / "ckpt"):
        script = "touch save; srun python count.py"
        job = cluster.sbatch(script, f"--ckpt-dir={target}", variables, user=BOB)
        assert "CheckpointError" in job.wait("FAILED").log
    swap = 'rm -f "$MOORAGE_SAVED_FILE" || ln -s /etc "$MOORAGE_NOTICE_FILE" || echo cannot'
    assert "cannot\n" in cluster.sbatch(swap, "--ckpt-dir=c", user=BOB).wait("COMPLETED").log
    assert os.listdir(closed) == []
    assert sorted((victim.folder / "ckpt").rglob("writer.json")) == before


def test_command_runs_as_the_jobs_user(cluster):
    victim = cluster.sleeper("--ckpt-command=id -un; touch mine", user=ALICE).wait_askable()
    cluster.urgent("--exclusive", user=BOB).wait("COMPLETED")

    assert f"\n{ALICE}\n" in victim.log
    assert (victim.folder / "mine").owner() == ALICE


def test_user_without_the_right_cannot_become_urgent_by_any_edit(cluster):
    refused = cluster.run("sbatch", "--urgent=1m", "--wrap=true", user=ALICE)
    assert f"user {ALICE} may not run urgent jobs" in refused.stderr
    running = cluster.sleeper("--exclusive", user=BOB)
    job = cluster.sbatch("true", user=ALICE)
    edit = ["scontrol", "update", f"JobId={job.id}", "AdminComment=moorage/1:urgent=1"]
    assert cluster.run(*edit, user=ALICE).returncode != 0

    # Even if the record got there, the planner authorises again.
    cluster.out(*edit)
    job.wait_why("it may not preempt")
    assert running.restarts == 0


@pytest.mark.one_release
def test_user_cannot_report_for_a_node_or_give_it_orders(cluster):
    config = cluster.work / "bob.toml"
    own_state = cluster.new_folder(BOB)
    text = cluster.sandbox.config_path.read_text()
    config.write_text(text.replace(f"{cluster.sandbox.folder}/run/%n", str(own_state)))
    with cluster.spawn(
        "moorage", "daemon", "node", "--name=n1", f"--config={config}", user=BOB
    ) as node:
        try:
            assert any("is not SlurmdUser" in line for line in node.stdout)
        finally:
            node.kill()

    cluster.sandbox.kill("planner")
    text = text.replace('slurm_user = "root"', f'slurm_user = "{BOB}"')
    config.write_text(text.replace(f"{cluster.sandbox.folder}/state/planner", str(own_state)))
    with cluster.spawn("moorage", "daemon", "planner", f"--config={config}", user=BOB) as planner:
        try:
            wait_for(lambda: "not as SlurmUser" in cluster.daemon_log("node.n1"), "the refusal")
        finally:
            planner.kill()


def test_planner_shows_a_user_no_more_than_slurm_would(cluster):
    job = cluster.counter(user=ALICE)

    assert [each["id"] for each in cluster.json("status", user=ALICE)["checkpointing"]] == [job.id]
    assert cluster.json("status", user=BOB)["checkpointing"] == []
    assert cluster.run("moorage", "why", job.id, user=BOB).returncode == 2
    assert "private" in cluster.run("moorage", "plan", "--nodes=1", "--within=1m", user=BOB).stderr


@pytest.mark.one_release
def test_user_past_the_sites_pool_gets_a_flusher_inside_the_job(start_cluster, public_python):
    cluster = start_cluster(
        1,
        python=public_python,
        site={"node": {"pool": "64M", "pool_per_user": "64M"}},
        slurm_conf={"PartitionName=main": "Nodes=ALL Default=YES"},
    )
    jobs = [cluster.counter(user=user) for user in (ALICE, ALICE, BOB)]

    assert ["pool_per_user" in job.log for job in jobs] == [False, True, False]
    assert all(job.save() for job in jobs)
    assert len(flushers(cluster)) == 2
