import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from moorage.sandbox.cluster import Sandbox
from tests.cluster import Cluster, Disk
from tests.support import ROOT, require

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Jobs of other users need none of these.
HEAVY = ("torch*", "scipy*", "sympy*", "mypy*", "networkx*", "pip*", "*.pth", "moorage*")


def _public_folder():
    """pytest's own folders are closed to other users."""
    folder = Path(tempfile.mkdtemp(prefix="moorage-test-", dir="/tmp"))
    folder.chmod(0o755)
    return folder


@pytest.fixture
def public_folder():
    folder = _public_folder()
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def public_python():
    """A Python with Moorage that every user can run, wherever the checkout lies."""
    require(os.geteuid() == 0, "root, to act as other users")
    folder = _public_folder()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    ignore = shutil.ignore_patterns(*HEAVY)
    source = sysconfig.get_path("purelib")
    shutil.copytree(
        source,
        packages,
        ignore=lambda parent, names: ignore(parent, names) if parent == source else (),
        dirs_exist_ok=True,
    )
    shutil.copytree(ROOT / "moorage", packages / "moorage")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    yield folder / "bin" / "python"
    shutil.rmtree(folder)


@pytest.fixture
def disk(public_folder):
    return Disk(public_folder / "disk")


@pytest.fixture
def start_cluster(public_folder):
    """Starts a real Slurm of the test's own. No daemon may have crashed when the test ends."""
    require(shutil.which("sbatch"), "Slurm")
    started = []

    def start(nodes=2, *, python=None, **options):
        box, work = public_folder / f"box{len(started)}", public_folder / f"work{len(started)}"
        work.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "executable", str(python or sys.executable))
            started.append(Cluster(Sandbox.up(box, nodes, **options), work, sys.executable))
        return started[-1]

    yield start
    for cluster in started:
        cluster.sandbox.down()
    # pytest shows all this if the test has failed.
    logs = [*public_folder.glob("box*/log/planner.log"), *public_folder.glob("box*/log/node.*.log")]
    for path in [*logs, *public_folder.glob("work*/**/slurm-*.out")]:
        if path.is_file():
            lines = path.read_text(errors="replace").splitlines()
            print(f"--- {path}", *[line for line in lines if " step " not in line][-40:], sep="\n")
    assert not [path for path in logs if "Traceback" in path.read_text(errors="replace")]


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()
