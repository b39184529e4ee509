"""`with moorage.gpu.lease()` as programs use it, on a model of PyTorch's CUDA allocator."""

import os
import signal
import textwrap

import pytest

from tests.daemons.admin import audit
from tests.gpus.stand_in import stepper, wait_tenant

pytestmark = pytest.mark.one_release

GRES = "Gres=gpu:a100:1,shard:a100:8 CPUs=8"
START = """\
import asyncio, os, time, moorage
from concurrent.futures import ThreadPoolExecutor
from fake_torch import OutOfMemoryError, cuda
from moorage.gpu import holder, lease
holder._ABSENT_S = 3

def work(mib=4000):
    cuda.hold(mib); time.sleep(0.02); cuda.hold(100)

def steps(count, mib=4000):
    for _ in range(count):
        with lease():
            work(mib)

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


@pytest.fixture
def cluster(gpu_cluster):
    return gpu_cluster(pairing={"mode": "off"})


def program(cluster, text, *flags, launcher=""):
    script = "export PYTHONPATH=$PYTHONPATH:$STAND_IN_GPUS\n"
    script += f"{launcher} python -u -c '{START}{textwrap.dedent(text)}'"
    return cluster.sbatch(script, "--gpu-mem=1G", *flags)


def test_programs_of_every_shape_get_on_beside_a_borrower(cluster):
    neighbour = stepper(cluster, words="--extra=4000", size="1G")
    neighbour.wait_more_steps()
    for text in (
        # Only inside a lease is the allocator's bound lifted, and a step may empty the cache.
        """
        for _ in range(6):
            with lease(), lease():
                work(); cuda.empty_cache()
        try:
            steps(1, 5000)
            raise SystemExit("a larger step was not bounded")
        except OutOfMemoryError:
            steps(2, 5000)
        """,
        # A step that waits for its threads' steps, and a kept lease in a forked child.
        """
        kept = lease()
        def part(_):
            with kept:
                time.sleep(0.1)
        for _ in range(4):
            with kept, ThreadPoolExecutor(2) as pool:
                work(); list(pool.map(part, range(4)))
        if not os.fork():
            with kept:
                os._exit(0)
        assert os.wait()[1] == 0
        """,
        """
        async def client():
            for _ in range(12):
                async with lease(peak="4G"):
                    work(); await asyncio.sleep(0.03)
        async def plain():
            with lease():
                await asyncio.sleep(0.01)
        async def main():
            await asyncio.gather(*(client() for _ in range(4)))
            _, error = await asyncio.gather(plain(), plain(), return_exceptions=True)
            assert "async with" in str(error)
        asyncio.run(main())
        """,
    ):
        job = program(cluster, text, "--gpu-role=infer").wait("COMPLETED")
        assert "over its limit" not in job.log
    assert not audit(cluster, "node.n1", action="revoke-lease")
    neighbour.wait_more_steps()


def test_interrupted_wait_is_withdrawn_and_a_second_thread_may_need_more(cluster):
    cluster.sbatch("occupy owner 100", "--gpu-mem=2G").wait_log("occupying")
    text = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler); signal.alarm(1)
        try:
            with lease(peak="7G"):
                raise SystemExit("it does not fit")
        except KeyboardInterrupt:
            pass
        def large():
            with lease(peak="4G"):
                work()
        with lease(peak="500M"), ThreadPoolExecutor() as pool:
            pool.submit(large).result()
    """
    stepper(cluster, size="1G").wait_more_steps()
    program(cluster, text).wait("COMPLETED")


def test_ranks_that_wait_for_each_other_lease_pause_and_wait_together(gpu_cluster):
    pairing = {"mode": "enforce", "turn": "1s", "max_wait": "2s"}
    cluster = gpu_cluster(pairing=pairing, slurm_conf={"NodeName=n1": GRES})
    text = """
        rank, step = os.environ["SLURM_PROCID"], 0
        while True:
            step += 1
            with lease():
                work(2500); open(f"{step}.{rank}", "w").close()
                until(f"{step}.0"); until(f"{step}.1")
            print("rank", rank, "step", step); time.sleep(0.1 * int(rank))
    """
    jobs = [program(cluster, text, "-n2", launcher="srun") for _ in range(2)]
    wait_tenant(cluster, jobs[0], lambda _, gpu: gpu.summed_speed, "to have been timed")
    for job in jobs:
        job.wait_more_steps()
    owner = cluster.sbatch("occupy owner 100", "--gpu-mem=3G")
    owner.wait_why("it would take memory that a tenant leases")
    for job in jobs:
        job.wait_log("waits until a neighbour ends")
    owner.wait_log("occupying").finish()
    for job in jobs:
        job.wait_more_steps()
        assert "over its limit" not in job.log and "lost its lease" not in job.log


def test_lease_outlasts_a_restart_a_graph_capture_and_a_hung_daemon(cluster):
    text = """
        steps(4)
        with lease():
            cuda.hold(4000); print("long step"); until("1"); cuda.hold(100)
        steps(1); cuda.is_capturing = True; print("capturing")
        until("2"); cuda.is_capturing = False
        until("3"); steps(3); print("done")
    """
    job = program(cluster, text).wait_log("long step")
    cluster.restart("node.n1")
    cluster.sbatch("true", "--gpu-mem=1G").wait("COMPLETED")
    job.touch("1")
    job.wait_log("capturing")
    neighbour = stepper(cluster, words="--extra=4000", size="1G")
    job.wait_log("refused").touch("2")
    neighbour.wait_more_steps()

    os.kill(cluster.sandbox.pid("node.n1"), signal.SIGSTOP)
    try:
        job.touch("3")
        job.wait_log("done")
    finally:
        os.kill(cluster.sandbox.pid("node.n1"), signal.SIGCONT)
    assert "does not answer, so steps go on without leases" in job.log
    assert "over its limit" not in job.log.partition("does not answer")[0]
