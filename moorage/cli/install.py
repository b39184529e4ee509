"""`moorage install` and `uninstall`: put Moorage on a host, and take it off again."""

import functools
import os
import re
import textwrap
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json
from moorage.errors import BadInputError
from moorage.install import layout
from moorage.units import printable

if TYPE_CHECKING:
    from moorage.install.plan import Plan
    from moorage.install.tree import Tree


class Role(StrEnum):
    controller = "controller"
    node = "node"
    login = "login"


Destdir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Work on the system under DIR, such as a node image."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change; change nothing.")]


def install(
    role: Annotated[
        list[Role] | None,
        typer.Option(help="A part for this host; repeat it for several. Earlier ones stay."),
    ] = None,
    hook: Annotated[
        bool,
        typer.Option(
            "--hook", help="Add Moorage's one line to the site's job_submit.lua and plugstack.conf."
        ),
    ] = False,
    image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run the daemons in this runtime image.")
    ] = None,
    native: Annotated[
        bool, typer.Option("--native", help="Go back from --image to this Python.")
    ] = False,
    prefix: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the plugin and the manual, if not /usr/local."),
    ] = None,
    slurm_conf: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The site's, if not $SLURM_CONF or in /etc/slurm."),
    ] = None,
    refresh: Annotated[
        bool,
        typer.Option("--refresh", help="Only remake what follows moorage.toml, as a reload does."),
    ] = False,
    destdir: Destdir = None,
    dry_run: DryRun = False,
    json: JsonFlag = False,
) -> None:
    """Put the plugins, the units and a first moorage.toml in place, or bring them up to date."""
    from moorage.install import commands

    paths = {"image": image, "prefix": prefix, "slurm_conf": slurm_conf}
    changes: dict[str, str | None] = {
        name: _on_host(name, path, destdir) for name, path in paths.items() if path
    }
    if image and native:
        raise BadInputError("give either --image or --native")
    if native:
        changes["image"] = None
    if refresh and (role or hook or changes):
        raise BadInputError("--refresh changes no choice; run `moorage install` without it")
    if refresh:
        plan = commands.refresh(_tree(destdir), dry_run=dry_run)
    else:
        tree = _tree(destdir, create=bool(role) and not dry_run, may_be_missing=dry_run)
        manual = functools.cache(_manual_unless_packaged)
        plan = commands.install(tree, _roles(role), changes, manual, hook=hook, dry_run=dry_run)
    _report(plan, dry_run, json)


def uninstall(
    role: Annotated[
        list[Role] | None, typer.Option(help="Take off only this part; repeat it for several.")
    ] = None,
    purge: Annotated[
        bool,
        typer.Option("--purge", help="Also delete moorage.toml, the state and the image cache."),
    ] = False,
    destdir: Destdir = None,
    dry_run: DryRun = False,
    json: JsonFlag = False,
) -> None:
    """Undo `moorage install`, keeping what has been edited since."""
    from moorage.install import commands

    plan = commands.uninstall(_tree(destdir), _roles(role), purge=purge, dry_run=dry_run)
    _report(plan, dry_run, json)


def manual_files() -> dict[str, str]:
    """The man pages and the completion scripts, by path under a prefix."""
    from moorage.cli import manual

    return {
        f"share/{name}": text for name, text in (manual.man_pages() | manual.completions()).items()
    }


def _manual_unless_packaged() -> dict[str, str]:
    from moorage.install import plugin

    return {} if plugin.CARRIED.exists() else manual_files()


def _roles(roles: list[Role] | None) -> list[layout.Role]:
    return [role.value for role in roles or ()]


def _tree(destdir: Path | None, *, create: bool = False, may_be_missing: bool = False) -> "Tree":
    from moorage.install.tree import Tree

    if destdir is None:
        return Tree()
    if not destdir.is_dir() and (destdir.exists() or not (create or may_be_missing)):
        raise BadInputError(f"--destdir {printable(str(destdir))}: not a folder")
    return Tree(destdir.resolve())


def _on_host(name: str, path: Path, destdir: Path | None) -> str:
    flag = f"--{name.replace('_', '-')} {printable(str(path))}"
    if destdir and not path.is_absolute():
        raise BadInputError(f"{flag}: with --destdir, give the path as the host will see it")
    absolute = os.path.abspath(path)
    if name == "prefix" and re.search(r"[\s#]", absolute):
        raise BadInputError(f"{flag}: plugstack.conf cannot hold a path with a space or a #")
    if not absolute.isprintable():
        raise BadInputError(f"{flag}: a unit cannot hold that path")
    return absolute


def _report(plan: "Plan", dry_run: bool, json: bool) -> None:
    changed = any(step.action != "keep" for step in plan.steps)
    if json:
        files = [
            {"path": str(step.path), "action": step.action, "reason": step.reason or None}
            for step in plan.steps
        ]
        roles = plan.record.choices.roles
        print_json(
            {
                "roles": roles,
                "dry_run": dry_run,
                "changed": changed,
                "files": files,
                "todo": plan.todo,
            }
        )
        return
    for step in plan.steps:
        print(f"{step.action:<7}{step.path}{f' ({step.reason})' if step.reason else ''}")
    if not changed:
        print("Nothing to change.")
    elif dry_run:
        print("A dry run: nothing was changed.")
    if plan.todo:
        print("\nLeft for you:")
    for item in plan.todo:
        prose, _, verbatim = item.partition("\n")
        print(f"- {prose}")
        if verbatim:
            print(textwrap.indent(verbatim, "    "))
