"""Install, refresh and uninstall. Each makes a plan, records it, and only then carries it out."""

import functools
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import get_args

import msgspec

from moorage import config
from moorage.errors import BadInputError, MoorageError
from moorage.install import (
    advice,
    contents,
    hooks,
    layout,
    leftovers,
    plugin,
    programs,
    record,
    slurm_conf,
)
from moorage.install.contents import Supplies
from moorage.install.plan import Plan, Step
from moorage.install.record import Choices, Record
from moorage.install.slurm_conf import SlurmConf
from moorage.install.tree import Tree
from moorage.install.units import Units, gpu_right_missing_from


def install(
    tree: Tree,
    roles: Collection[layout.Role],
    changes: Mapping[str, str | None],
    manual: Callable[[], Mapping[str, str]],
    *,
    hook: bool = False,
    dry_run: bool = False,
) -> Plan:
    """`roles` are added to the host's, and `changes` are made to its other `Choices`."""
    plugin_files = functools.cache(plugin.files)

    def plan(old: Record) -> Plan:
        choices = msgspec.structs.replace(
            old.choices,
            roles=_in_order({*old.choices.roles, *roles}),
            scontrol=programs.find(("scontrol",), old.choices.scontrol),
            runtime=programs.find(("apptainer", "singularity"), old.choices.runtime),
            **changes,
        )
        if not choices.roles:
            raise BadInputError("name this host's part with --role controller, node or login")
        slurm = slurm_conf.read(tree, choices.slurm_conf or slurm_conf.named_by_environment(tree))
        if choices.slurm_conf and not slurm.exists:
            raise BadInputError(
                f"{tree.real(slurm.path)}: not a slurm.conf; name the site's with --slurm-conf"
            )
        if slurm.is_served and "controller" in choices.roles:
            raise BadInputError("a controller needs its own slurm.conf; name it with --slurm-conf")
        if slurm.exists and not slurm.is_served:
            # A reload or a package's upgrade has no SLURM_CONF.
            choices = msgspec.structs.replace(choices, slurm_conf=str(slurm.path))
        supplies = Supplies(
            plugin_files(choices.scontrol) if contents.has_plugin(choices) else {}, manual()
        )
        made = Plan(tree, old, choices)
        made.reach(contents.wanted(tree, old, choices, slurm, supplies), may_edit=hook)
        _wake_slurmctld(tree, made, slurm)
        made.todo += advice.after_install(tree, made, slurm)
        return made

    return _run(tree, plan, dry_run)


def refresh(tree: Tree, *, dry_run: bool = False) -> Plan:
    """Remakes only what follows moorage.toml. It needs no compiler, and edits no site's file."""

    def plan(old: Record) -> Plan:
        if not old.choices.roles:
            raise BadInputError("Moorage is not installed here; run `moorage install --role ROLE`")
        slurm = slurm_conf.read(tree, old.choices.slurm_conf)
        made = Plan(tree, old, old.choices)
        made.record.files, made.record.lines = dict(old.files), dict(old.lines)
        site = config.load(tree.real(layout.CONFIG))
        _refuse_if_units_are_stale(tree, old, Units(site, slurm, old.choices, tree))
        for path, file in contents.made_files(old.choices, site).items():
            made.put(path, file)
        _wake_slurmctld(tree, made, slurm)
        return made

    # With nothing to change it takes no lock, so that it works on a read-only system.
    foreseen = _run(tree, plan, dry_run=True)
    return _run(tree, plan, dry_run) if foreseen.steps else foreseen


def uninstall(
    tree: Tree, roles: Collection[layout.Role] = (), *, purge: bool = False, dry_run: bool = False
) -> Plan:
    """Takes off `roles`, or with none, everything."""

    def plan(old: Record) -> Plan:
        left = _in_order(set(old.choices.roles) - set(roles)) if roles else ()
        if purge and left:
            raise BadInputError(f"--purge would take moorage.toml from the role {left[0]}")
        if not dry_run:
            leftovers.refuse_while_running(tree, set(get_args(layout.Role)) - set(left))
        choices = msgspec.structs.replace(old.choices, roles=left)
        slurm = slurm_conf.read(tree, choices.slurm_conf)
        made = Plan(tree, old, choices)
        wanted = contents.remaining(tree, old, choices, slurm)
        made.reach(wanted, may_edit=False)
        _after_uninstall(made, old.choices, slurm)
        leftovers.unlink_units(tree, made)
        if purge:
            leftovers.purge(tree, made)
        return made

    return _run(tree, plan, dry_run)


def _refuse_if_units_are_stale(tree: Tree, old: Record, units: Units) -> None:
    """Jobs would count on the node daemon for what its unit does not let it do."""
    fix = "run `moorage install`, and restart the daemon"
    for daemon, path in (("planner", layout.PLANNER_UNIT), ("node", layout.NODE_UNIT)):
        if record.digest(tree.read(path) or b"") not in old.files.get(str(path), ()):
            continue
        unit = tree.text(path) or ""
        if folder := units.folder_missing_from(unit, daemon):
            raise MoorageError(
                f"{layout.CONFIG} names {folder}, which {path.name} does not know; {fix}"
            )
        if daemon == "node" and (right := gpu_right_missing_from(unit, units.site)):
            raise MoorageError(
                f"{layout.CONFIG} shares GPUs, but {path.name} does not allow {right}; {fix}"
            )


def _in_order(roles: Collection[layout.Role]) -> tuple[layout.Role, ...]:
    return tuple(role for role in get_args(layout.Role) if role in roles)


def _wake_slurmctld(tree: Tree, plan: Plan, slurm: SlurmConf) -> None:
    """It reads the module and the table again only when job_submit.lua looks new."""
    script, loaded = slurm.script, (layout.SUBMIT_MODULE, layout.POLICY_TABLE)
    if "controller" not in plan.record.choices.roles or plan.changes(script):
        return
    if not hooks.script_hook(script).is_in(plan.text(script) or ""):
        return
    # By their times too, for a run that was killed just before this step.
    if any(
        plan.changes(path) or _mtime_ns(tree, path) > _mtime_ns(tree, script) for path in loaded
    ):
        plan.add(Step("touch", script))


def _mtime_ns(tree: Tree, path: Path) -> int:
    return tree.real(path).stat().st_mtime_ns if tree.real(path).exists() else 0


def _after_uninstall(plan: Plan, was: Choices, slurm: SlurmConf) -> None:
    now = plan.record.choices
    script = hooks.script_hook(slurm.script)
    if "controller" in set(was.roles) - set(now.roles) and script.is_in(
        plan.text(script.path) or ""
    ):
        plan.add(Step("touch", script.path))
        plan.todo.append(f"Take the line that names {script.sign} out of {script.path}.")
    stack = hooks.plugstack_hook(slurm.plugstack)
    if was.roles and not now.roles and stack.is_in(plan.text(stack.path) or ""):
        plan.todo.append(f"Take `{stack.line}` out of the site's plugstack.conf; it does no harm.")
    if slurm.is_configless and plan.changes(slurm.plugstack):
        plan.todo.append("Send the new plugstack.conf to the nodes:\nscontrol reconfigure")


def _run(tree: Tree, make_plan: Callable[[Record], Plan], dry_run: bool) -> Plan:
    umask = os.umask(0o022)
    try:
        # Taking the lock for the first time writes, so whatever is wrong must show before.
        if dry_run or not record.has_lock(tree):
            plan = make_plan(record.load(tree))
            is_idle = not plan.steps and not plan.record.choices.roles
            if dry_run or (is_idle and not tree.real(layout.RECORD.parent).exists()):
                return plan
        with record.locked(tree) as made:
            plan = make_plan(record.load(tree))
            _carry_out(tree, plan, made)
        return plan
    except OSError as error:
        need = "run it as root" if os.geteuid() else "mend that and run it again"
        raise MoorageError(f"{error.filename or tree.root}: {error.strerror}; {need}") from None
    finally:
        os.umask(umask)


def _carry_out(tree: Tree, plan: Plan, made: list[Path]) -> None:
    new = plan.record
    for step in plan.steps:
        if step.action == "create":
            made += tree.missing_folders(step.path.parent)
    new.folders = sorted({*new.folders, *map(str, made)})
    meanwhile = plan.record_meanwhile()
    record.save(tree, meanwhile)
    for name in (*meanwhile.files, *meanwhile.lines):
        tree.remove_draft(Path(name))
    for step in plan.steps:
        _take(tree, step)
    for folder in map(Path, reversed(new.folders)):
        tree.remove_if_empty(folder)
    new.folders = [name for name in new.folders if tree.real(Path(name)).exists()]
    if new.choices.roles or new.files:
        record.save(tree, new)
    else:
        record.erase(tree, new)


def _take(tree: Tree, step: Step) -> None:
    if step.content is not None:
        tree.make_folders(step.path.parent)
        tree.write(step.path, step.content, step.mode)
    elif step.action == "touch":
        tree.touch(step.path)
    elif step.action == "purge" and not tree.entry(step.path).is_symlink():
        # rmtree follows no link. A folder that is a mount point is left empty.
        shutil.rmtree(tree.entry(step.path), ignore_errors=tree.entry(step.path).is_mount())
    elif step.action in ("remove", "purge"):
        tree.remove(step.path)
