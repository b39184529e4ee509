"""The man pages and the completion scripts, made from the command line and the manual's text."""

from enum import StrEnum
from typing import Annotated

import typer

from moorage.cli.manual import pages, shells
from moorage.cli.manual.outline import Command, outline


class Shell(StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"


_SCRIPTS = {
    Shell.bash: ("bash-completion/completions/moorage", shells.bash),
    Shell.zsh: ("zsh/site-functions/_moorage", shells.zsh),
    Shell.fish: ("fish/vendor_completions.d/moorage.fish", shells.fish),
}


def man_pages() -> dict[str, str]:
    """By path under a prefix's share/."""
    return {
        "man/man1/moorage.1": pages.command_page(_root()),
        "man/man5/moorage.toml.5": pages.configuration_page(),
        "man/man7/moorage-flags.7": pages.flags_page(),
    }


def completions() -> dict[str, str]:
    """By path under a prefix's share/."""
    root = _root()
    return {path: script(root) for path, script in _SCRIPTS.values()}


def completion(
    shell: Annotated[Shell, typer.Argument(help="The shell that will read it.")],
) -> None:
    """Print a shell's completion script.

    For bash or zsh, put eval "$(moorage completion SHELL)" in its start-up file; for fish, put
    moorage completion fish | source there.
    """
    _, script = _SCRIPTS[shell]
    print(script(_root()), end="")


def _root() -> Command:
    # Here, since main imports this module.
    from moorage.cli.main import application

    return outline(application())
