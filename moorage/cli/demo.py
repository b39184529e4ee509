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
    containers: Annotated[
        bool,
        typer.Option(
            "--containers", help="Run the daemons and all jobs in images, built at the first run."
        ),
    ] = False,
    runtime_image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="--containers, with this for the daemons.")
    ] = None,
    workload_image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="--containers, with this for the jobs.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Watch an urgent job arrive on a full private cluster, with Moorage and without."""
    from moorage.demo import images, story, views

    console = Console()
    view: views.View
    if as_json:
        view = views.Quiet(print_json)
    elif sys.stdout.isatty() and not console.is_dumb_terminal:
        view = views.Terminal(console)
    else:
        view = views.Lines()
    in_images = containers or runtime_image or workload_image
    story.tell(folder, view, images.Wanted(runtime_image, workload_image) if in_images else None)
