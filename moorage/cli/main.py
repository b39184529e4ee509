"""Routes to the subcommands, and turns errors into `moorage: message` and an exit status."""

import io
import sys

import typer

from moorage.cli import (
    ckpt,
    config,
    daemon,
    demo,
    doctor,
    image,
    install,
    manual,
    plan,
    rehearse,
    sandbox,
    simulate,
    status,
    trace,
)
from moorage.errors import BadInputError, MoorageError

app = typer.Typer(
    help="Start urgent Slurm jobs on time without throwing batch work away.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(status.status)
app.command()(status.why)
app.command()(rehearse.rehearse)
app.command()(plan.plan)
app.command()(trace.trace)
app.command()(simulate.simulate)
app.command()(install.install)
app.command()(install.uninstall)
app.command()(doctor.doctor)
app.command()(manual.completion)
app.add_typer(ckpt.app, name="ckpt")
app.add_typer(sandbox.app, name="sandbox")
app.add_typer(daemon.app, name="daemon")
app.add_typer(config.app, name="config")
app.add_typer(image.app, name="image")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="moorage")
    except MoorageError as error:
        print(f"moorage: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInputError) else 1)
