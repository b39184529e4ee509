from dataclasses import replace

import pytest

from moorage.policies.cluster import Job, Request
from moorage.policies.rights import (
    UrgentRule,
    VictimRule,
    rightly_urgent,
    why_not_urgent,
    why_protected,
)

RUNNING = Job("1", user="ana", account="beam", qos="low", partitions=("batch",), started_at=0)
URGENT = replace(RUNNING, request=Request(urgent_s=60))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"state": "SUSPENDED"}, "it is suspended"),
        ({"partitions": ("batch", "gpu")}, "partition is not preemptible"),
        ({"qos": "high"}, "QOS is not preemptible"),
        ({"reservation": "class"}, "in a reservation"),
        ({"requeueable": False}, "cannot be requeued"),
        ({"started_at": 701}, "less than 5 min"),
    ],
)
def test_each_protection_holds_alone(change, reason):
    rule = VictimRule(partitions=("batch",), qos=("low",), min_run_s=300)

    assert why_protected(RUNNING, 0, rule, now=1000) is None
    assert reason in why_protected(replace(RUNNING, **change), 0, rule, now=1000)


def test_by_default_nobody_is_a_victim_and_nobody_is_urgent():
    assert why_protected(RUNNING, 0, VictimRule(), now=1e9)
    assert why_not_urgent(URGENT, 1, 0, [])


@pytest.mark.parametrize("key", ["users", "accounts", "qos", "partitions"])
def test_rule_must_match_on_every_list(key):
    rule = UrgentRule(4, ("ana",), ("beam",), ("low",), ("batch",))

    assert why_not_urgent(URGENT, 4, 0, [rule]) is None
    assert why_not_urgent(URGENT, 4, 0, [replace(rule, **{key: ("other",)})])


def test_wide_rule_with_a_long_notice_does_not_widen_a_quick_one():
    rules = [UrgentRule(2), UrgentRule(100, min_deadline_s=600)]

    assert "the site allows 2" in why_not_urgent(URGENT, 50, 0, rules)
    assert why_not_urgent(replace(URGENT, request=Request(600)), 50, 0, rules) is None


def test_only_the_oldest_urgent_jobs_within_the_limit_are_shielded():
    jobs = [
        replace(URGENT, id=name, started_at=started_at, parts={0: tuple(nodes)})
        for name, started_at, nodes in [
            ("new", 4, "f"),
            ("old", 1, "ab"),
            ("wide", 2, "cd"),
            ("fits", 3, "e"),
        ]
    ]

    assert rightly_urgent([*jobs, RUNNING], [UrgentRule(3)]) == {"old", "fits"}
