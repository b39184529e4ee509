"""Checks that Slurm loads the SPANK plugin once, harmlessly, and with moorage.toml's values."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from moorage.doctor import elf, files, patience
from moorage.doctor.cluster import release_of
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.install import layout
from moorage.install.plugin import slurm_release
from moorage.slurm.plugins import LAUNCHER, plugstack_line

PLUGIN = Topic("plugin")
_INSTALL = "run `moorage install`"


@dataclass(frozen=True)
class _Line:
    file: Path
    number: int
    words: list[str]

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"


def check(host: Host) -> Iterator[Finding]:
    if not (host.live or host.conf.exists):
        return
    # Commands and slurmd go by this host's files, not by the controller's.
    stack = host.conf.plugstack
    lines = [line for line in _lines(stack, ()) if "moorage" in Path(line.words[1]).name]
    if not lines:
        role = "node" if "node" in host.roles else "login"
        text = f"{stack} does not load the plugin, so Moorage's flags do not work here"
        yield PLUGIN.error(text, f"run `moorage install --role {role} --hook`")
        return
    if len(lines) > 1:
        places = " and ".join(line.place for line in lines)
        yield PLUGIN.error(f"the plugin is loaded more than once: {places}", "keep one of them")
    for line in lines:
        if line.words[0].lower() != "optional":
            yield PLUGIN.error(
                f"{line.place}: the plugin is `{line.words[0]}`, so if it ever fails to load, "
                "as after a Slurm upgrade, slurmd and sbatch stop for everyone",
                "make it `optional`",
            )
    line = lines[0]
    plugin = _find(host, line.words[1])
    if host.site:
        wanted = plugstack_line(Path(line.words[1]), host.site)
        if differing := set(wanted.split()[2:]) ^ set(line.words[2:]):
            stale = ", ".join(sorted({word.partition("=")[0] for word in differing}))
            fix = _INSTALL if line.file == layout.PLUGSTACK else f"make it: {wanted}"
            yield PLUGIN.error(f"{line.place} differs from moorage.toml in {stale}", fix)
    if plugin is None:
        yield PLUGIN.error(f"{line.place} names {line.words[1]}, which is missing", _INSTALL)
        return
    yield from _access(host, plugin)
    yield _version(host, plugin)


def _lines(path: Path, includers: tuple[Path, ...]) -> Iterator[_Line]:
    if path.resolve() in includers:
        raise OSError(f"{path} includes itself")
    try:
        text = files.read(path)
    except FileNotFoundError:
        return
    for number, line in enumerate(text.split("\n"), 1):
        words = line.partition("#")[0].split()
        if len(words) >= 2 and words[0].lower() == "include":
            for name in sorted(glob.glob(os.path.join(glob.escape(str(path.parent)), words[1]))):
                if not os.path.isdir(name):
                    yield from _lines(Path(name), (*includers, path.resolve()))
        elif len(words) >= 2:
            yield _Line(path, number, words)


def _find(host: Host, name: str) -> Path | None:
    paths = (Path(folder, name) for folder in host.setting("PluginDir").split(":"))
    return next((path for path in paths if path.is_absolute() and path.exists()), None)


def _access(host: Host, plugin: Path) -> Iterator[Finding]:
    if closed := files.closed_to(plugin, None):
        yield PLUGIN.error(f"users cannot read {plugin}", files.how_to_open(plugin, closed))
    if weak := files.open_to_change(plugin, host.trusted):
        text = f"others can change {weak}, and so run code in slurmstepd"
        yield PLUGIN.error(text, files.how_to_protect(plugin, weak))
    launcher = plugin.with_name(LAUNCHER)
    if "node" in host.roles and not launcher.is_file():
        yield PLUGIN.error(f"{launcher} is missing, so every --sif job fails here", _INSTALL)
    elif "node" in host.roles and files.closed_to(launcher, None, os.X_OK) == launcher:
        text = f"users cannot run {launcher}, so every --sif job fails here"
        yield PLUGIN.error(text, f"chmod 755 {launcher}")


def _version(host: Host, plugin: Path) -> Finding:
    try:
        built = elf.slurm_version(files.read_bytes(plugin))
    except ValueError as error:
        return PLUGIN.error(f"{plugin} cannot be loaded: {error}", f"delete it, and {_INSTALL}")
    installed = slurm_release()
    running = (host.nodes or {}).get(host.node, {}).get("Version", "")
    if installed and release_of(built) != installed:
        return PLUGIN.error(
            f"{plugin} was built for Slurm {built}, but this host has Slurm {installed}: "
            "plain jobs run, and Moorage's flags do not work",
            f"install a Moorage package built against {installed}, or that release's headers "
            f"and a compiler; then {_INSTALL}",
        )
    if (
        "node" in host.roles
        and running[:1].isdecimal()
        and release_of(running) != release_of(built)
    ):
        text = f"{plugin} was built for Slurm {built}, but the running slurmd is {running}"
        return PLUGIN.error(text, "restart slurmd")
    if not installed:
        return PLUGIN.note(f"{plugin} was built for Slurm {built}", "put Slurm's commands on PATH")
    ran = patience.run(["sbatch", "--help"], host.timeout_s, host.environment)
    if ran.status is None:
        return PLUGIN.note(f"{plugin} fits Slurm {installed}, but was not tried: {ran.last_words}")
    if "--ckpt-dir" not in ran.output:
        said = " | ".join(line for line in ran.output.splitlines() if "error:" in line)
        text = f"sbatch does not load {plugin}: {said or 'it gives no reason'}"
        return PLUGIN.error(text, f"see `ldd {plugin}` and `sbatch -vvv --help`, or {_INSTALL}")
    return PLUGIN.ok(f"{plugin} was built for Slurm {built}, and sbatch loads it")
