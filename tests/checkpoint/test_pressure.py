"""Too little shared memory, a file system that stalls, and saves that follow each other closely."""

import time

import numpy as np
import pytest

import moorage
from moorage import CheckpointError
from moorage.checkpoint import ledger
from moorage.checkpoint.capture import patience
from tests.checkpoint.jobs import checkpoints, pool_bytes
from tests.checkpoint.states import filled, restored_step, save
from tests.support import wait_for

LARGE = 4 << 20


@pytest.fixture
def trapped(new_daemon, monkeypatch):
    def use(*trap, **options):
        daemon = new_daemon(trap=trap, **options)
        monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
        return daemon

    return use


def test_save_streams_through_what_shared_memory_the_kernel_gives(folder, trapped):
    trapped("starve", 1, pool_bytes=64 << 20)
    with moorage.Checkpointer(folder) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step, LARGE))
    assert restored_step(folder, LARGE) == 2


def test_save_says_so_when_the_kernel_gives_none(folder, trapped):
    save(folder, 1, filled(1))
    trapped("starve", 0)
    with moorage.Checkpointer(folder) as ckpt:
        for step in (2, 3):
            with pytest.raises(CheckpointError, match="no shared memory for the pool: No space"):
                ckpt.save(step, filled(step)).wait()
    assert restored_step(folder) == 1


def test_stalled_file_system_is_reported_while_the_job_goes_on(folder, trapped, monkeypatch, capfd):
    monkeypatch.setattr(ledger, "LATE_S", 0.2)
    daemon = trapped("stall", "pwrite:", pool_bytes=64 << 20)
    errors, state = [], filled(1, 1 << 20)
    with moorage.Checkpointer(folder, every=0) as ckpt:

        def tick_and_listen():
            ckpt.tick(len(errors) + 1, state)
            errors.append(capfd.readouterr().err)
            return "".join(errors).count("step 1 is not yet durable") >= 2

        wait_for(tick_and_listen, "the lag to be reported twice")
        assert pool_bytes(daemon.flusher.pid) <= 24 << 20
        assert not checkpoints(folder)
        daemon.end_stall()
    assert restored_step(folder, 1 << 20) == 1


def test_periodic_save_that_overflows_the_pool_of_a_stalled_disk_is_given_up(
    folder, trapped, monkeypatch, capfd
):
    monkeypatch.setattr(patience, "FIRST_PATIENCE_S", 0.2)
    daemon = trapped("stall", "pwrite:")
    with moorage.Checkpointer(folder, every=0) as ckpt:
        for step in range(1, 20):
            ckpt.tick(step, filled(step, LARGE))
        assert "gave up the periodic save of step 1: the pool is full" in capfd.readouterr().err
        daemon.end_stall()
        wait_for(lambda: ckpt.tick(20, filled(20, LARGE)) or checkpoints(folder), "a later save")
    assert restored_step(folder, LARGE) == 20


def test_local_disk_takes_the_whole_state_while_the_shared_one_stalls(folder, tmp_path, trapped):
    daemon = trapped("stall", "mkdir:/000001")
    with moorage.Checkpointer(folder, local=tmp_path / "local") as ckpt:
        ckpt.save(1, filled(1, LARGE)).wait("captured")
        assert not checkpoints(folder)
        daemon.end_stall()
    assert restored_step(folder, LARGE) == 1


def test_flush_begins_before_the_capture_ends(folder):
    class Watching(moorage.Block):
        def read(self, start, room):
            room[:] = bytes(len(room))
            if start + len(room) == self.size_bytes:
                wait_for(has_first_bytes, "the first chunk to reach the disk")

    def has_first_bytes():
        for path in folder.glob(".moorage/*/*/rank-*"):
            with path.open("rb") as file:
                return b"data_offsets" in file.read(100)
        return False

    save(folder, 1, {"x": Watching([LARGE], np.float64)})
    assert moorage.load(folder)["x"].shape == (LARGE,)


def test_default_interval_follows_the_measured_cost_of_a_save(folder, trapped):
    daemon = trapped("stall", "fsync:")
    with moorage.Checkpointer(folder, mtbf=3600) as ckpt:
        ckpt.tick(1, filled(1))
        assumed_s = ckpt.every
        slow = ckpt.save(1, filled(1))
        time.sleep(0.5)  # The least that this save costs.
        daemon.end_stall()
        slow.wait()
        assert assumed_s < 20 < 0.95 * (2 * 0.5 * 3600) ** 0.5 < ckpt.every
        after_stall_s = ckpt.every
        ckpt.save(2, filled(2)).wait()
        assert ckpt.every < after_stall_s


BACK_TO_BACK = """
    import torch
    model = torch.nn.Linear(300, 300)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    torch.nn.init.zeros_(model.weight)
    state = {"model": model, "optimizer": optimizer}
    with moorage.Checkpointer(folder, comm=comm, keep=30) as ckpt:
        for step in range(15):
            ckpt.save(2 * step, state)
            ckpt.save(2 * step + 1, state)
            tell("weight", 2 * step + 1, model.weight[0, 0].item())
            model.weight.grad = torch.ones(300, 300)
            all_reduce(model.weight.grad)
            optimizer.step()
"""
OVER_MPI = """
    def all_reduce(tensor):
        comm.Allreduce(MPI.IN_PLACE, tensor.numpy())
"""
OVER_GLOO = """
    from torch.distributed import all_reduce, init_process_group
    init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
    comm = None
"""


@pytest.mark.parametrize(
    "setup", [pytest.param(OVER_MPI, marks=pytest.mark.thorough), OVER_GLOO], ids=["mpi", "gloo"]
)
def test_two_ranks_save_back_to_back_while_all_reducing(folder, start, setup):
    job = start(setup + BACK_TO_BACK, folder, ranks=2, env={"GLOO_SOCKET_IFNAME": "lo"}).finish()
    assert len(checkpoints(folder)) == 30
    for step, weight in {tuple(line.split()) for line in job.told("weight")}:
        for state in moorage.load(folder, int(step)).values():
            assert (state["model"]["weight"] == float(weight)).all()
