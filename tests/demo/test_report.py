"""The demo's checks on itself."""

import pytest

from moorage.demo import report
from moorage.demo.workload import DEADLINE_S


def outcome(took_s=1.0, notified=True, repeats=0, result="abc"):
    victim = report.Victim("train", "1", 1, notified, repeats, repeats / 4, result)
    return report.Outcome(took_s, (victim,), repeats, repeats / 4, 20)


def failures(moorage, slurm=None, unbroken="abc"):
    slurm = slurm or outcome(notified=False, repeats=20)
    checks = report.checks(moorage, slurm, {"train": unbroken})
    return {check.name: check.detail for check in checks if not check.passed}


def test_work_that_slurm_alone_repeats_fails_no_check():
    assert failures(outcome()) == {}


@pytest.mark.parametrize(
    ("moorage", "check", "reason"),
    [
        (outcome(took_s=DEADLINE_S + 0.25), "on_time", f"after {DEADLINE_S}.25 s"),
        (outcome(repeats=1), "nothing_repeated", "train had a notice, and still repeated 1"),
        (outcome(notified=False), "nothing_repeated", "no victim had a notice"),
        (outcome(result="abd"), "bit_equal", "under Moorage, train ended with abd"),
    ],
)
def test_broken_promise_fails_its_check_with_the_reason(moorage, check, reason):
    ((name, detail),) = failures(moorage).items()
    assert name == check
    assert reason in detail


def test_victims_of_slurm_alone_must_end_right_too():
    assert "under Slurm alone" in failures(outcome(), outcome(result="abd"))["bit_equal"]


def test_missing_results_are_not_equal_results():
    assert "bit_equal" in failures(outcome(result=None), outcome(result=None), unbroken=None)
