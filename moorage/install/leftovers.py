"""What running Moorage, rather than installing it, leaves on a host."""

import fcntl
import glob
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from moorage import config
from moorage.config import Config
from moorage.errors import MoorageError
from moorage.install import layout
from moorage.install.plan import Plan, Step
from moorage.install.tree import Tree


def refuse_while_running(tree: Tree, roles: Collection[layout.Role]) -> None:
    """A daemon whose unit is gone would go on evicting jobs."""
    site = _site(tree)
    daemons = (
        ("controller", layout.PLANNER_UNIT, site.planner.state_dir),
        ("node", layout.NODE_UNIT, site.node.run_dir),
    )
    running = [
        unit.stem
        for role, unit, folder in daemons
        if role in roles and any(map(_is_held, _locks(tree, folder)))
    ]
    if running:
        raise MoorageError(
            f"a daemon is still running; first run `systemctl disable --now {' '.join(running)}`"
        )


def unlink_units(tree: Tree, plan: Plan) -> None:
    """What `systemctl enable` made would dangle."""
    for unit in (layout.PLANNER_UNIT, layout.NODE_UNIT):
        link = layout.UNIT_DIR / "multi-user.target.wants" / unit.name
        if tree.entry(link).is_symlink() and plan.content(unit) is None:
            plan.steps.insert(0, Step("remove", link))


def purge(tree: Tree, plan: Plan) -> None:
    if os.path.lexists(tree.entry(layout.CONFIG)) and not plan.changes(layout.CONFIG):
        plan.steps[:] = [step for step in plan.steps if step.path != layout.CONFIG]
        plan.add(Step("remove", layout.CONFIG))
    plan.record.folders.append(str(layout.CONFIG_DIR))
    # A folder that the site chose may hold more than Moorage's files.
    for usual, chosen in zip(_folders(Config()), _folders(_site(tree)), strict=True):
        if os.path.lexists(tree.entry(Path(usual))):
            plan.add(Step("purge", Path(usual)))
        if not Path(chosen).is_relative_to(usual):
            plan.todo.append(f"Delete Moorage's files in {chosen}, a folder of the site's choice.")


def _folders(site: Config) -> tuple[str, ...]:
    return site.planner.state_dir, site.node.run_dir, site.containers.cache_dir


def _site(tree: Tree) -> Config:
    """A broken moorage.toml must not stand in the way of an uninstall."""
    try:
        return config.load(tree.real(layout.CONFIG))
    except MoorageError:
        return Config()


def _locks(tree: Tree, folder: str) -> Iterator[str]:
    return glob.iglob(glob.escape(str(tree.real(Path("/", folder, "lock")))).replace("%n", "*"))


def _is_held(lock: str) -> bool:
    try:
        fd = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False
