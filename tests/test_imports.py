import os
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


@pytest.mark.parametrize("daemon", ["planner", "node"])
def test_daemon_without_options_loads_no_parser_and_fails_as_any_command(daemon, tmp_path):
    argv = [sys.executable, "-X", "importtime", "-m", "moorage", "daemon", daemon]
    absent = tmp_path / "absent.toml"
    environment = os.environ | {"MOORAGE_CONFIG": str(absent)}
    done = subprocess.run(argv, env=environment, capture_output=True, text=True, check=False)

    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith(f"moorage: {absent}: no such file")
    assert "typer" not in done.stderr.split()
