"""`moorage sandbox up|exec|down`: a private real Slurm with Moorage installed."""

import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from moorage import config
from moorage.cli.output import JsonFlag, print_json
from moorage.errors import BadInputError, MoorageError
from moorage.units import format_count

app = typer.Typer(help="A private real Slurm with Moorage installed.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The sandbox's folder.")]


@app.command()
def up(
    folder: Folder,
    nodes: Annotated[int, typer.Option(help="How many nodes.")] = 4,
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="Site policy to lay over the sandbox's own."),
    ] = None,
    image: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Run Moorage's daemons in this runtime image."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a cluster on loopback. You may be urgent in it, and every job is preemptible."""
    from moorage.sandbox.cluster import Sandbox

    site = config.read_table(config_path) if config_path else {}
    sandbox = Sandbox.up(folder, nodes, site=site, runtime_image=image)
    if as_json:
        print_json({"directory": str(sandbox.folder), "nodes": sandbox.layout.nodes})
    else:
        quoted = shlex.quote(str(folder))
        print(
            f"Up, with {format_count(nodes, 'node')}. Try: moorage sandbox exec {quoted} -- sinfo"
        )
        print(f"When done: moorage sandbox down {quoted}")


@app.command("exec", context_settings={"ignore_unknown_options": True})
def execute(
    folder: Folder, command: Annotated[list[str], typer.Argument(metavar="-- CMD...")]
) -> None:
    """Run a command whose sbatch, squeue and moorage talk to the sandbox."""
    from moorage.sandbox.cluster import Sandbox

    sandbox = Sandbox(folder)
    if not sandbox.is_up:
        raise MoorageError(f"{folder}: the sandbox is down; `moorage sandbox up` starts it")
    sys.stdout.flush()
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, sandbox.environment())
    except OSError as error:
        raise BadInputError(f"{command[0]}: {error.strerror}") from None


@app.command()
def down(folder: Folder) -> None:
    """Cancel the sandbox's jobs and end all its processes. Its logs stay."""
    from moorage.sandbox.cluster import Sandbox

    Sandbox(folder).down()
