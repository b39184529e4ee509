"""SIGKILL at every stage: a checkpoint is whole or invisible, and a captured one is not lost."""

import contextlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import moorage
from moorage import CheckpointError
from moorage.checkpoint import attempt
from tests.checkpoint.daemon import wait_until_stopped
from tests.checkpoint.jobs import checkpoints, debris, flushers_of, has_ended
from tests.checkpoint.states import filled, restored_step, save
from tests.support import wait_for

SAVE_AND_DIE = """
    ckpt = moorage.Checkpointer(folder, keep=1)
    ckpt.save(2, {"x": np.full(1000, 2.0)}).wait("captured")
    os.kill(os.getpid(), signal.SIGKILL)
"""


NUMPY = """
        def new_state(value):
            return {"x": np.full(9000, float(value))}
"""
LAZY = """
        import torch
        def new_state(value):
            weights = torch.full([9000], float(value), dtype=torch.float64, requires_grad=True)
            model = torch.nn.ParameterList([torch.nn.Parameter(weights)])
            sgd = torch.optim.SGD(model.parameters(), momentum=0.9)
            sgd.state[model[0]]["momentum_buffer"] = weights.detach().clone()
            return {"x": model[0].data, "model": model, "sgd": sgd}
"""


@pytest.mark.parametrize("kind", [NUMPY, LAZY], ids=["eager", "lazy"])
def test_job_killed_at_each_packet_of_its_capture(folder, start, kind):
    # Each child dies before one more of its sends; the last gets through them all.
    job = start(
        kind
        + """
        from moorage.protocol import packets
        def save_and_die(sends):
            ckpt = moorage.Checkpointer(folder, keep=1, pool="64K")
            state = new_state(0)
            tell("resumed", ckpt.restore(state), *set(state["x"].tolist()))
            send = packets.send
            def counted(*arguments):
                nonlocal sends
                if (sends := sends - 1) < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                send(*arguments)
            packets.send = counted
            ckpt.save(2, new_state(2)).wait("captured")
            tell("captured")
            os.kill(os.getpid(), signal.SIGTERM)
        with moorage.Checkpointer(folder) as first:
            first.save(1, new_state(1))
        for sends in range(99):
            if not os.fork():
                save_and_die(sends)
            if os.wait()[1] == signal.SIGTERM:
                break
        """,
        folder,
    ).finish()
    *killed, last = job.lines
    assert (set(killed), last) == ({"resumed 1 1.0"}, "captured")
    assert len(killed) > 4
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.tick(0, {})  # Waits for the last child's flush.
    assert set(moorage.load(folder)["x"].tolist()) == {2}
    assert not debris(folder)


def test_flusher_killed_at_each_change_it_makes_to_the_disk(folder, new_daemon, monkeypatch):
    save(folder, 0, filled(0))
    newest, outcomes = 0, []
    for call in itertools.count(1):
        daemon = new_daemon(trap=("die", call))
        monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
        durable = False
        with monkeypatch.context() as patch, moorage.Checkpointer(folder, keep=1) as ckpt:
            # As when the node dies: the job is not there to tidy up after its flusher.
            patch.setattr("moorage.checkpoint.commit.abandon", lambda *_: None)
            state = filled(-1)
            step = ckpt.restore(state)
            assert step in (newest, call - 1)
            assert (state["x"] == step).all()
            assert not debris(folder)
            outcomes.append(step == call - 1)
            newest = step
            with contextlib.suppress(CheckpointError):
                ckpt.save(call, filled(call)).wait("durable")
                newest, durable = call, True
        daemon.stop()
        if daemon.flusher.wait(30) == 0:
            break
    assert durable
    # Early kills lose the save, and from some call on none does.
    assert outcomes[1:] == sorted(outcomes[1:])
    assert outcomes.count(False) >= 5
    assert outcomes.count(True) >= 5


def test_step_that_was_killed_is_saved_again_and_a_lower_one_after_it(folder, start, new_daemon):
    save(folder, 5, filled(5))
    daemon = new_daemon(trap=("die", "fsync:"))
    start(SAVE_AND_DIE, folder, env={"MOORAGE_SOCKET": daemon.path}).finish(-signal.SIGKILL)
    with moorage.Checkpointer(folder, keep=1) as ckpt:
        assert ckpt.restore(filled(0)) == 5
        for step in (2, 2, 1):
            ckpt.save(step, filled(step)).wait()
            assert moorage.load(folder)["x"][0] == step
    assert restored_step(folder) == 1


def test_restore_commits_a_draft_that_was_written_when_its_node_died(folder, start, new_daemon):
    daemon = new_daemon(trap=("stop", "rename:/000001"))
    start(SAVE_AND_DIE, folder, env={"MOORAGE_SOCKET": daemon.path}).finish(-signal.SIGKILL)
    wait_until_stopped(daemon)
    daemon.end_flusher()
    assert not checkpoints(folder)
    assert restored_step(folder) == 2


def test_save_is_committed_though_the_job_is_killed_and_never_calls_again(folder, start):
    save(folder, 1, filled(1))
    start(SAVE_AND_DIE, folder).finish(-signal.SIGKILL)
    wait_for(lambda: moorage.load(folder)["x"][0] == 2, "the commit")
    wait_for(lambda: len(checkpoints(folder)) == 1, "the old checkpoint to go")


@pytest.mark.parametrize("stage", ["fsync:", "rename:0.partial", "rename:/000001"])
def test_restore_waits_for_a_killed_jobs_flush(folder, start, new_daemon, stage):
    save(folder, 1, filled(1))
    daemon = new_daemon(trap=("stop", stage))
    start(SAVE_AND_DIE, folder, env={"MOORAGE_SOCKET": daemon.path}).finish(-signal.SIGKILL)
    flusher = wait_until_stopped(daemon)
    with ThreadPoolExecutor() as threads:
        restored = threads.submit(restored_step, folder)
        wait_for((folder / ".moorage" / "attempt-000003").exists, "the restore to begin")
        with pytest.raises(TimeoutError):
            restored.result(0.1)
        flusher.resume()
        assert restored.result(30) == 2


@pytest.mark.parametrize("stage", ["fsync:", "rename:0.partial"])
def test_flush_that_comes_too_late_can_neither_commit_nor_prune(
    folder, start, new_daemon, monkeypatch, capfd, stage
):
    save(folder, 1, filled(1))
    daemon = new_daemon(trap=("stop", stage))
    start(SAVE_AND_DIE, folder, env={"MOORAGE_SOCKET": daemon.path}).finish(-signal.SIGKILL)
    flusher = wait_until_stopped(daemon)
    monkeypatch.setattr(attempt, "FLUSH_WAIT_S", 0.1)
    assert restored_step(folder) == 1
    assert "gave up on the previous run's flush" in capfd.readouterr().err
    flusher.resume()
    daemon.stop()
    assert daemon.flusher.wait(30) == 1
    assert [path.name for path in checkpoints(folder)] == ["checkpoint-000001-000001"]
    assert not debris(folder)


def test_flusher_fenced_between_commit_and_prune_deletes_nothing(
    folder, start, new_daemon, monkeypatch
):
    save(folder, 1, filled(1))
    daemon = new_daemon(trap=("stop", "rename:checkpoint-000001-000001"))
    start(SAVE_AND_DIE, folder, env={"MOORAGE_SOCKET": daemon.path}).finish(-signal.SIGKILL)
    flusher = wait_until_stopped(daemon)
    monkeypatch.setattr(attempt, "FLUSH_WAIT_S", 0.1)
    assert restored_step(folder) == 2
    flusher.resume()
    daemon.stop()
    daemon.flusher.wait(30)
    assert len(checkpoints(folder)) == 2


def test_stalled_flush_does_not_hold_up_ticks(folder, new_daemon, monkeypatch):
    daemon = new_daemon(trap=("stop", "fsync:"))
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
    with moorage.Checkpointer(folder, every=0) as ckpt:
        ckpt.restore({})
        ckpt.tick(1, filled(1))
        flusher = wait_until_stopped(daemon)
        for step in range(2, 50):
            ckpt.tick(step, filled(step))
        assert not checkpoints(folder)
        flusher.resume()
    assert restored_step(folder) == 1


def test_forked_worker_that_outlives_the_job_holds_nothing_up(folder, start):
    job = start(
        """
        ckpt = moorage.Checkpointer(folder)
        ckpt.save(2, {"x": np.full(1000, 2.0)})
        if not os.fork():
            sys.exit()  # A worker's exit handlers must leave the job's Checkpointer alone.
        os.wait()
        ckpt.save(3, {"x": np.full(1000, 3.0)})
        if not os.fork():
            tell("worker", os.getpid())
        time.sleep(300)
        """,
        folder,
    )
    worker = psutil.Process(int(job.wait_until_told("worker")[0]))
    try:
        (flusher,) = flushers_of(job.process.pid)
        job.process.kill()
        wait_for(lambda: has_ended(flusher), "the flusher to end")
        assert restored_step(folder) == 3
        assert not has_ended(worker)
    finally:
        worker.kill()
