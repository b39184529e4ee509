"""`moorage daemon planner|node`: run a daemon in the foreground."""

import socket
from typing import Annotated

import typer

from moorage import config
from moorage.cli.output import ConfigOption

app = typer.Typer(help="Run a daemon in the foreground.", no_args_is_help=True)


@app.command()
def planner(config_path: ConfigOption = None) -> None:
    """The planner: one a cluster, as SlurmUser. SIGHUP reloads its configuration."""
    from moorage.daemons.planner.daemon import run

    run(lambda: config.load(config_path))


@app.command()
def node(
    config_path: ConfigOption = None,
    name: Annotated[
        str | None,
        typer.Option(
            envvar="SLURMD_NODENAME", help="The node's name in Slurm, if not the host's short name."
        ),
    ] = None,
) -> None:
    """The node daemon: one a node, as SlurmdUser. SIGHUP reloads its configuration."""
    from moorage.daemons.node.daemon import run

    run(lambda: config.load(config_path), name or socket.gethostname().partition(".")[0])
