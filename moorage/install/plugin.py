"""Finds the SPANK plugin for the host's Slurm: the one that a package carries, or a new build."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from moorage.errors import MoorageError
from moorage.install import layout, programs
from moorage.slurm.plugins import build_spank_plugin

# In the environment of a package, a folder for each release that it serves: slurm-22.05.
CARRIED = Path(sys.prefix, "lib", "moorage")
_TIMEOUT_S = 20


def files(scontrol: str | None = None) -> dict[str, bytes]:
    """The plugin and what lies beside it, by name."""
    running = slurm_release(scontrol)
    carried = {folder.name.removeprefix("slurm-"): folder for folder in CARRIED.glob("slurm-*")}
    if running in carried:
        return _contents(carried[running])
    if running is None and len(carried) == 1:
        return _contents(*carried.values())
    with tempfile.TemporaryDirectory(prefix="moorage-plugin-") as folder:
        try:
            built = build(Path(folder))
            if running not in (None, built):
                raise MoorageError(f"Slurm's headers are those of {built}")
        except MoorageError as error:
            if running is None:
                raise
            had = f"the package's plugin is for Slurm {', '.join(sorted(carried))}, and "
            raise MoorageError(
                f"{had if carried else ''}no plugin can be built for this host's Slurm {running}: "
                f"{error}. Install a Moorage package that was built against {running}, or a "
                "compiler and that release's headers"
            ) from None
        return _contents(Path(folder))


def build(folder: Path) -> str:
    """Returns the release that it serves."""
    build_spank_plugin(folder / layout.PLUGIN.name)
    argv = [os.environ.get("CC", "cc"), "-E", "-P", "-include", "slurm/spank.h", "-x", "c", "-"]
    done = subprocess.run(
        argv, input="SLURM_VERSION_NUMBER", capture_output=True, text=True, check=True
    )
    number = int(done.stdout.split()[-1], 0)
    return f"{number >> 16}.{number >> 8 & 0xFF:02}"


def slurm_release(scontrol: str | None = None) -> str | None:
    """As 22.05, or None where Slurm is not installed."""
    path = ":".join(programs.search_path(scontrol))
    with tempfile.NamedTemporaryFile("w", prefix="moorage-", suffix=".conf") as conf:
        # Without a file, Slurm's commands look for a controller before they give their version.
        conf.write("ClusterName=none\nSlurmctldHost=localhost\n")
        conf.flush()
        for name in ("sinfo", "slurmd"):
            if program := shutil.which(name, path=path):
                try:
                    said = subprocess.run(
                        [program, "-V"],
                        env=os.environ | {"SLURM_CONF": conf.name},
                        stdin=subprocess.DEVNULL,
                        capture_output=True,
                        timeout=_TIMEOUT_S,
                        check=False,
                    ).stdout
                except (OSError, subprocess.TimeoutExpired):
                    continue
                if found := re.search(rb"\d+\.\d\d", said):
                    return found[0].decode()
    return None


def _contents(folder: Path) -> dict[str, bytes]:
    # The plugin comes last, so that whatever it runs is there when Slurm first loads it.
    paths = sorted(folder.iterdir(), key=lambda path: (path.name == layout.PLUGIN.name, path.name))
    return {path.name: path.read_bytes() for path in paths}
