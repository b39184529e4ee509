"""Says what an image holds, as JSON. It runs inside: `python -m moorage.images.contents KIND`."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import import_module, metadata

import moorage


def slurm_release() -> str | None:
    """Of the commands on PATH."""
    # Without a configuration they ask DNS for a controller, even for their version.
    with tempfile.NamedTemporaryFile("w") as conf:
        print("ClusterName=none\nSlurmctldHost=localhost", file=conf, flush=True)
        environment = {**os.environ, "SLURM_CONF": conf.name}
        try:
            said = subprocess.run(["scontrol", "-V"], env=environment, capture_output=True).stdout
        except OSError:
            return None
    found = re.search(rb"\d+\.\d+\.\d+", said)
    return found[0].decode() if found else None


def _runtime() -> dict[str, str]:
    from moorage.protocol.munge import Munge

    Munge()
    if not (slurm := slurm_release()):
        sys.exit("ERROR: it has no working scontrol; add Slurm's commands to the base")
    return {"slurm": slurm}


def _workload() -> dict[str, str]:
    import mpi4py

    mpi4py.rc.initialize = False
    import torch
    from mpi4py import MPI

    name, release = MPI.get_vendor()
    mpi = f"{name} {'.'.join(map(str, release))}"
    return {"torch": str(torch.__version__), "mpi4py": mpi4py.__version__, "mpi": mpi}


def _working(*packages: str) -> dict[str, str]:
    for name in packages:
        import_module(name.replace("-", "_"))
    return {name: metadata.version(name) for name in packages}


_KINDS: dict[str, Callable[[], dict[str, str]]] = {
    "runtime": _runtime,
    "workload": _workload,
    "search": lambda: _working("torch", "transformers", "math-verify"),
    "lidar": lambda: _working("numba", "laspy", "lazrs"),
}

if __name__ == "__main__":
    own = {"moorage": moorage.__version__, "python": platform.python_version()}
    print(json.dumps(own | _KINDS[sys.argv[1]]()))
