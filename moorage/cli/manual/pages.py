"""The three man pages. The .md files beside this one are links into docs/, which wheels copy."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from moorage import __version__
from moorage.cli.manual.outline import Command, Parameter
from moorage.cli.manual.roff import bold, escaped, from_markdown, italic, prose

_HERE = Path(__file__).parent
_FLAGS_SOURCE = _HERE.parents[1] / "slurm_plugins" / "spank" / "flags.c"
_PAGES = {"moorage": 1, "moorage.toml": 5, "moorage-flags": 7, "sbatch": 1, "slurm.conf": 5}
_COMMAND_ENDING = """
## Exit status

| status | meaning |
|---|---|
| `0` | Done. |
| `1` | The answer is no: infeasible, damaged or unhealthy. |
| `2` | Bad input. |

## Environment

| variable | meaning |
|---|---|
| `MOORAGE_CONFIG` | The site's configuration, if not `/etc/moorage/moorage.toml`. |
| `SLURM_CONF` | Slurm's configuration, as for Slurm's own commands. |
"""


def command_page(root: Command) -> str:
    body = [".SH SYNOPSIS", f"{bold('moorage')} {italic('COMMAND')} [{italic('ARGUMENT')}...]"]
    body += [".SH COMMANDS", prose("Each takes `--help`.")]
    for command in root.walk():
        if not command.children:
            body += _command(command)
    summary = root.help[0].lower() + root.help[1:].rstrip(".")
    return _page("moorage", summary, [*body, *from_markdown(_COMMAND_ENDING)])


def configuration_page() -> str:
    body = [".SH DESCRIPTION", *_document("configuration.md")]
    return _page("moorage.toml", "a site's settings for Moorage", body)


def flags_page() -> str:
    body = [".SH OPTIONS"]
    entry = r'\{"([\w-]+)",\s*"([^"]*)",((?:\s*"[^"]*")+),'
    for flag, value, pieces in re.findall(entry, _FLAGS_SOURCE.read_text()):
        meaning = "".join(re.findall(r'"([^"]*)"', pieces))
        body += [".TP", f"{bold('--' + flag)}={italic(value)}", prose(meaning)]
    body += [".SH DESCRIPTION", *_document("jobs.md")]
    return _page("moorage-flags", "what Moorage adds to sbatch, srun and salloc", body)


def _document(name: str) -> Iterator[str]:
    return from_markdown((_HERE / name).read_text(encoding="utf-8"))


def _page(name: str, summary: str, body: Iterable[str]) -> str:
    # It has no date, so that a second install changes nothing.
    head = f'.TH {name.upper()} {_PAGES[name]} "" "Moorage {__version__}" Moorage'
    others = ", ".join(f"{bold(page)}({part})" for page, part in _PAGES.items() if page != name)
    lines = [head, ".nh", ".ad l", ".SH NAME", f"{escaped(name)} \\- {escaped(summary)}", *body]
    return "\n".join([*lines, ".SH SEE ALSO", others, ""])


def _command(command: Command) -> Iterator[str]:
    options = [each for each in command.options if "--help" not in each.flags]
    usage = [each.value if each.required else f"[{each.value}]" for each in command.arguments]
    words = [command.name, *(["[OPTIONS]"] if options else []), *map(str, usage)]
    yield f".SS {escaped(' '.join(words))}"
    yield from from_markdown(command.help)
    for each in (*(argument for argument in command.arguments if argument.help), *options):
        yield from (".TP", _tag(each))
        yield prose(each.help + (f" [default: {each.default}]" if each.default else ""))


def _tag(parameter: Parameter) -> str:
    value = italic(parameter.value) if parameter.value else ""
    return f"{', '.join(map(bold, parameter.flags))} {value}".strip()
