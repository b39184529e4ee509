"""`moorage demo`: an urgent job on a private cluster, beside Slurm's own preemption."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from moorage.cli.output import JsonFlag, print_json


def demo(
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Work in this empty folder, and keep the logs."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Watch an urgent job arrive on a full private cluster, with Moorage and without."""
    from moorage.demo import story, views

    console = Console()
    view: views.View
    if as_json:
        view = views.Quiet(print_json)
    elif sys.stdout.isatty() and not console.is_dumb_terminal:
        view = views.Terminal(console)
    else:
        view = views.Lines()
    story.tell(folder, view)
