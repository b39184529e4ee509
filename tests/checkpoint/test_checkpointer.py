"""The public surface: arguments, periodic saves, and what a long run holds on to."""

import contextlib
import os
import stat
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

import moorage
from moorage import CheckpointError
from moorage.checkpoint.capture import mover
from moorage.errors import BadInputError
from tests.checkpoint.jobs import checkpoints, flushers_of, pool_bytes
from tests.checkpoint.states import filled, restored_step, save
from tests.support import wait_for


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import moorage; moorage.__version__", {"numpy", "torch", "mpi4py"}),
        ("import moorage.checkpoint.flusher", {"numpy", "torch", "mpi4py"}),
        (
            "import moorage\n"
            "with moorage.Checkpointer('.') as c: c.save(1, {'a': b'1'}); c.restore({})",
            {"torch", "mpi4py"},
        ),
    ],
)
def test_heavy_libraries_are_not_imported_without_need(tmp_path, code, unwanted):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    imported = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert not unwanted & set(imported)


def test_directory_defaults_to_the_jobs(folder, monkeypatch):
    with pytest.raises(CheckpointError, match="--ckpt-dir"):
        moorage.Checkpointer()
    monkeypatch.setenv("MOORAGE_CKPT_DIR", str(folder / "job-7"))
    save(None, 4, filled(4))
    assert restored_step(folder / "job-7") == 4


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": 1.5},
        {"every": -1},
        {"every": "5m"},
        {"every": float("nan")},
        {"pool": "lots"},
        {"pool": 100},
        {"comm": "world"},
        {"lazy": "maybe"},
        {"mtbf": 0},
        {"local": 7},
        {"partner": True},
    ],
)
def test_bad_argument_is_refused_with_its_value(folder, options):
    (value,) = options.values()
    with pytest.raises(BadInputError, match=str(value)):
        moorage.Checkpointer(folder, **options)
    assert not folder.exists()


def test_bad_calls_are_refused(folder, tmp_path):
    with moorage.Checkpointer(folder) as ckpt:
        for step in (-1, 1.5, "1"):
            with pytest.raises(BadInputError, match="step="):
                ckpt.tick(step, {})
        with pytest.raises(CheckpointError, match="pass a dict"):
            ckpt.save(1, np.zeros(1))
        with pytest.raises(BadInputError, match='"captured" or "durable"'):
            ckpt.save(np.int64(1), {}).wait("done")
    with pytest.raises(CheckpointError, match="closed"):
        ckpt.save(2, {})
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Not a directory"):
        moorage.Checkpointer(tmp_path / "file")


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE", "WORLD_SIZE"])
def test_one_of_several_tasks_must_say_how_it_relates_to_the_others(folder, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(CheckpointError, match="one of 4 tasks"):
        moorage.Checkpointer(folder)
    save(folder, 1, {"a": 1}, comm="self")
    assert moorage.load(folder) == {"a": 1}


def test_batch_script_of_a_many_task_allocation_is_one_process(folder, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    save(folder, 1, filled(1))
    assert restored_step(folder) == 1


@pytest.mark.parametrize("every", [None, 3600])
def test_tick_saves_nothing_before_it_is_due(folder, every):
    with moorage.Checkpointer(folder, every=every) as ckpt:
        for step in range(100):
            ckpt.tick(step, {})
    assert not checkpoints(folder)


def test_tick_saves_again_and_again_when_due(folder):
    with moorage.Checkpointer(folder, every=0.1, keep=9) as ckpt:
        wait_for(lambda: ckpt.tick(5, filled(5)) or len(checkpoints(folder)) >= 3, "three saves")
    assert restored_step(folder) == 5


def test_load_picks_a_step_or_says_which_there_are(folder):
    with pytest.raises(CheckpointError, match="No such file"):
        moorage.load(folder)
    with moorage.Checkpointer(folder) as ckpt:
        with pytest.raises(CheckpointError, match="has no checkpoint"):
            moorage.load(folder)
        for step in (1, 2, 3):
            ckpt.save(step, {"step": step})
    assert moorage.load(folder) == {"step": 3}
    assert moorage.load(folder, step=2) == {"step": 2}
    with pytest.raises(CheckpointError, match="of step 1; it has steps 2, 3"):
        moorage.load(folder, step=1)


def test_files_get_the_jobs_umask_and_not_the_flushers(folder, daemon):
    daemon.new_client().close()
    before = os.umask(0o027)
    try:
        save(folder, 1, filled(1))
    finally:
        os.umask(before)
    (checkpoint,) = checkpoints(folder)
    assert stat.S_IMODE(checkpoint.stat().st_mode) == 0o750
    assert {stat.S_IMODE(file.stat().st_mode) for file in checkpoint.iterdir()} == {0o640}


def test_many_saves_hold_no_more_than_a_few_and_closing_leaves_nothing(folder):
    def held():
        return np.array([(each.num_fds(), each.num_threads()) for each in (this, flusher)])

    def save_often(times):
        for step in range(times):
            # A new MiB each time, so that a save which kept its state would show.
            saves.append(ckpt.save(step, filled(step, 1 << 17)))
        saves[-1].wait("durable")
        return np.array([pool_bytes(flusher.pid), flusher.memory_info().rss, traced()[0]])

    this, saves, traced = psutil.Process(), [], tracemalloc.get_traced_memory
    fds, threads, children = this.num_fds(), threading.active_count(), this.children()
    with moorage.Checkpointer(folder) as ckpt, contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        ckpt.restore({})
        (flusher,) = flushers_of()
        early_bytes, early = save_often(10), held()
        assert (save_often(200) - early_bytes < 8 << 20).all()
        wait_for(lambda: (held() <= early).all(), "nothing to grow")
    assert set(this.children()) <= set(children)
    wait_for(lambda: this.num_fds() <= fds and threading.active_count() <= threads, "all to close")
    assert len(checkpoints(folder)) == 2


def test_job_that_never_closes_still_ends_with_its_save_durable(folder, start):
    start("ckpt = moorage.Checkpointer(folder); ckpt.save(1, {'a': 1})", folder).finish()
    assert moorage.load(folder) == {"a": 1}


def test_state_that_cannot_be_saved_is_refused_at_the_first_tick(folder):
    refused = pytest.raises(CheckpointError, match=r"cannot save state\['options'\]")
    with moorage.Checkpointer(folder) as ckpt, refused:
        ckpt.tick(1, {"options": object()})


def test_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save("~/run", 1, {"a": 1})
    assert moorage.load(tmp_path / "home" / "run") == moorage.load("~/run") == {"a": 1}


@pytest.mark.parametrize("call", [restored_step, moorage.load])
def test_one_checkpoint_is_not_taken_for_an_empty_folder(folder, call):
    save(folder, 1, filled(1))
    with pytest.raises(CheckpointError, match="name the folder that holds it"):
        call(checkpoints(folder)[0])


@pytest.mark.parametrize("call", ["ckpt.save(2, {})", "ckpt.close()"])
def test_signal_handler_that_interrupts_a_save_is_refused_and_does_not_hang(folder, start, call):
    source = f"""
        from moorage.checkpoint.capture import mover
        def handler(*_):
            try:
                {call}
            except moorage.CheckpointError as error:
                tell("refused", error)
        signal.signal(signal.SIGUSR1, handler)
        fill = mover.fill
        mover.fill = lambda *arguments: (signal.raise_signal(signal.SIGUSR1), fill(*arguments))
        with moorage.Checkpointer(folder) as ckpt:
            ckpt.save(1, dict(a=1))
    """
    assert "signal handler" in start(source, folder).finish().told("refused")[0]
    assert moorage.load(folder) == {"a": 1}


def test_capture_cut_short_by_ctrl_c_does_not_cost_the_next_save(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with moorage.Checkpointer(folder) as ckpt:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(mover, "fill", interrupt)
            ckpt.save(1, filled(1))
        ckpt.save(2, filled(2))
    assert restored_step(folder) == 2


def test_saving_over_checkpoints_that_were_not_restored_is_not_silent(tmp_path, capfd):
    for restores, warned in [(False, False), (True, False), (False, True)]:
        with moorage.Checkpointer(tmp_path) as ckpt:
            if restores:
                ckpt.restore({})
            ckpt.save(1, {})
        assert ("were not restored" in capfd.readouterr().err) == warned


@pytest.mark.parametrize("arguments", [(None,), (".", "1"), (".", -1)])
def test_load_refuses_a_bad_argument_with_its_value(arguments):
    with pytest.raises(BadInputError, match=repr(arguments[-1])):
        moorage.load(*arguments)


def test_renamed_checkpoint_says_how_to_open_it(folder):
    save(folder, 1, filled(1))
    best = checkpoints(folder)[0].rename(folder / "best")
    with pytest.raises(CheckpointError, match="rename it to checkpoint-000001-000001"):
        moorage.load(best)
    best.rename(folder / "checkpoint-000001-000001")
    assert moorage.load(folder)["x"][0] == 1
