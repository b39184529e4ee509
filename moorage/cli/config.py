"""`moorage config`: what is made from moorage.toml."""

from pathlib import Path
from typing import Annotated

import typer

from moorage import config
from moorage.cli.output import ConfigOption
from moorage.errors import BadInputError
from moorage.slurm.plugins import write_submit_module

app = typer.Typer(help="Work with the site's moorage.toml.", no_args_is_help=True)


@app.command()
def lua(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where slurmctld can read them.")],
    config_path: ConfigOption = None,
) -> None:
    """Write the submit module and its table of rights, and print the line that loads them."""
    site = config.load(config_path)
    try:
        line = write_submit_module(folder.absolute(), site)
    except OSError as error:
        raise BadInputError(f"{folder}: {error.strerror}") from None
    print("-- For job_submit.lua, after its functions and before a final `return`:")
    print(line)
