"""What an admin must still do after an install: all that Moorage leaves to the site."""

import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from moorage.install import layout
from moorage.install.plan import Plan
from moorage.install.slurm_conf import SlurmConf
from moorage.install.tree import Tree


def after_install(tree: Tree, plan: Plan, slurm: SlurmConf) -> Iterator[str]:
    choices = plan.record.choices
    actions = {step.path: step.action for step in plan.steps}
    if actions.get(layout.CONFIG) == "create" and not slurm.controller:
        yield (
            f"No slurm.conf names the controller, so set planner.host in {layout.CONFIG}, and run "
            "`moorage install` again. If slurm.conf lies elsewhere, name it with --slurm-conf."
        )
    if "controller" in choices.roles and not slurm.runs_lua:
        # slurm.conf must be the same on every host, so no host edits its own.
        listed = ",".join([*slurm.items("JobSubmitPlugins"), "lua"])
        yield (
            f"Set this in {slurm.path} on every host, then run `scontrol reconfigure`. "
            f"It switches on all of {slurm.script}:\nJobSubmitPlugins={listed}"
        )
    if "controller" in choices.roles and not choices.image and not choices.scontrol:
        yield "The planner needs Slurm's commands. Put them on PATH, and run `moorage install`."
    if "controller" in choices.roles and actions.get(layout.CONFIG) == "create":
        yield from _about_loopback(tree, slurm.controller)
    if slurm.is_configless and plan.changes(slurm.plugstack):
        yield "Send the new plugstack.conf to the nodes:\nscontrol reconfigure"
    if choices.image and not tree.real(Path(choices.image)).exists():
        yield f"Put the runtime image at {choices.image}."
    if not choices.image and {"controller", "node"} & set(choices.roles):
        yield from _about_python(tree)
    for action, command in (("create", "enable --now"), ("update", "try-restart")):
        units = [
            u.stem for u in (layout.PLANNER_UNIT, layout.NODE_UNIT) if actions.get(u) == action
        ]
        if units and tree.is_live:
            yield f"Run:\nsystemctl daemon-reload && systemctl {command} {' '.join(units)}"
        elif units and action == "create":
            yield f"Run:\nsystemctl --root={tree.root} enable {' '.join(units)}"


def _about_loopback(tree: Tree, host: str | None) -> Iterator[str]:
    """Debian's installer gives a host's own name this address."""
    for line in (tree.text(Path("/etc/hosts")) or "").splitlines():
        words = line.partition("#")[0].split()
        if words[:1] == ["127.0.1.1"] and host in words:
            yield (
                f"/etc/hosts makes {host} 127.0.1.1, where nodes cannot reach the planner. Set "
                f"planner.host in {layout.CONFIG} to the controller's address."
            )


def _about_python(tree: Tree) -> Iterator[str]:
    python = Path(sys.executable)
    if not tree.real(python).exists():
        yield f"The units run {python}. Install Moorage there in {tree.root} too."
        return
    package = Path(__file__).parent if tree.is_live else python.parent
    folders = {*tree.target(python).parents, *python.parents, package, *package.parents}
    owned = [up for up in folders if tree.real(up).stat().st_uid != 0]
    if owned and tree.is_live:
        yield f"Root runs Moorage from {min(owned)}, whose owner can thus become root."
    closed = [up for up in folders if not tree.real(up).stat().st_mode & stat.S_IXOTH]
    if closed:
        yield (
            f"The planner and the flushers run Moorage as other users, who cannot enter "
            f"{min(closed)}. Install it elsewhere, and run that `moorage install`."
        )
