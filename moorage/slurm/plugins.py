"""Makes the files that Slurm loads: the SPANK plugin, the Lua module and its table."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from moorage.config import Config
from moorage.errors import MoorageError

# Runs a task in its image. The plugin looks for it in its own folder.
LAUNCHER = "moorage-sif"
_SOURCES = Path(__file__).parent.parent / "slurm_plugins"


def compile_library(sources: Sequence[Path], output: Path) -> None:
    _compile(sources, output, "-shared", "-fPIC", "-pthread")


def _compile(sources: Sequence[Path], output: Path, *options: str) -> None:
    compiler = os.environ.get("CC", "cc")
    if not shutil.which(compiler):
        raise MoorageError(f"no C compiler ({compiler}); on Debian: apt-get install gcc libc6-dev")
    argv = [compiler, *options, "-O1", "-o", str(output), *map(str, sources)]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if "slurm/spank.h" in done.stderr and done.returncode != 0:
        raise MoorageError("Slurm's headers are missing; on Debian: apt-get install libslurm-dev")
    if done.returncode != 0:
        raise MoorageError(f"cannot build {output.name}:\n{done.stderr}")


def build_spank_plugin(output: Path) -> None:
    """Build the plugin, for the release of Slurm whose headers are at hand, and its launcher."""
    _compile(sorted((_SOURCES / "sif").glob("*.c")), output.with_name(LAUNCHER))
    compile_library(sorted((_SOURCES / "spank").glob("*.c")), output)


def plugstack_line(plugin: Path, config: Config) -> str:
    # A `required` plugin that fails to load would stop slurmd and sbatch for everyone.
    line = (
        f"optional {plugin} run_dir={config.node.run_dir} "
        f"planner_host={config.planner.host} planner_port={config.planner.port}"
    )
    if config.containers.runtime:
        line += f" runtime={config.containers.runtime}"
    return f"{line} setuid=yes" if config.containers.setuid else line


def write_submit_module(folder: Path, config: Config) -> str:
    """Write the module and its table, and return the line for the site's job_submit.lua."""
    module = folder / "moorage_submit.lua"
    # One file, so that slurmctld never reads parts of two releases.
    shares = f"(function(...)\n{(_SOURCES / 'gpu_shares.lua').read_text()}end)"
    text = (_SOURCES / "job_submit.lua").read_text()
    _replace(module, text.replace('loadfile("gpu_shares.lua")', shares))
    table = {
        "version": 1,
        "enabled": config.cluster.enabled,
        "preemption": config.preemption.mode if config.cluster.enabled else "off",
        "time_limit": config.time_limit.mode if config.cluster.enabled else "off",
        "max_continue": config.time_limit.max_continue,
        "urgent": [asdict(urgent.rule()) for urgent in config.urgent],
        "tiers": {
            "mode": config.tiers.mode if config.cluster.enabled else "off",
            "features": config.tier_steering.features(),
            "require": config.tier_steering.require,
            "partitions": config.tier_steering.partitions,
        },
        "gpus": {
            "shared": config.shares_gpus,
            "partitions": config.gpus.partitions,
            "shares_only": config.gpus.shares_only,
            "steered": config.pairing.mode == "enforce",
            "models": [
                {
                    "type": model.type,
                    "memory_mib": model.memory >> 20,
                    "shards": model.shards,
                    "partitions": model.partitions,
                }
                for model in config.gpu_model
            ],
        },
    }
    _replace(folder / "moorage_policy.lua", f"-- Made from moorage.toml.\nreturn {_lua(table)}\n")
    # Unprotected, a missing module would stop slurmctld.
    complain = 'function(fault) slurm.log_error("moorage: %s", fault) end'
    return f"xpcall(function() dofile({_lua(str(module))}) end, {complain})"


def _replace(path: Path, text: str) -> None:
    """slurmctld may read the file at any moment, as SlurmUser."""
    # No include pattern matches a leading dot, and two writers do not share a draft.
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text)
    draft.chmod(0o644)
    draft.replace(path)


def _lua(value: object) -> str:
    if isinstance(value, str):
        plain = (
            chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03}" for b in value.encode()
        )
        return f'"{"".join(plain)}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key} = {_lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Sequence):
        return "{" + ", ".join(map(_lua, value)) + "}"
    return str(value).lower() if isinstance(value, bool) else str(value)
