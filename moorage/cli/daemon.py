"""`moorage daemon planner|node`: run a daemon in the foreground."""

from typing import Annotated

import typer

from moorage.cli import launch
from moorage.cli.output import ConfigOption

app = typer.Typer(help="Run a daemon in the foreground.", no_args_is_help=True)


@app.command()
def planner(config_path: ConfigOption = None) -> None:
    """The planner: one a cluster, as SlurmUser. SIGHUP reloads its configuration."""
    launch.planner(config_path)


@app.command()
def node(
    config_path: ConfigOption = None,
    name: Annotated[
        str | None,
        typer.Option(
            envvar=launch.NODE_VARIABLE,
            help="The node's name in Slurm, if not the host's short name.",
        ),
    ] = None,
) -> None:
    """The node daemon: one a node, as SlurmdUser. SIGHUP reloads its configuration."""
    launch.node(config_path, name)
