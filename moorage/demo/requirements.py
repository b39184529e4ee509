"""Names what the demo needs and this machine lacks, before anything is started."""

import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec

from moorage.errors import MoorageError
from moorage.sandbox import files

_LOAD_MPI = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
_MPI_PACKAGES = "on Debian: apt-get install openmpi-bin libopenmpi-dev libpmix-dev"
_INSTALL = """install the `demo` extra the way you installed Moorage:
  from a checkout:  pip install '.[demo]'
  from a wheel:     pip install 'moorage-VERSION-py3-none-any.whl[demo]'
  from git:         pip install 'moorage[demo] @ git+URL'"""


def check() -> None:
    if missing := [name for name in ("torch", "mpi4py") if find_spec(name) is None]:
        raise MoorageError(f"the demo needs {' and '.join(missing)}; {_INSTALL}")
    check_slurm()
    # mpi4py's wheels install without an MPI, and look for one on import.
    loaded = subprocess.run(
        [sys.executable, "-P", "-c", _LOAD_MPI], capture_output=True, check=False
    )
    if loaded.returncode != 0:
        raise MoorageError(f"mpi4py finds no MPI library; {_MPI_PACKAGES}")


def check_slurm() -> None:
    for name in ("munged", "slurmctld", "slurmd", "sbatch", "srun"):
        files.program(name)


def check_launcher(environment: Mapping[str, str]) -> None:
    """srun lists its plugins only where there is a cluster, which `environment` points to."""
    listed = subprocess.run(
        ["srun", "--mpi=list"], env=environment, capture_output=True, check=False
    )
    if b"pmix" not in listed.stdout + listed.stderr:
        raise MoorageError(f"this Slurm has no pmix plugin to start MPI jobs; {_MPI_PACKAGES}")
