import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("moorage.cli.daemon, moorage.daemons.node.daemon", {"torch", "mpi4py", "numpy"}),
        ("moorage.daemons.planner.daemon", {"torch", "mpi4py"}),
    ],
)
def test_daemons_and_the_command_line_load_nothing_heavy(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert unwanted.isdisjoint(loaded)
