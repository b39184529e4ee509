"""What the site's Slurm files say, read with no controller at hand."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from moorage.errors import BadInputError
from moorage.install.tree import Tree

# Where a configless slurmd keeps what the controller sent it.
_SERVED = Path("/run/slurm/conf/slurm.conf")
_USUAL = (
    Path("/etc/slurm/slurm.conf"),
    Path("/etc/slurm-llnl/slurm.conf"),
    Path("/usr/local/etc/slurm.conf"),
)
_MAX_INCLUDE_DEPTH = 16


@dataclass(frozen=True)
class SlurmConf:
    path: Path
    # By lower-case key, in the order of the file.
    settings: dict[str, list[str]]
    # As written, by each line's list of nodes.
    node_gres: dict[str, str] = field(default_factory=dict)

    @property
    def exists(self) -> bool:
        return bool(self.settings)

    @property
    def is_served(self) -> bool:
        """Whether this is a copy of the controller's, which Slurm will overwrite."""
        return self.path == _SERVED

    @property
    def is_configless(self) -> bool:
        return self.is_served or "enable_configless" in self.items("SlurmctldParameters")

    @property
    def script(self) -> Path:
        return self.path.with_name("job_submit.lua")

    @property
    def plugstack(self) -> Path:
        return self.path.parent / (self.value("PlugStackConfig") or "plugstack.conf")

    @property
    def runs_lua(self) -> bool:
        return bool({"lua", "job_submit/lua"} & set(self.items("JobSubmitPlugins")))

    @property
    def controller(self) -> str | None:
        """The primary's address."""
        if hosts := self.settings.get("slurmctldhost"):
            return hosts[0].rstrip(")").rpartition("(")[2]
        return self.value("ControlAddr") or self.value("ControlMachine")

    @property
    def munge_socket(self) -> str | None:
        paths = (item.removeprefix("socket=") for item in self.items("AuthInfo"))
        return next((path for path in paths if path.startswith("/")), None)

    def value(self, key: str) -> str | None:
        return self.settings.get(key.lower(), [""])[-1] or None

    def items(self, key: str) -> list[str]:
        return [item for item in (self.value(key) or "").split(",") if item]


def named_by_environment(tree: Tree) -> str | None:
    """An image's Slurm is not this shell's."""
    named = os.environ.get("SLURM_CONF")
    return os.path.abspath(named) if named and tree.is_live else None


def read(tree: Tree, named: str | None) -> SlurmConf:
    candidates = [Path(named)] if named else [*_USUAL, _SERVED]
    path = next((path for path in candidates if tree.real(path).exists()), candidates[0])
    settings: dict[str, list[str]] = {}
    node_gres, default_gres = {}, ""
    for line in _lines(tree, path, path.parent, 0):
        found = re.findall(r'(\w+)\s*=[ \t]*("[^"]*"|\S*)', line)
        pairs = [(key.lower(), value.strip('"')) for key, value in found]
        for key, value in pairs:
            settings.setdefault(key, []).append(value)
        nodes, gres = dict(pairs).get("nodename", ""), dict(pairs).get("gres", default_gres)
        if nodes.upper() == "DEFAULT":
            default_gres = gres
        elif nodes:
            node_gres[nodes] = gres
    return SlurmConf(path, settings, node_gres)


def _lines(tree: Tree, path: Path, folder: Path, depth: int) -> Iterator[str]:
    if depth > _MAX_INCLUDE_DEPTH:
        raise BadInputError(f"{tree.real(path)}: its Include lines go round in a circle")
    text = re.sub(r"(?<!\\)#.*", "", tree.text(path) or "")
    cluster = re.search(r"(?im)^\s*ClusterName\s*=\s*(\S+)", text)
    for line in re.sub(r"\\\s*\n", "", text).splitlines():
        if include := re.match(r"(?i)\s*include\s+(\S+)", line):
            pattern = include[1].replace("%c", cluster[1].lower() if cluster else "%c")
            for included in tree.matches(folder / pattern):
                yield from _lines(tree, included, folder, depth + 1)
        else:
            yield line
