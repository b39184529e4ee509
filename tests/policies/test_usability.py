import pytest

from moorage.policies.cluster import Demand, Machine, Node, Partition, Reservation, Resources
from moorage.policies.usability import fits_beside_others, satisfies, usable_nodes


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


@pytest.mark.parametrize(
    ("starts_at", "ends_at", "usable"),
    [(0, 99, True), (0, 150, False), (159, 999, False), (160, 999, True)],
)
def test_reservation_bars_a_node_only_if_the_job_would_run_into_it(starts_at, ends_at, usable):
    partition = Partition("p", (Node("n"),))
    machine = Machine({}, (Reservation("r", frozenset("n"), starts_at, ends_at),))

    nodes = usable_nodes(Demand(1, ("p",), time_limit_s=60), partition, machine, now=100)
    assert bool(nodes) is usable


def test_node_must_have_the_cpus_memory_and_gpus():
    enough = Resources(8, 1000, gres={"gpu": 2, "gpu:a100": 2})
    nodes = (
        Node("enough", total=enough),
        Node("down", up=False, total=enough),
        Node("cpus", total=Resources(4, 1000, gres=enough.gres)),
        Node("memory", total=Resources(8, 999, gres=enough.gres)),
        Node("model", total=Resources(8, 1000, gres={"gpu": 2, "gpu:v100": 2})),
    )
    usable = usable_nodes(Demand(1, ("p",), enough), Partition("p", nodes), Machine({}), now=0)

    assert [node.name for node in usable] == ["enough"]


def test_job_that_names_no_memory_needs_all_of_it():
    node = Node("n", total=Resources(8, 1000), free=Resources(4, 500))

    def fits(memory_mb):
        demand = Demand(1, ("p",), Resources(2, memory_mb), exclusive=False)
        return fits_beside_others(demand, Partition("p", (node,)), node)

    assert [fits(0), fits(500), fits(501)] == [False, True, False]
