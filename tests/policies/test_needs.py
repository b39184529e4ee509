import pytest

from moorage.policies.clearing import Shortfall, clear
from moorage.policies.cluster import Demand, Machine, Node, Partition, Resources
from moorage.policies.needs import TASKS, amounts_of, needs_of

SMALL = Resources(4, 4000, layout=(1, 4, 1))
LARGE = Resources(16, 8000, gres={"gpu": 4, "gpu:a100": 4}, layout=(1, 8, 2))


def nodes_for(kinds, **asked):
    nodes = tuple(Node(str(number), total=kind) for number, kind in enumerate(kinds))
    clearing = clear(
        Demand(1, ("p",), **asked), Machine({"p": Partition("p", nodes)}), [], {}, 0, 0
    )
    return None if isinstance(clearing, Shortfall) else len(clearing.nodes)


@pytest.mark.parametrize(
    ("asked", "large", "small"),
    [
        ({"max_nodes": 4}, 1, 1),
        ({"tasks": 16}, 1, 4),
        ({"tasks": 16, "max_nodes": 2}, 1, None),
        ({"tasks": 3, "cpus_per_task": 3}, 1, 3),
        ({"tasks": 6, "max_tasks_per_node": 2}, 3, 3),
        ({"tasks": 8, "memory_per_cpu_mb": 2000}, 2, 4),
        ({"tasks": 16, "per_node": Resources(layout=(0, 0, 1))}, 2, 4),
        ({"tasks": 16, "max_tasks_per_core": 1}, 2, 4),
        ({"tasks": 4, "max_tasks_per_socket": 2}, 2, 2),
        ({"gres_in_all": {"gpu": 6}}, 2, None),
        ({"gres_in_all": {"gpu": 4}, "cpus_per_gpu": 8}, 2, None),
        ({"gres_in_all": {"gpu": 4}, "memory_per_gpu_mb": 5000}, 4, None),
        ({"tasks": 3, "gres_per_task": {"gpu": 2}}, 2, None),
        ({"per_node": Resources(gres={"gpu": 1, "gpu:v100": 1})}, None, None),
        ({"per_node": Resources(memory_mb=4001)}, 1, None),
        ({"tasks": 99, "overcommits": True}, 1, 1),
        ({"cpus_per_task": 99}, None, None),
    ],
)
def test_job_takes_the_fewest_nodes_that_hold_it(asked, large, small):
    assert (nodes_for([LARGE] * 6, **asked), nodes_for([SMALL] * 6, **asked)) == (large, small)


def test_tasks_are_spread_unevenly_over_nodes_of_different_sizes():
    assert nodes_for([SMALL, LARGE, SMALL], tasks=20, max_nodes=2) == 2
    assert nodes_for([SMALL, LARGE, SMALL], tasks=21, max_nodes=2) is None


def test_job_that_names_no_memory_needs_all_of_it():
    def fits(memory_mb):
        needs = needs_of(Demand(1, ("p",), Resources(2, memory_mb)), SMALL)
        return needs.takes(amounts_of(Resources(4, 500))) is not None

    assert [fits(0), fits(500), fits(501)] == [False, True, False]


def test_memory_is_charged_for_whole_cores():
    needs = needs_of(Demand(1, ("p",), tasks=9, memory_per_cpu_mb=1000), LARGE)

    assert needs.takes(amounts_of(Resources(16, 1999))) is None
    assert needs.takes(amounts_of(Resources(16, 3999))) == {TASKS: 2}
