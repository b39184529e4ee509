"""What one line gives a script in either framework."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import moorage
from moorage.protocol.job import Finished
from tests.checkpoint.jobs import checkpoints
from tests.frameworks.runs import ON_ONE_WORKER, assert_survives_kills, sbatch_line, told
from tests.support import wait_for

pytestmark = ON_ONE_WORKER


@pytest.fixture(params=["lightning_fit.py", "huggingface_train.py"])
def program(request):
    return request.param


def epochs(count):
    return {"trainer": {"max_epochs": count}, "arguments": {"num_train_epochs": count}}


def test_sigkill_at_every_step_changes_no_bit(run):
    assert_survives_kills(run, 1)


@pytest.mark.thorough
def test_sigkill_of_two_ddp_ranks_changes_no_bit(run):
    assert_survives_kills(run, 2, ranks=2)


def test_an_offloaded_optimizer_resumes_bit_equal(run):
    assert assert_survives_kills(run, 4, offload=True).told("kinds") == ["StateView Tensor"]


@pytest.mark.thorough
def test_a_job_may_go_back_to_an_optimizer_in_memory(run):
    run(kill_after=4, offload=True).finish(-signal.SIGKILL)
    again = run(offload=False).finish()

    assert "moorage: resuming at step 4" in again.log
    assert again.told("kinds") == ["Tensor"]


def test_periodic_saves_need_no_daemon(run, home):
    job = run(every=0, pause_at=5).wait_until_told("paused")
    wait_for(lambda: checkpoints(home / "ckpt"), "a periodic save")
    job.signal(signal.SIGKILL)
    job.wait()

    again = run().finish()
    assert "moorage: resuming at step" in again.log
    assert again.told("result") == run(moorage=False).finish().told("result")


@pytest.mark.parametrize("patience", [99, 1], ids=["at its last step", "by early stopping"])
def test_training_that_has_ended_is_restored_and_not_continued(run, home, patience):
    first = run(patience=patience, averaging=True).finish()
    again = run(patience=patience, averaging=True).finish()

    assert any(step.startswith("6 ") for step in first.told("step")) == (patience == 99)
    assert again.told("step") == []
    assert again.told("result") == first.told("result")
    assert "training had ended there" in again.log
    assert len(checkpoints(home / "ckpt")) == 1


@pytest.mark.thorough
def test_more_epochs_carry_on_from_the_last_save(run):
    def with_epochs(count):
        options = epochs(count)
        options["arguments"]["lr_scheduler_type"] = "constant"
        return options

    steps = [step for count in (1, 3) for step in run(**with_epochs(count)).finish().told("step")]

    assert steps == run(moorage=False, **with_epochs(3)).finish().told("step")


def test_sigterm_to_one_rank_saves_on_all_and_is_not_a_success(run, home):
    job = run(ranks=2, pause_at=3).wait_until_told("paused")
    job.signal(signal.SIGTERM, rank=1)
    (home / "go").touch()
    job.finish(143)

    steps = job.told("step") + run(ranks=2).finish().told("step")
    assert sorted(steps) == sorted(run(ranks=2, moorage=False).finish().told("step"))


def test_sigterm_after_a_notices_save_ends_the_job_with_no_other_step_or_save(run, home, daemon):
    job = run(pause_at=3, env={"MOORAGE_SOCKET": daemon.path}).wait_until_told("paused")
    daemon.notify()
    (home / "go").touch()
    daemon.wait_until_waiting()
    steps, files = job.told("step"), {*home.rglob("*.ckpt"), *home.glob("*/checkpoint-*")}
    job.signal(signal.SIGTERM)

    assert job.finish(143).told("step") == steps
    assert {*home.rglob("*.ckpt"), *home.glob("*/checkpoint-*")} == files
    assert len(checkpoints(home / "ckpt")) == 1
    assert Finished() not in daemon.heard


def test_only_training_without_an_exception_reports_the_job_as_finished(run, daemon):
    env = {"MOORAGE_SOCKET": daemon.path}

    assert "on cue" in run(raise_at=4, env=env).finish(1).log
    assert Finished() not in daemon.heard
    run(env=env).finish()
    wait_for(lambda: Finished() in daemon.heard, "word of the finish")


@pytest.mark.thorough
def test_second_training_in_a_script_does_not_resume_the_first(run):
    job = run(times=2).finish(1)

    assert len(job.told("result")) == 1
    assert "a folder of its own" in job.log


def test_resume_with_other_batches_is_refused_and_loses_nothing(run, home):
    run(kill_after=1).finish(-signal.SIGKILL)
    before = checkpoints(home / "ckpt")

    assert "an epoch had 5 batches" in run(batch_size=2).finish(1).log
    assert "rank(s)" in run(ranks=2).finish(1).log
    assert checkpoints(home / "ckpt") == before


def test_folder_of_another_program_is_refused(run, home):
    with moorage.Checkpointer(home / "ckpt", comm="self") as ckpt:
        ckpt.save(1, {"u": np.zeros(3)})

    assert "CheckpointError" in run().finish(1).log
    assert list(moorage.load(home / "ckpt")) == ["u"]


def test_sharded_training_is_refused(run):
    assert "MoorageCallback does not support" in run(sharded=True).finish(1).log


@pytest.mark.one_release
def test_preempted_job_is_requeued_once_and_ends_with_the_unbroken_result(
    run, program, start_cluster
):
    cluster = start_cluster(1)
    line = sbatch_line(program, pause_at=3, folder=None, arguments={"enable_jit_checkpoint": True})
    # Lightning takes a job with a task count for one that it must requeue.
    job = cluster.sbatch(f"srun env {line}", "-n1", "--exclusive", "--ckpt-dir=ckpt")
    unbroken = run(moorage=False).finish()
    job.wait_log("@paused", timeout_s=120).wait_askable()
    urgent = cluster.urgent("--exclusive")
    wait_for(lambda: list(cluster.sandbox.folder.rglob("notice.json")), "the notice")
    job.touch("go")
    urgent.wait("COMPLETED")
    job.wait("COMPLETED", 120)

    assert (job.restarts, cluster.requeues_of(job)) == (1, 1)
    assert "it saved a checkpoint and lost no work" in job.log
    assert told(job.log, "step") == unbroken.told("step")
    assert told(job.log, "result") == unbroken.told("result")


@pytest.mark.parametrize("extra", ["lightning", "huggingface"])
def test_missing_extra_gives_its_install_line(extra):
    hidden = ["torch", "lightning", "pytorch_lightning", "transformers"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import moorage.{extra}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)

    assert f'pip install "moorage[{extra}]"' in done.stderr
