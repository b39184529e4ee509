import pytest

from moorage.policies.cluster import Demand, Node, Partition, Resources
from moorage.policies.shapes import shapes

SMALL = Resources(4, 4000, layout=(1, 4, 1))
LARGE = Resources(16, 8000, gres={"gpu": 4}, layout=(1, 8, 2))
PARTITION = Partition("p", (Node("small", total=SMALL), Node("large", total=LARGE)))


@pytest.mark.parametrize(
    ("asked", "nodes_and_cpus"),
    [
        ({"max_nodes": 4}, [(1, 1)]),
        ({"tasks": 16}, [(1, 16), (4, 4)]),
        ({"tasks": 16, "max_nodes": 2}, [(1, 16)]),
        ({"tasks": 3, "cpus_per_task": 3}, [(1, 9), (3, 3)]),
        ({"tasks": 6, "max_tasks_per_node": 2}, [(3, 2)]),
        ({"tasks": 8, "memory_per_cpu_mb": 2000}, [(2, 4), (4, 2)]),
        ({"tasks": 16, "per_node": Resources(layout=(0, 0, 1))}, [(2, 8), (4, 4)]),
        ({"tasks": 16, "max_tasks_per_core": 1}, [(2, 8), (4, 4)]),
        ({"tasks": 4, "max_tasks_per_socket": 2}, [(2, 2)]),
        ({"gres_in_all": {"gpu": 6}}, [(2, 1)]),
        ({"tasks": 3, "gres_per_task": {"gpu": 2}}, [(2, 2)]),
        ({"cpus_per_task": 99}, [(1, 99)]),
    ],
)
def test_job_takes_the_fewest_nodes_of_each_kind_that_hold_it(asked, nodes_and_cpus):
    found = shapes(Demand(1, ("p",), **asked), PARTITION)

    assert [(shape.nodes, shape.per_node.cpus) for shape in found] == nodes_and_cpus
