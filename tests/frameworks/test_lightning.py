"""What is particular to Lightning."""

import os
import signal

import pytest

import moorage
from tests.checkpoint.jobs import checkpoints
from tests.frameworks.runs import ON_ONE_WORKER, assert_survives_kills

pytestmark = ON_ONE_WORKER

IN_SLURM = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train"} | {
    f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")
}
CASES = {
    "validation in mid-epoch, and max_steps": {
        "trainer": {"max_steps": 8, "val_check_interval": 2}
    },
    "a scaler, and a loader's own generator": {"scaler": True, "data": "generator"},
    "weight averaging, and changing accumulation": {"averaging": True},
    "stochastic weight averaging, and a thawed layer": {"swa": True},
    "random draws in workers": {"data": "workers"},
    "persistent workers": {"data": "persistent"},
    "a stream without a length": {"data": "stream"},
    "a shorter loader that cycles": {"data": "cycled"},
    "a loader with a state": {"data": "stateful"},
    "pytorch_lightning": {"package": "pytorch_lightning", "trainer": {"max_epochs": 2}},
}


@pytest.fixture
def program():
    return "lightning_fit.py"


@pytest.fixture
def scontrol(home):
    """A stand-in that writes down what it is asked."""
    (home / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {home}/asked\n')
    (home / "scontrol").chmod(0o755)
    return IN_SLURM | {"PATH": f"{home}:{os.environ['PATH']}"}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_resume_is_bit_equal_with(run, case):
    assert_survives_kills(run, 2, **CASES[case])


def test_gradients_that_manual_optimization_is_accumulating_survive(run):
    assert_survives_kills(run, 4, manual=True)


def test_ckpt_path_is_where_to_start_until_the_folder_has_a_checkpoint(run, home):
    base = str(home / "base.ckpt")
    run(moorage=False, export=base, trainer={"max_epochs": 1}).finish()

    unbroken = assert_survives_kills(run, 2, start_from=base)
    assert unbroken.told("step")[0].startswith("3 ")


def test_requeue_signal_under_moorage_saves_and_leaves_the_requeue_to_it(
    run, home, daemon, scontrol
):
    job = run(pause_at=3, env=scontrol | {"MOORAGE_SOCKET": daemon.path}).wait_until_told("paused")
    job.signal(signal.SIGUSR1)
    (home / "go").touch()

    assert "saved step 4 for SIGUSR1" in job.finish().log
    assert moorage.load(home / "ckpt", 4)["global_step"] == 4
    assert not (home / "asked").exists()
    assert not list(home.glob("hpc_ckpt*"))


def test_requeue_signal_without_moorage_saves_and_lets_lightning_requeue_once(run, home, scontrol):
    job = run(pause_at=3, raise_at=5, env=scontrol).wait_until_told("paused")
    job.signal(signal.SIGUSR1)
    (home / "go").touch()
    job.finish(1)

    assert (home / "asked").read_text() == "requeue 7\n"
    assert not list(home.glob("hpc_ckpt*"))
    (home / "hpc_ckpt_1.ckpt").write_text("stale, and cut short")
    again = run(env=scontrol).finish()
    assert again.told("step")[0].startswith("4 ")
    assert "and not from" in again.log


def test_checkpoint_reads_as_one_of_lightnings_own(run, home):
    run().finish()

    checkpoint = moorage.load(home / "ckpt")
    assert checkpoint["hyper_parameters"] == {"width": 8}
    assert checkpoint["state_dict"]["layers.0.weight"].shape == (8, 4)


def test_tuners_trial_and_fast_dev_run_are_not_taken_for_the_training(run, home):
    run(trainer={"fast_dev_run": True}).finish()
    assert not (home / "ckpt").exists()

    tuned = run(tune=True).finish()
    assert tuned.told("result") == run(tune=True, moorage=False).finish().told("result")
    assert len(checkpoints(home / "ckpt")) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"finder": True}, "use Tuner before fit"),
        ({"zero": True, "ranks": 2}, "does not support the sharded ZeroRedundancyOptimizer"),
    ],
)
def test_what_cannot_be_resumed_is_refused_before_the_first_step(run, options, words):
    job = run(**options).finish(1)

    assert words in job.log
    assert not job.told("step")
