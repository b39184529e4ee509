"""`moorage config`: checks moorage.toml, and makes what follows from it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from moorage import config
from moorage.cli.output import ConfigOption, JsonFlag, print_json
from moorage.doctor.settings import doubts
from moorage.errors import BadInputError
from moorage.slurm.plugins import write_submit_module
from moorage.toml.faults import Fault, FaultsError, dotted
from moorage.units import format_count

app = typer.Typer(help="Work with the site's moorage.toml.", no_args_is_help=True)


@app.command()
def check(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="The file, if not the site's own.")
    ] = None,
    config_path: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Name every fault in a moorage.toml, without Slurm. Exits 2 if there is one."""
    if file and config_path:
        raise BadInputError("give either FILE or --config")
    path = config.path_in_use(file or config_path)
    faults, warnings = [], []
    try:
        document = config.read_document(path)
        for doubt in doubts(config.from_document(document, str(path))):
            message = f"{doubt.text}; {doubt.fix}"
            warnings.append(Fault(document.line_of(doubt.key), dotted(doubt.key), message))
    except FaultsError as error:
        faults = error.faults
    except BadInputError as error:
        if not as_json:
            raise
        faults = [Fault(None, None, str(error).removeprefix(f"{path}: "))]
    if as_json:
        print_json({"file": str(path), "valid": not faults, "faults": faults, "warnings": warnings})
    else:
        for fault in faults:
            print(fault.shown(str(path)), file=sys.stderr)
        for warning in warnings:
            print(f"warning: {warning.shown(str(path))}")
        if not faults:
            counted = f", with {format_count(len(warnings), 'warning')}" if warnings else ""
            print(f"{path} is valid{counted}.")
    if faults:
        raise typer.Exit(2)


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
