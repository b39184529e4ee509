"""What is particular to Hugging Face's Trainer."""

import signal

import pytest

from tests.frameworks.runs import ON_ONE_WORKER, assert_survives_kills

pytestmark = ON_ONE_WORKER

BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
CASES = {
    "evaluation in mid-epoch, and max_steps": {"arguments": BY_STEPS | {"max_steps": 8}},
    "a scaler": {"scaler": True},
    "a sampler that draws from the global generator": {
        "arguments": {"train_sampling_strategy": "group_by_length"}
    },
    "workers": {"arguments": {"dataloader_num_workers": 1}},
    "a stream without a length": {"data": "stream", "arguments": {"max_steps": 8}},
}


@pytest.fixture
def program():
    return "huggingface_train.py"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_resume_is_bit_equal_with(run, case):
    assert_survives_kills(run, 2, **CASES[case])


def test_resume_from_checkpoint_is_where_to_start_until_the_folder_has_one(run, tmp_path):
    run(moorage=False, arguments=BY_STEPS).finish()
    base = str(tmp_path / "unbroken-0" / "out" / "checkpoint-4")

    unbroken = assert_survives_kills(run, 1, start_from=base, arguments=BY_STEPS)
    assert unbroken.told("step")[0].startswith("4 ")


def test_trainers_own_half_written_checkpoint_is_never_read(run, home):
    run(kill_after=4).finish(-signal.SIGKILL)
    (home / "out" / "checkpoint-5").mkdir()

    again = run(start_from=True).finish()
    assert again.told("step")[0].startswith("4 ")


def test_jit_checkpointing_leaves_sigterm_to_moorage(run, home):
    arguments = {"enable_jit_checkpoint": True, "log_level": "info"}
    job = run(pause_at=3, arguments=arguments).wait_until_told("paused")
    job.signal(signal.SIGTERM)
    (home / "go").touch()

    assert not job.finish(143).told("result")
    assert "JIT checkpoint after" not in job.log
    assert [path.name for path in (home / "out").iterdir()] == ["checkpoint-3"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"folder": "out"}, "is also the Trainer's output_dir"),
        ({"arguments": {"auto_find_batch_size": True}}, "set the batch size"),
    ],
)
def test_what_cannot_be_resumed_is_refused_before_the_first_step(run, options, words):
    job = run(**options).finish(1)

    assert words in job.log
    assert not job.told("step")
