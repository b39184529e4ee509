"""Routes to the subcommands, and turns errors into `moorage: message` and an exit status."""

import sys

import typer

from moorage.cli.plan import plan
from moorage.errors import BadInputError, MoorageError

app = typer.Typer(
    help="Start urgent Slurm jobs on time without throwing batch work away.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(plan)


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="moorage")
    except MoorageError as error:
        print(f"moorage: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInputError) else 1)
