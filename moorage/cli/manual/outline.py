"""The command line as plain values, so that pages and scripts need not know Typer."""

import enum
import inspect
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import typer

Completes = Literal["files", "folders", "nothing"]


@dataclass(frozen=True)
class Parameter:
    # Empty for an argument.
    flags: tuple[str, ...]
    # None for a flag that takes no value.
    value: str | None
    help: str
    required: bool = False
    repeats: bool = False
    choices: tuple[str, ...] = ()
    completes: Completes = "nothing"
    default: str | None = None


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    help: str
    options: tuple[Parameter, ...]
    arguments: tuple[Parameter, ...]
    children: tuple["Command", ...]

    @property
    def name(self) -> str:
        return " ".join(self.words)

    def walk(self) -> Iterator["Command"]:
        yield self
        for child in self.children:
            yield from child.walk()


_HELP = Parameter(("--help",), None, "Show the help.")


def outline(app: typer.Typer) -> Command:
    return _command(typer.main.get_command(app), ("moorage",))


def first_sentence(text: str) -> str:
    return " ".join(text.partition("\n\n")[0].split()).partition(". ")[0].rstrip(".")


def _command(command: Any, words: tuple[str, ...]) -> Command:
    hints = typing.get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    shown = [_parameter(each, hints[each.name]) for each in command.params if not each.hidden]
    children = getattr(command, "commands", {}).items()
    return Command(
        words,
        inspect.cleandoc(command.help or ""),
        (*(each for each in shown if each.flags), _HELP),
        tuple(each for each in shown if not each.flags),
        tuple(_command(child, (*words, name)) for name, child in children if not child.hidden),
    )


def _parameter(parameter: Any, hint: object) -> Parameter:
    is_option = parameter.param_type_name == "option"
    flags = (*parameter.opts, *parameter.secondary_opts) if is_option else ()
    if is_option and parameter.is_flag:
        return Parameter(flags, None, parameter.help or "")
    leaves = list(_leaves(hint))
    choices = tuple(leaf for leaf in leaves if isinstance(leaf, str))
    value = parameter.metavar or "|".join(choices) or ("N" if int in leaves else parameter.name)
    value = value.strip("[]") if choices or parameter.metavar else value.upper()
    completes: Completes = "nothing"
    if value == "DIR":
        completes = "folders"
    elif Path in leaves or value == "FILE" or "CMD" in value:
        completes = "files"
    return Parameter(
        flags,
        value,
        parameter.help or "",
        parameter.required,
        parameter.multiple or parameter.nargs == -1,
        choices,
        completes,
        str(parameter.default) if isinstance(parameter.default, str | int | float) else None,
    )


def _leaves(hint: object) -> Iterator[object]:
    """The types in an annotation, and the values that it names."""
    if isinstance(hint, enum.EnumType):
        yield from map(str, (each.value for each in hint.__members__.values()))  # type: ignore[var-annotated]
    elif parts := typing.get_args(hint):
        for part in parts:
            yield from _leaves(part)
    else:
        yield hint
