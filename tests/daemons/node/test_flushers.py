"""Checkpoints on real Slurm, through the flusher that the node daemon starts outside the job."""

import os
import re
import resource
import signal

import psutil
import pytest

import moorage
from tests.support import wait_for

# Saves step 1 durably, and then what `then` says, on each rank.
PROGRAM = """cat > job.py <<'END'
import os, signal, time, pathlib, numpy, moorage
from mpi4py import MPI
comm = MPI.COMM_WORLD
def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)
class Dies:
    def state_dict(self):
        os.kill(os.getpid(), signal.SIGKILL)
    def load_state_dict(self, state):
        pass
state = {{"x": numpy.zeros(100_000)}}
with moorage.Checkpointer(comm=comm, keep=1) as ckpt:
    if step := ckpt.restore(state):
        os.write(1, f"restored {{step}} with {{state['x'][-1]:.0f}}\\n".encode())
        raise SystemExit
    state["x"] += 1
    ckpt.save(1, state).wait("durable")
    os.write(1, b"first is durable\\n")
    wait_for("go")
    state["x"] += 1
    {then}
END
srun --mpi=pmix python job.py"""


def start(cluster, then):
    job = cluster.sbatch(PROGRAM.format(then=then), "-N2", "--ckpt-dir=ckpt")
    return job.wait_log("first is durable", 2)


def flusher_on(cluster, node):
    (flusher,) = psutil.Process(cluster.sandbox.pid(f"node.{node}")).children()
    return flusher


def resubmit(cluster, job):
    again = cluster.sbatch(
        "srun --mpi=pmix python job.py", "-N2", "--ckpt-dir=ckpt", f"-D{job.folder}"
    )
    again.folder = job.folder
    return re.findall(r"restored (\d+) with (\d+)", again.wait("COMPLETED").log)


def test_captured_save_is_committed_after_slurm_has_killed_the_job(cluster):
    """C4: no later call commits it."""
    job = start(cluster, 'ckpt.save(2, state); os.write(1, b"captured\\n"); time.sleep(300)')
    flushers = [flusher_on(cluster, node) for node in ("n1", "n2")]
    job.touch("go")
    job.wait_log("captured", 2)
    cluster.out("scancel", "--signal=KILL", "--full", job.id)
    wait_for(lambda: not cluster.out("squeue", "-h"), "the job to be gone")

    assert resubmit(cluster, job) == [("2", "2")] * 2
    assert psutil.wait_procs(flushers, timeout=60)[1] == []


def test_rank_killed_before_its_capture_leaves_the_last_whole_checkpoint(cluster):
    """C2, during the capture; tests/checkpoint kills at every finer stage."""
    job = start(cluster, 'ckpt.save(2, state | {"d": Dies()} if comm.rank else state)')
    job.touch("go")
    job.wait_log("Killed")
    cluster.out("scancel", job.id)

    assert resubmit(cluster, job) == [("1", "1")] * 2


@pytest.mark.one_release
def test_flusher_killed_during_the_flush_leaves_the_last_whole_checkpoint(cluster):
    """C2: one node's shard is written, and the other's never is."""
    job = start(cluster, 'os.write(1, b"saving\\n"); ckpt.save(2, state).wait("durable")')
    flusher = flusher_on(cluster, "n2")
    flusher.suspend()
    job.touch("go")
    job.wait_log("saving", 2)
    flusher.kill()

    assert "CheckpointError" in job.wait("FAILED").log
    assert resubmit(cluster, job) == [("1", "1")] * 2


@pytest.mark.one_release
def test_with_keep_1_a_full_disk_leaves_the_old_checkpoint_and_the_job_is_told(cluster):
    """C3. The kernel refuses one flusher's writes, as a quota would."""
    job = start(cluster, 'ckpt.save(2, state).wait("durable")')
    flusher_on(cluster, "n2").rlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    job.touch("go")

    assert re.search("CheckpointError: .*File too large", job.wait("FAILED").log)
    assert moorage.load(job.folder / "ckpt")[1]["x"][-1] == 1
    assert resubmit(cluster, job) == [("1", "1")] * 2


@pytest.mark.one_release
def test_victim_whose_save_fails_is_requeued_and_resumes_from_the_one_before(cluster):
    victim = cluster.counter("-N2", script="python count.py --keep=1 --floats=100000")
    saved = victim.save()
    flusher_on(cluster, "n1").rlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert cluster.delay_of(cluster.urgent(within="5m")) < 60
    assert "its save failed" in victim.log
    assert victim.wait_log("starts at", 2).finish().starts() == [0, saved]


@pytest.mark.one_release
def test_job_saves_on_and_can_be_asked_again_after_its_node_daemon_restarts(cluster):
    victim = cluster.counter("-N2")
    os.kill(cluster.sandbox.pid("node.n1"), signal.SIGKILL)
    victim.touch("save")
    victim.wait_log("saved")
    cluster.restart("node.n1")
    victim.wait_why("last durable checkpoint")

    cluster.urgent().wait("COMPLETED")
    assert "lost no work" in victim.log
