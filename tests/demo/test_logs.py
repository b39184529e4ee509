"""Counting the work that a job did twice."""

import pytest

from moorage.demo import logs


def attempt(at, first, stop, step_s=1.0):
    """It starts at `at`, loads for 10 s, and does the steps from `first` up to `stop`."""
    lines = [f"{at} start", f"{at + 9} ready", f"{at + 10} begin {first}"]
    lines += [f"{at + 10 + step_s * (s - first + 1)} step {s}" for s in range(first, stop)]
    return "".join(line + "\n" for line in lines)


@pytest.mark.parametrize(
    ("spans", "repeats"),
    [
        pytest.param([(0, 9)], 0, id="unbroken"),
        pytest.param([(0, 5), (5, 9)], 0, id="resumed where it stopped"),
        pytest.param([(0, 5), (4, 9)], 1, id="resumed one step early"),
        pytest.param([(0, 5), (0, 9)], 5, id="started over"),
        pytest.param([(0, 5), (0, 3), (0, 9)], 8, id="started over twice"),
        pytest.param([(0, 5), (2, 2), (2, 9)], 3, id="stopped again before a step"),
        pytest.param([(0, 5), (0, 2)], 2, id="not yet caught up"),
    ],
)
def test_every_further_run_of_a_step_counts_once(spans, repeats):
    text = "".join(attempt(100 * n, *span) for n, span in enumerate(spans))
    assert len(logs.parse(text).repeats_s()) == repeats


def test_lost_time_is_that_of_the_steps_thrown_away_and_not_of_loading_or_redoing():
    log = logs.parse(attempt(0, 0, 3, step_s=2) + attempt(100, 0, 9, step_s=0.5))
    assert log.repeats_s() == [2, 2, 2]


def test_progress_falls_only_once_an_attempt_has_gone_back():
    text = attempt(0, 0, 5) + "100 start\n"
    assert logs.parse(text).progress == 5
    assert logs.parse(text + "101 begin 2\n").progress == 2
    assert logs.parse(text + "101 begin 2\n102 step 2\n").progress == 3


def test_line_that_is_half_written_is_not_read():
    assert logs.parse(attempt(0, 0, 12) + "23 step 1").repeats_s() == []


def test_job_that_has_not_started_has_an_empty_log(tmp_path):
    log = logs.read(tmp_path / "train.log")
    assert (log.attempts, log.progress, log.result) == ((), 0, None)
