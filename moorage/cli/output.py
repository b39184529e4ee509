"""The options that commands share, and how they print: JSON for programs, tables for people."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The site's moorage.toml, if not $MOORAGE_CONFIG or /etc/moorage/moorage.toml.",
    ),
]

# Output for a pipe is not wrapped to a terminal that it does not have.
_PIPE_COLUMNS = 200


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are shown as they are, never read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    print(title)
    Console(width=None if sys.stdout.isatty() else _PIPE_COLUMNS).print(table)
