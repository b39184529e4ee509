"""What each role puts on a host."""

import json
import os
import tempfile
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from moorage import config
from moorage.config import Config
from moorage.install import hooks, layout
from moorage.install.plan import File, Wanted
from moorage.install.record import Choices, Record, digest
from moorage.install.slurm_conf import SlurmConf
from moorage.install.tree import Tree, encode
from moorage.install.units import Units
from moorage.slurm import plugins

_FIRST_CONFIG = """\
# Moorage's configuration: the same on every host. `moorage config check` checks it, and
# `systemctl reload moorage-planner` (on nodes, moorage-node) applies it.

[cluster]
enabled = true
{cluster}

[planner]
# It listens here, and nodes and commands connect here.
host = {host}

[preemption]
# "observe" evicts nobody: `moorage why` shows what "enforce" would have done.
mode = "observe"

[time_limit]
# "enforce" tells jobs that checkpoint when their time is nearly up.
mode = "observe"

[containers]
# "enforce" copies users' images to each node's own disk.
staging = "observe"

[tiers]
# "enforce" places the memory of jobs with --mem-tier, on nodes that have several tiers.
mode = "observe"

# Nobody may be urgent, and nobody is a victim, until rules such as these are added.
#
# [[urgent]]
# users = ["beamline"]
# max_nodes = 8
#
# [victims]
# partitions = ["batch"]
"""


@dataclass(frozen=True)
class Supplies:
    """What takes time to make, so that it is made once and outside the lock."""

    plugin: Mapping[str, bytes] = field(default_factory=dict)
    # Manual pages and completion scripts, by their path under the prefix.
    manual: Mapping[str, str] = field(default_factory=dict)


def _draft(host: str | None, **cluster: str | None) -> str:
    return _FIRST_CONFIG.format(
        cluster="\n".join(
            f"{key} = {json.dumps(value)}" for key, value in cluster.items() if value
        ),
        host=json.dumps(host or "localhost"),
    )


# Where there is no slurm.conf to go by.
_GUESS = _draft(None, slurm_user="slurm", slurmd_user="root")


def first_config(slurm: SlurmConf) -> str:
    if not slurm.exists:
        return _GUESS
    return _draft(
        slurm.controller,
        slurm_user=slurm.value("SlurmUser") or "root",
        slurmd_user=slurm.value("SlurmdUser") or "root",
        munge_socket=slurm.munge_socket,
    )


def _is_own_guess(tree: Tree, old: Record) -> bool:
    recorded = digest(encode(_GUESS)) in old.files.get(str(layout.CONFIG), ())
    return recorded and tree.text(layout.CONFIG) == _GUESS


def _site_config(tree: Tree, slurm: SlurmConf, redraft: bool) -> Config:
    if os.path.lexists(tree.entry(layout.CONFIG)) and not redraft:
        return config.load(tree.real(layout.CONFIG))
    return config.from_table(tomllib.loads(first_config(slurm)), str(slurm.path))


def has_plugin(choices: Choices) -> bool:
    return "node" in choices.roles or "login" in choices.roles


def made_files(choices: Choices, site: Config) -> dict[Path, File]:
    files = {}
    if "controller" in choices.roles:
        files[layout.POLICY_TABLE] = _submit_files(site)[layout.POLICY_TABLE]
    if has_plugin(choices):
        line = plugins.plugstack_line(choices.prefix / layout.PLUGIN, site)
        files[layout.PLUGSTACK] = File(encode(f"# Made from moorage.toml.\n{line}\n"))
    return files


def wanted(
    tree: Tree, old: Record, choices: Choices, slurm: SlurmConf, supplies: Supplies
) -> Wanted:
    want = Wanted()
    if not choices.roles:
        return want
    redraft = _is_own_guess(tree, old)
    site, prefix, files = _site_config(tree, slurm, redraft), Path(choices.prefix), want.files
    files[layout.CONFIG] = File(encode(first_config(slurm)), is_first_draft=not redraft)
    files |= {prefix / name: File(encode(text)) for name, text in supplies.manual.items()}
    if has_plugin(choices):
        folder = (prefix / layout.PLUGIN).parent
        files |= {folder / name: File(built, 0o755) for name, built in supplies.plugin.items()}
    files |= made_files(choices, site)

    is_controller = "controller" in choices.roles
    scripts = {slurm.script.parent, tree.target(slurm.script).parent} if is_controller else set()
    units = Units(site, slurm, choices, tree, tuple(sorted(scripts)))
    if is_controller:
        files[layout.SUBMIT_MODULE] = _submit_files(site)[layout.SUBMIT_MODULE]
        files[layout.PLANNER_UNIT] = File(encode(units.planner()))
        want.hooks.append(hooks.script_hook(slurm.script))
    if "node" in choices.roles:
        files[layout.NODE_UNIT] = File(encode(units.node()))
    if has_plugin(choices) or slurm.is_configless:
        _add_to_plugstack(tree, slurm, want)
    return want


def remaining(tree: Tree, old: Record, choices: Choices, slurm: SlurmConf) -> Wanted:
    """What an uninstall leaves as it is, for the roles that stay and for slurmctld's sake."""
    want = Wanted()
    is_controller = "controller" in choices.roles
    plugin_folder = (choices.prefix / layout.PLUGIN).parent
    for path in map(Path, (*old.files, *old.lines)):
        if path in (layout.SUBMIT_MODULE, layout.POLICY_TABLE, layout.PLANNER_UNIT, slurm.script):
            stays = is_controller
        elif path == layout.NODE_UNIT:
            stays = "node" in choices.roles
        elif path == layout.PLUGSTACK or path.parent == plugin_folder:
            stays = has_plugin(choices)
        elif path == slurm.plugstack or layout.DROP_IN_STEM in path.name:
            stays = has_plugin(choices) or (is_controller and slurm.is_configless)
        else:
            stays = bool(choices.roles)
        if stays:
            want.untouched.add(path)
    if slurm.runs_lua:
        again = "then run `moorage uninstall` again"
        want.spared[slurm.script] = (
            f"slurmctld does not start without it; take lua out of JobSubmitPlugins, {again}"
        )
        text = tree.text(slurm.script) or ""
        if hooks.script_hook(slurm.script).is_in(text) and "slurm_job_submit" not in text:
            by_hand = hooks.removed_from(text, old.lines.get(str(slurm.script), ())) == text
            reason = f"{slurm.script} has no functions without it; give it its own, {again}"
            want.spared |= {layout.SUBMIT_MODULE: reason} if by_hand else {}
    return want


def _add_to_plugstack(tree: Tree, slurm: SlurmConf, want: Wanted) -> None:
    hook = hooks.plugstack_hook(slurm.plugstack)
    # The controller serves plugstack.conf but nothing that it includes, which each host looks
    # for among its own files.
    drop_in = hooks.drop_in_path(tree, slurm.plugstack, absolute_only=slurm.is_configless)
    loaders = set(hooks.files_that_load_plugin(tree, slurm.plugstack)) - {drop_in}
    is_served = slurm.is_served and slurm.plugstack.parent == slurm.path.parent
    if loaders:
        # A second line would load the plugin twice.
        if hook.is_in(tree.text(slurm.plugstack) or ""):
            want.hooks += [] if is_served else [hook]
            return
        want.notes += [
            f"{path} already loads a Moorage plugin. To use this one, put this in that line's "
            f"place:\n{hook.line}"
            for path in sorted(loaders)
            if not hook.is_in(tree.text(path) or "")
        ]
    elif drop_in:
        want.files[drop_in] = File(encode(f"# Written by `moorage install`.\n{hook.line}\n"))
    elif is_served:
        want.notes.append(
            "This host gets plugstack.conf from the controller. There, run "
            "`moorage install --role controller --hook`, then `scontrol reconfigure`."
        )
    else:
        want.hooks.append(hook)


def _submit_files(site: Config) -> dict[Path, File]:
    with tempfile.TemporaryDirectory(prefix="moorage-") as folder:
        plugins.write_submit_module(Path(folder), site)
        paths = (layout.SUBMIT_MODULE, layout.POLICY_TABLE)
        return {path: File(Path(folder, path.name).read_bytes()) for path in paths}
