"""One writer a folder: a live one keeps others out, and a dead or requeued one does not."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import moorage
from moorage import CheckpointError
from moorage.checkpoint import attempt, presence
from tests.checkpoint.states import filled, restored_step, save

HOLD = """
    ckpt = moorage.Checkpointer(folder)
    ckpt.save(1, {"x": np.full(1000, 1.0)}).wait("durable")
    tell("holding")
    time.sleep(300)
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(attempt, "_DYING_S", 0.1)
    monkeypatch.setattr(presence, "BEAT_S", 0.05)


def move_to_another_node(folder):
    """Make the newest writer look like a process that this node's kernel does not know."""
    path = max(folder.glob(".moorage/attempt-*/writer.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pid_space": "", "host": "far"}))
    return path


def test_second_writer_is_refused_until_the_first_is_dead(folder, start):
    job = start(HOLD, folder)
    job.wait_until_told("holding")
    with pytest.raises(CheckpointError, match=f"process {job.process.pid} on .* is writing"):
        save(folder, 2, filled(2))
    assert moorage.load(folder)["x"][0] == 1
    job.process.kill()  # And not reaped: a zombie is dead too.
    assert restored_step(folder) == 1


def test_of_writers_that_start_at_once_exactly_one_gets_in(folder):
    together = threading.Barrier(4)

    def writer(step):
        with moorage.Checkpointer(folder) as ckpt:
            together.wait()
            try:
                ckpt.save(step, filled(step)).wait("durable")
                return step
            except CheckpointError as error:
                assert "is writing to this folder" in str(error)
            finally:
                together.wait()

    with ThreadPoolExecutor(4) as threads:
        (winner,) = filter(None, threads.map(writer, range(1, 5)))
    assert restored_step(folder) == winner


def test_writer_on_another_node_is_known_by_its_heartbeat(folder):
    with moorage.Checkpointer(folder) as first:
        first.restore({})
        move_to_another_node(folder)
        with pytest.raises(CheckpointError, match="on far is writing"):
            save(folder, 2, filled(2))
        first.save(1, filled(1))
    assert restored_step(folder) == 1


@pytest.mark.parametrize("silent_s", [0, 3600])
def test_writer_whose_node_died_is_replaced_once_silent(folder, start, monkeypatch, silent_s):
    job = start(HOLD, folder)
    job.wait_until_told("holding")
    job.end()
    # A long silence must be believed at once; a fresh one is sat out.
    monkeypatch.setattr(presence, "SILENCE_S", 1000 if silent_s else 0.3)
    for path in [move_to_another_node(folder), *folder.glob(".moorage/*/flusher-*")]:
        os.utime(path, (time.time() - silent_s,) * 2)
    assert restored_step(folder) == 1


def test_requeued_job_fences_its_earlier_self_which_then_fails_loudly(folder, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(attempt, "FLUSH_WAIT_S", 0.1)
    with moorage.Checkpointer(folder, keep=1) as earlier:
        earlier.save(1, filled(1)).wait("durable")
        with pytest.raises(CheckpointError, match="job 7"):
            restored_step(folder)
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        assert restored_step(folder) == 1
        with pytest.raises(CheckpointError, match="another job has taken over"):
            earlier.save(9, filled(9)).wait("durable")
    assert restored_step(folder) == 1


def test_checkpointer_that_is_dropped_lets_go_of_the_folder(folder):
    moorage.Checkpointer(folder).save(1, filled(1))
    assert restored_step(folder) == 1
