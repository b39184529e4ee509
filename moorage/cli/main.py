"""Routes to the subcommands, and turns errors into `moorage: message` and an exit status."""

import gc
import importlib
import io
import sys
from collections.abc import Collection

import typer

from moorage.errors import BadInputError, MoorageError

# Each command's module, which has a function of that name, or else a group called `app`.
_MODULES = {
    "demo": "demo",
    "status": "status",
    "why": "status",
    "rehearse": "rehearse",
    "plan": "plan",
    "trace": "trace",
    "simulate": "simulate",
    "install": "install",
    "uninstall": "install",
    "doctor": "doctor",
    "completion": "manual",
    "ckpt": "ckpt",
    "sandbox": "sandbox",
    "daemon": "daemon",
    "config": "config",
    "image": "image",
}


def application(commands: Collection[str] = _MODULES) -> typer.Typer:
    app = typer.Typer(
        help="Start urgent Slurm jobs on time without throwing batch work away.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    # It stays a group even with one command.
    app.callback()(lambda: None)
    for name in commands:
        module = importlib.import_module(f"moorage.cli.{_MODULES[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command()(getattr(module, name))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Loading is most of a command's time: only its own module, and with no garbage to look for.
    gc.disable()
    app = application(_MODULES.keys() & sys.argv[1:2] or _MODULES)
    gc.freeze()
    gc.enable()
    try:
        app(prog_name="moorage")
    except MoorageError as error:
        print(f"moorage: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInputError) else 1)
