"""Several ranks, under real mpirun and real torch.distributed."""

import time

import psutil
import pytest

import moorage
from moorage import CheckpointError
from moorage.protocol.job import Finished, Withdrawn
from tests.checkpoint.daemon import wait_until_stopped
from tests.checkpoint.jobs import checkpoints, debris, flip_byte
from tests.checkpoint.states import restore
from tests.support import wait_for

# Ticks until a file appears, with collectives of its own between the ticks.
SOLVER = """
    state = {"x": np.zeros(1000), "rank": None}
    with moorage.Checkpointer(folder, comm=comm, every=float(sys.argv[2]), keep=99) as ckpt:
        step = ckpt.restore(state)
        tell("resumed", step, state["x"][0], state["rank"] == rank, os.getpid())
        state["rank"] = rank
        while not comm.bcast(os.path.exists(f"{folder}/stop")):
            time.sleep(0.005 * (rank + 1))
            step += 1
            state["x"] += 1
            ckpt.tick(step, state)
        tell("ended", step)
"""


def test_notice_on_one_node_stops_all_ranks_at_one_step(folder, start, new_daemon):
    told, untold = new_daemon(), new_daemon()
    sockets = f",{told.path},{untold.path}"  # Rank 0's node has no daemon.
    job = start(SOLVER, folder, 1e9, ranks=3, env={"SOCKETS": sockets})
    ranks = [psutil.Process(int(line.split()[-1])) for line in job.wait_until_told("resumed", 3)]
    told.notify()
    for daemon in (told, untold):
        daemon.wait_until_waiting()
        assert daemon.progress[-1].durable_at
    saved = moorage.load(folder)
    assert [saved[rank]["rank"] for rank in range(3)] == [0, 1, 2]
    (step,) = {state["x"][0] for state in saved.values()}

    before_s = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(1)  # The span over which their use of the processor is measured.
    assert max(sum(r.cpu_times()[:2]) - s for r, s in zip(ranks, before_s, strict=True)) < 0.2

    (folder / "stop").touch()
    told.send(Withdrawn())
    assert job.finish().told("ended") == [str(int(step))] * 3
    assert job.errors.count("notice 1") == 1
    assert len(checkpoints(folder)) == 1
    assert told.heard[-1] == untold.heard[-1] == Finished()


def test_rank_that_waits_in_tick_for_a_slower_one_does_not_spin(folder, start):
    source = """
        with moorage.Checkpointer(folder, comm=comm) as ckpt:
            ckpt.restore({})
            time.sleep(0.6 * rank)
            began_s = time.process_time()
            ckpt.tick(1, {})
            tell("used", time.process_time() - began_s)
    """
    assert max(map(float, start(source, folder, ranks=2).finish().told("used"))) < 0.12


def test_time_limit_notice_that_reaches_nodes_at_different_steps_saves_once(
    folder, start, new_daemon
):
    early, late = new_daemon(), new_daemon()
    job = start(
        """
        with moorage.Checkpointer(folder, comm=comm, keep=9) as ckpt:
            step = 0
            while not comm.allreduce(ckpt.notice is not None, MPI.LAND):
                ckpt.tick(step := step + 1, {})
                time.sleep(0.01)
            ckpt.tick(step + 1, {})
        """,
        folder,
        ranks=2,
        env={"SOCKETS": f"{late.path},{early.path}"},
    )
    early.notify(wait=False)
    wait_for(lambda: checkpoints(folder), "the save")
    late.notify(wait=False)
    job.finish()
    assert len(checkpoints(folder)) == 1


def test_periodic_saves_are_agreed_and_all_ranks_fall_back_together(folder, start, daemon):
    job = start(SOLVER, folder, 0.05, ranks=2)  # Here both ranks share one flusher.
    wait_for(lambda: len(checkpoints(folder)) >= 3, "three saves")
    (folder / "stop").touch()
    job.finish()
    flip_byte(checkpoints(folder)[-1] / "rank-00001.safetensors", -1)
    step = moorage.load(folder)[1]["x"][0]
    again = start(SOLVER, folder, 1e9, ranks=2).finish()
    assert [line.split()[:3] for line in again.told("resumed")] == [
        [str(int(step)), str(step), "True"]
    ] * 2
    assert again.errors.count("rank-00001.safetensors fails its checksum") == 1
    with pytest.raises(CheckpointError, match=r"state\['rank'\]: it differed between ranks"):
        restore(folder, {"rank": None})


@pytest.mark.parametrize("dies", ["before its capture", "after its capture"])
def test_checkpoint_exists_only_if_every_rank_captured_it(folder, start, new_daemon, dies):
    sockets = ",".join(new_daemon().path for _ in range(2))
    job = start(
        """
        from moorage.checkpoint.capture.run import Capture
        ckpt = moorage.Checkpointer(folder, comm=comm, keep=1)
        ckpt.save(1, {"step": 1}).wait("durable")
        finish = Capture._finish
        def finish_and_die(capture):
            while not os.path.exists(f"{folder}/.moorage/attempt-000001/000002/records/0.json"):
                time.sleep(0.01)
            if "after" in sys.argv[2]:
                finish(capture)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            Capture._finish = finish_and_die
        ckpt.save(2, {"step": 2})
        """,
        folder,
        dies,
        ranks=2,
        env={"SOCKETS": sockets},
    )
    assert job.process.wait(60) != 0
    source = """
        with moorage.Checkpointer(folder, comm=comm) as ckpt:
            tell("resumed", ckpt.restore(state := {}), state["step"])
    """
    expected = "2 2" if "after" in dies else "1 1"
    assert start(source, folder, ranks=2).finish().told("resumed") == [expected] * 2
    assert not debris(folder)


def test_failure_on_one_rank_raises_on_all(folder, start):
    job = start(
        """
        import resource
        def expect(name, call):
            try:
                call()
            except moorage.CheckpointError as error:
                tell(name, error)
        expect("unsaid", lambda: moorage.Checkpointer(folder))
        apart = moorage.Checkpointer(f"{folder}/{rank}", comm=comm)
        expect("apart", lambda: apart.restore({}))
        with moorage.Checkpointer(f"{folder}/own-{rank}", comm=MPI.COMM_SELF) as own:
            own.save(1, {"rank": rank})
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        large = {"x": np.full(300_000, rank)}
        with moorage.Checkpointer(folder, comm=comm, keep=1) as ckpt:
            expect("unsupported", lambda: ckpt.save(1, {"x": object() if rank else 0}))
            ckpt.save(2, {"x": np.ones(2)})
            expect("misfit", lambda: ckpt.restore({"x": np.ones(2 + rank)}))
            expect("waited", lambda: ckpt.save(3, large).wait("durable"))
            ckpt.save(4, large).settled.wait()
            expect("next", lambda: ckpt.save(5, {}))
            ckpt.save(6, {"x": rank})
        def at_different_steps():
            with moorage.Checkpointer(folder, comm=comm) as ckpt:
                ckpt.tick(rank, {})
        expect("steps", at_different_steps)
        def one_leaves():
            with moorage.Checkpointer(f"{folder}/left", comm=comm) as ckpt:
                if rank == 1:
                    raise moorage.CheckpointError("rank 1 left, by a fault of its own")
                ckpt.tick(1, {})
        expect("left", one_leaves)
        """,
        folder,
        ranks=2,
    ).finish()
    for name, fault in {
        "unsaid": "one of 2 tasks",
        "apart": "all ranks need one folder",
        "unsupported": "cannot save state['x']",
        "misfit": "its shape is (3,)",
        "waited": "rank 1: [Errno 27] File too large",
        "next": "step 4 was not saved",
        "steps": "different steps, from 0 to 1",
        "left": "rank 1 left",
    }.items():
        assert [fault in line for line in job.told(name)] == [True, True], job.told(name)
    assert moorage.load(folder) == {0: {"x": 0}, 1: {"x": 1}}
    assert moorage.load(folder / "own-1") == {"rank": 1}
    assert not debris(folder)


def test_torch_ranks_use_the_default_group(folder, tmp_path, start, new_daemon):
    source = """
        import torch, torch.distributed as dist
        rank = int(sys.argv[3])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        state = {"x": torch.zeros(3)}
        with moorage.Checkpointer(folder) as ckpt:
            step = ckpt.restore(state)
            while not os.path.exists(f"{folder}/stop"):
                ones = torch.ones(3)
                dist.all_reduce(ones)
                state["x"] += ones + rank
                ckpt.tick(step := step + 1, state)
        fresh = {"x": torch.zeros(3)}
        with moorage.Checkpointer(folder) as ckpt:
            tell("resumed", ckpt.restore(fresh) == step, torch.equal(fresh["x"], state["x"]))
            ckpt.save(0, {"rank": rank})
            dist.destroy_process_group()
    """
    daemon = new_daemon()
    jobs = [
        start(
            source,
            folder,
            tmp_path / "store",
            rank,
            env={"GLOO_SOCKET_IFNAME": "lo", "MOORAGE_SOCKET": daemon.path if rank else ""},
        )
        for rank in range(2)
    ]
    daemon.notify()
    daemon.wait_until_waiting()
    (folder / "stop").touch()
    daemon.send(Withdrawn())
    assert [job.finish().told("resumed") for job in jobs] == [["True True"]] * 2
    assert ["notice 1" in job.errors for job in jobs] == [True, False]
    assert moorage.load(folder) == {0: {"rank": 0}, 1: {"rank": 1}}


def test_job_may_finalize_mpi_before_leaving_the_block(folder, start):
    source = """
        with moorage.Checkpointer(folder, comm=comm) as ckpt:
            ckpt.save(1, {"rank": rank})
            MPI.Finalize()
    """
    start(source, folder, ranks=2).finish()
    assert moorage.load(folder) == {0: {"rank": 0}, 1: {"rank": 1}}


def test_rank_that_raises_does_not_cost_the_save_still_being_written(folder, start, new_daemon):
    slow = new_daemon(trap=("stop", "fsync:"))
    job = start(
        """
        try:
            with moorage.Checkpointer(folder, comm=comm) as ckpt:
                save = ckpt.save(1, {"rank": rank})
                if rank == 1:
                    raise MemoryError
                try:
                    ckpt.tick(2, {})
                finally:
                    tell("heard", save.settled.wait(0.5))
        except (MemoryError, moorage.CheckpointError):
            pass
        """,
        folder,
        ranks=2,
        env={"SOCKETS": f",{slow.path}"},
    )
    job.wait_until_told("heard")
    wait_until_stopped(slow).resume()
    job.finish()
    assert moorage.load(folder) == {0: {"rank": 0}, 1: {"rank": 1}}


def test_rank_that_is_alone_in_making_a_checkpointer_says_what_it_waits_for(folder, start):
    source = """
        from moorage.checkpoint import ranks
        ranks._LONELY_S = 0.1
        while rank and not os.path.exists(folder):
            time.sleep(0.01)
        moorage.Checkpointer(folder, comm=comm).close()
    """
    job = start(source, folder, ranks=2)
    wait_for(lambda: "every rank must make one" in job.errors, "the hint")
    folder.mkdir()
    job.finish()
