"""Routes to the subcommands, and turns errors into `moorage: message` and an exit status."""

import importlib
import io
import signal
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from moorage.cli import launch
from moorage.errors import BadInputError, MoorageError

if TYPE_CHECKING:
    import typer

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
    "llm": "llm",
    "lidar": "lidar",
}


def application(commands: Collection[str] = _MODULES) -> "typer.Typer":
    import typer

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


def _route(words: list[str]) -> None:
    if words in (["daemon", "planner"], ["daemon", "node"]):
        launch.without_options(words[1])
        return
    # Loading is most of a command's time, so only its own module is loaded.
    with launch.loading():
        app = application(_MODULES.keys() & words[:1] or _MODULES)
    app(prog_name="moorage")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _route(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except MoorageError as error:
        print(f"moorage: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInputError) else 1)
