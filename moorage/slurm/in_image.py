"""The command line that runs `moorage` in the runtime image, as a daemon or as a client.

The runtime stays as the parent of what it runs. It passes on each signal, and its death kills its
child, so signal that one process alone: `KillMode=process` for the node daemon, `mixed` otherwise.

Flushers outlive the node daemon only while the image does. The kernel keeps root's mount as long as
any process uses it. Any other user's SIF is served by a process that ends with the daemon, so a
node daemon that is not root needs the image as a folder.
"""

import csv
import io
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from moorage import config
from moorage.config import Config
from moorage.errors import MoorageError
from moorage.units import printable

PYTHON = "/opt/moorage/bin/python"
HOST_ROOT = "/host"
HOST_ROOT_VARIABLE = "MOORAGE_HOST_ROOT"
# All that root keeps inside. The runtime itself needs more, to mount the image.
CAPABILITIES = (
    *("CAP_SETUID", "CAP_SETGID", "CAP_KILL", "CAP_SYS_PTRACE", "CAP_SYS_CHROOT"),
    *("CAP_CHOWN", "CAP_FOWNER", "CAP_DAC_OVERRIDE", "CAP_DAC_READ_SEARCH", "CAP_SYS_NICE"),
)
# The driver takes a limit only from a process with this, and may write it into the cgroup.
LIMITS_CAPABILITY, CGROUPS = "CAP_SYS_ADMIN", Path("/sys/fs/cgroup")
_USERS = ("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/var/lib/sss")
# The host's would hide the image's own.
_SYSTEM_FOLDERS = frozenset(map(Path, ("/", "/etc", "/opt", "/usr", "/usr/lib", "/var")))
_INCLUDE = re.compile(r"^\s*include\s+(/\S+)", re.IGNORECASE | re.MULTILINE)


class Files(Protocol):
    """Those of the host that will run the command."""

    def target(self, path: Path) -> Path:
        """With its links followed."""

    def real(self, path: Path) -> Path:
        """Where to open it now."""


class _ThisHost:
    def target(self, path: Path) -> Path:
        return path.resolve()

    def real(self, path: Path) -> Path:
        return path


def find_runtime(site: Config | None = None) -> str:
    if site and site.containers.runtime:
        return site.containers.runtime
    for name in ("apptainer", "singularity"):
        if found := shutil.which(name):
            return found
    raise MoorageError("neither apptainer nor singularity is on PATH; install one of them")


def can_mount() -> bool:
    """Whether this user's runtime can mount a SIF. If not, it has to be unpacked."""
    return os.geteuid() == 0 or os.access("/dev/fuse", os.R_OK | os.W_OK)


def unpack(runtime: str, image: Path, folder: Path) -> None:
    argv = [runtime, "--silent", "build", "--sandbox", "--fix-perms", str(folder), str(image)]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode != 0:
        said = printable(done.stderr.decode(errors="replace").strip(), 400)
        raise MoorageError(f"cannot unpack {image}: {said}")


def command(
    site: Config,
    runtime: str,
    image: Path,
    arguments: Sequence[str],
    *,
    config_path: Path,
    slurm_conf: Path | None = None,
    folders: Iterable[Path] = (),
    files: Files | None = None,
) -> list[str]:
    """`arguments` follow `moorage`. `slurm_conf` is None on a configless node.

    The `own_folders` and the `mps_folder` must exist before it runs. `folders` are bound as well,
    to be written to.
    """
    daemon, files = _daemon(arguments), files or _ThisHost()
    variables = {config.PATH_VARIABLE: str(config_path)}
    # All of /run: munged's folder there, and so any bind of it, is lost when munged restarts.
    writable = [Path("/run"), *folders, *own_folders(site, arguments)]
    if site.cluster.munge_socket:
        writable.append(Path(site.cluster.munge_socket).parent)
    has_gpus = daemon == "node" and bool(site.gpu_model)
    sets_limits = has_gpus and sets_driver_limits(site)
    writable += [CGROUPS] * sets_limits
    if has_gpus and (folder := mps_folder(site)):
        writable.append(folder)
    readable = _around(config_path, files)
    readable += [path for path in map(Path, _USERS) if files.real(path).exists()]
    if daemon != "node" and (slurm_conf := slurm_conf or _configless(files)):
        variables["SLURM_CONF"] = str(slurm_conf)
        readable += _slurm_folders(slurm_conf, files)

    argv = [runtime, "--quiet", "exec", "--no-privs"]
    user = {"node": site.cluster.slurmd_user, "planner": site.cluster.slurm_user}
    if user.get(daemon, str(os.geteuid())) in ("root", "0"):
        argv += ["--add-caps", ",".join([*CAPABILITIES, *[LIMITS_CAPABILITY] * sets_limits])]
    # On a host with no driver this does nothing.
    argv += ["--nv"] * has_gpus
    if daemon:
        argv += ["--no-mount", "home,tmp,cwd", "--pwd", "/"]
    for path in _outermost([*writable, *readable]):
        read_only = not any(folder.is_relative_to(path) for folder in writable)
        argv += mount(path, read_only=read_only)
    if daemon == "node":
        argv += mount(Path("/"), Path(HOST_ROOT))
        variables[HOST_ROOT_VARIABLE] = HOST_ROOT
    # Not by --env, whose values pass through a shell.
    settings = (f"{name}={value}" for name, value in variables.items())
    return [*argv, str(image), "/usr/bin/env", *settings, PYTHON, "-I", "-m", "moorage", *arguments]


def own_folders(site: Config, arguments: Sequence[str]) -> list[Path]:
    """What the daemon writes to. It cannot make them from inside the image."""
    names = {
        "planner": [site.planner.state_dir],
        "node": [site.node.run_dir, site.containers.cache_dir],
    }.get(_daemon(arguments), [])
    return [_above_pattern(Path(name)) for name in names]


def sets_driver_limits(site: Config) -> bool:
    """Whether the node daemon needs the right to."""
    wanted = bool(site.gpu_model) and site.gpus.mode == "enforce" and "driver" in site.gpus.means
    return wanted and site.cluster.slurmd_user in ("root", "0")


def mps_folder(site: Config) -> Path | None:
    """Where it needs a bind of its own."""
    named = site.gpus.mps_dir if site.gpu_model else None
    return Path(named) if named and not Path(named).is_relative_to("/run") else None


def mount(source: Path, destination: Path | None = None, *, read_only: bool = False) -> list[str]:
    """The runtime's arguments for a bind. Unlike --bind's, its paths may hold `,` and `:`."""
    fields = ["type=bind", f"source={source}", f"destination={destination or source}"]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([*fields, *["ro"] * read_only])
    return ["--mount", line.getvalue()]


def _daemon(arguments: Sequence[str]) -> str:
    return arguments[1] if len(arguments) > 1 and arguments[0] == "daemon" else ""


def _above_pattern(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if "%" not in str(folder))


def _around(file: Path, files: Files) -> list[Path]:
    """Its folder, and that of what it links to: a bound file would miss an editor's new copy."""
    target = files.target(file)
    paths = [file] if target == files.target(file.parent) / file.name else [file, target]
    return [path if path.parent in _SYSTEM_FOLDERS else path.parent for path in paths]


def _configless(files: Files) -> Path | None:
    cached = Path("/run/slurm/conf/slurm.conf")
    return files.target(cached) if files.real(cached).exists() else None


def _slurm_folders(slurm_conf: Path, files: Files) -> list[Path]:
    try:
        included = _INCLUDE.findall(files.real(slurm_conf).read_text(errors="replace"))
    except OSError:
        included = []
    found = _around(slurm_conf, files)
    for file in map(Path, included):
        # The name may have %c, for the cluster's.
        found += [_above_pattern(file)] if "%" in str(file) else _around(file, files)
    return [path for path in found if path not in _SYSTEM_FOLDERS]


def _outermost(paths: list[Path]) -> list[Path]:
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(path.parents))
