"""`moorage image build`: an Apptainer image for the daemons, or for jobs."""

import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moorage.cli.output import JsonFlag, print_json
from moorage.units import format_size

app = typer.Typer(help="Apptainer images for the daemons and for jobs.", no_args_is_help=True)

Kind = StrEnum("Kind", "runtime workload search lidar base")
Compression = StrEnum("Compression", "gzip zstd lz4")


@app.command()
def build(
    kind: Annotated[
        Kind,
        typer.Argument(
            help="runtime: the daemons and this command. workload: PyTorch, mpi4py and the "
            "library. search, lidar: those commands, with all that they need. base: a bare system "
            "to build them on."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="If not moorage-KIND.sif."),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(
            help="What to build on, if not docker://debian:12-slim: another such name, a SIF, a "
            "folder, a tarball, or `system` for one made from this system's apt sources."
        ),
    ] = None,
    package: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE.deb", help="Also install this with apt. May be repeated."),
    ] = None,
    pip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REQUIREMENT|FILE",
            help="Also install this with pip; FILE is a wheel or a .txt list. May be repeated.",
        ),
    ] = None,
    compress: Annotated[
        Compression, typer.Option(help="Every kernel mounts gzip. lz4 is the quickest.")
    ] = Compression.gzip,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the build's output.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build an image that holds this very Moorage, as root or as an ordinary user."""
    from moorage.images.build import Recipe, build

    # So that the build is stopped, and its gigabytes of scratch are deleted.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    recipe = Recipe(kind.value, base, package or (), pip or (), compress.value)
    output = output or Path(f"moorage-{kind}.sif")
    image = build(recipe, output, replace=force, verbose=verbose, tell=_say)
    for warning in image.warnings:
        _say(f"warning: {warning}")
    if as_json:
        print_json(image)
        return
    print(f"{output}: {format_size(image.size_bytes)}, built in {image.seconds:.0f} s")
    for name, value in {**image.contents, "sha256": image.sha256}.items():
        print(f"  {name:12} {value}")


def _say(text: str) -> None:
    print(f"moorage: {text}", file=sys.stderr, flush=True)
