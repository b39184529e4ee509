import pytest

from moorage.policies.cluster import Demand, Machine, Node, Partition, Reservation, Resources
from moorage.policies.usability import constraints, latest_starts, satisfies, usable_nodes


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("", True),
        ("a&b", True),
        ("a,c", False),
        ("c|b", True),
        ("a|b&c", False),
        ("a|(b&c)", True),
        ("(c|a)&(d|b)", True),
    ],
)
def test_constraints_are_read_from_the_left(constraint, expected):
    assert satisfies(frozenset("ab"), constraint) is expected


def test_brackets_give_a_constraint_for_each_feature():
    assert constraints("x&[a|(b|c)]") == ["x&(a)", "x&((b|c))"]


@pytest.mark.parametrize(
    ("starts_at", "ends_at", "latest"), [(0, 99, {}), (0, 150, {"n": -60}), (160, 999, {"n": 100})]
)
def test_job_must_start_in_time_to_end_before_a_reservation(starts_at, ends_at, latest):
    machine = Machine({}, (Reservation("r", frozenset("n"), starts_at, ends_at),))
    demand = Demand(1, ("p",), time_limit_s=60)

    assert latest_starts(demand, Partition("p", (Node("n"),)), machine, now=100) == latest


def test_node_must_be_up_and_have_the_disk_and_sockets():
    enough = Resources(disk_mb=10, layout=(2, 4, 1))
    nodes = (
        Node("enough", total=enough),
        Node("down", up=False, total=enough),
        Node("disk", total=Resources(disk_mb=9, layout=(2, 4, 1))),
        Node("sockets", total=Resources(disk_mb=10, layout=(1, 8, 1))),
    )
    usable = usable_nodes(Demand(1, ("p",), enough), Partition("p", nodes))

    assert [node.name for node in usable] == ["enough"]
