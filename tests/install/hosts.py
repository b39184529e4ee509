"""A host's files under a folder, and `moorage install` on them without a new process each time."""

import os
import stat
from pathlib import Path

from moorage.install import commands, hooks
from moorage.install.tree import Tree

ALL = ("controller", "node", "login")
SCRIPT = "etc/slurm/job_submit.lua"
PLUGSTACK = "etc/slurm/plugstack.conf"
DROP_IN = "etc/slurm/plugstack.conf.d/zz-moorage.conf"
SLURM_CONF = "etc/slurm/slurm.conf"
CONFIG = "etc/moorage/moorage.toml"
TABLE = "etc/moorage/moorage_policy.lua"
PLUGIN = "usr/local/lib/moorage/moorage.so"
NODE_UNIT = "etc/systemd/system/moorage-node.service"
PLANNER_UNIT = "etc/systemd/system/moorage-planner.service"
RECORD = "var/lib/moorage-install/record.json"
LUA_LINE = hooks.script_hook(Path()).line
INCLUDE_LINE = "include /etc/moorage/plugstack.conf"

SITE_SCRIPT = """\
local function tag(job) job.comment = "site" end
function slurm_job_submit(job) tag(job); return slurm.SUCCESS end
function slurm_job_modify() return slurm.SUCCESS end
return slurm.SUCCESS
"""
SITE = {
    SLURM_CONF: "ClusterName=c\nSlurmctldHost=head\nSlurmUser=slurm\nJobSubmitPlugins=lua\n",
    SCRIPT: SITE_SCRIPT,
    PLUGSTACK: "include /etc/slurm/plugstack.conf.d/*\n",
    "etc/slurm/plugstack.conf.d/pyxis.conf": "optional /usr/lib/spank_pyxis.so\n",
    "etc/slurm/prolog": "#!/bin/sh\n",
}


def snapshot(root, *, times=False):
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            info = path.lstat()
            content = path.read_bytes() if stat.S_ISREG(info.st_mode) else None
            content = os.readlink(path) if path.is_symlink() else content
            moment = (info.st_ino, info.st_mtime_ns, info.st_ctime_ns) if times else None
            found[str(path.relative_to(root))] = (info.st_mode, info.st_uid, content, moment)
    return found


class Host:
    def __init__(self, root, files):
        self.root, self.tree = root, Tree(root)
        self.manual = {"share/man/man1/moorage.1": "a page"}
        root.mkdir()
        for name, text in files.items():
            if text is not None:
                self.write(name, text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def has(self, name):
        return os.path.lexists(self.root / name)

    def snapshot(self, **options):
        return snapshot(self.root, **options)

    def install(self, *roles, hook=False, dry_run=False, **changes):
        return commands.install(
            self.tree, roles, changes, lambda: self.manual, hook=hook, dry_run=dry_run
        )

    def refresh(self):
        return commands.refresh(self.tree)

    def uninstall(self, *roles, **options):
        return commands.uninstall(self.tree, roles, **options)


def actions(plan):
    return {str(step.path).lstrip("/"): step.action for step in plan.steps}


def todo(plan):
    return "\n".join(plan.todo)
