import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

import pytest
from hypothesis import settings
from packaging.requirements import Requirement

from moorage.sandbox.cluster import Sandbox
from moorage.slurm import plugins
from tests.accounting import Database
from tests.cluster import Cluster, Disk
from tests.support import ROOT, require

# Each of thousands of Pythons would start threads that spin for a while.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# PyTorch's would spin while they wait for one that has no core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

MARKERS = (
    "slurm: starts a real Slurm, so it runs on each release; implied by `start_cluster`",
    "one_release: uses Slurm, but for something that does not depend on its release",
    "thorough: too costly for every run; `.ci/run` needs `--all` for it",
    "lasts(seconds): takes about this long, so it starts ahead of shorter tests",
)


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


# Before `-m` selects.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "start_cluster" in item.fixturenames:
            item.add_marker("slurm")
    items.sort(key=lambda item: -max((m.args[0] for m in item.iter_markers("lasts")), default=0))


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


def _with_dependencies(requirements):
    """Less scipy, which is large, and which no small cluster's planner loads."""
    names = set()
    for each in map(Requirement, requirements):
        if each.name != "scipy" and (not each.marker or each.marker.evaluate({"extra": ""})):
            names |= {each.name, *_with_dependencies(metadata.requires(each.name) or ())}
    return names


@pytest.fixture(scope="session")
def public_python():
    """A Python with Moorage that every user can run, wherever the checkout lies."""
    require(os.geteuid() == 0, "root, to act as other users")
    folder = _public_folder()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name in _with_dependencies([*project["dependencies"], "mpi4py"]):
        home, files = metadata.distribution(name).locate_file(""), set(metadata.files(name))
        # pip lists no bytecode that it has not made itself.
        files |= {Path(cache_from_source(file)) for file in files if file.suffix == ".py"}
        for file in files:
            # Scripts lie outside, and name another Python.
            if ".." not in file.parts and "tests" not in file.parts and (home / file).exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(home / file, packages / file)
    shutil.copytree(ROOT / "moorage", packages / "moorage")
    (packages / "moorage.dist-info").mkdir()
    (packages / "moorage.dist-info" / "METADATA").write_text(f"Version: {project['version']}\n")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    yield folder / "bin" / "python"
    shutil.rmtree(folder)


@pytest.fixture
def disk(public_folder):
    return Disk(public_folder / "disk")


@pytest.fixture(scope="session")
def spank_plugin(tmp_path_factory):
    """Built once, for the Slurm at hand. The sandbox's own tests build theirs."""
    require(shutil.which("sbatch"), "Slurm")
    plugin = tmp_path_factory.mktemp("plugin") / "moorage.so"
    plugins.build_spank_plugin(plugin)
    return plugin


@pytest.fixture
def start_cluster(public_folder, spank_plugin):
    """Starts a real Slurm of the test's own. No daemon may have crashed when the test ends."""
    started = []

    def copy_plugin(plugin):
        for built in spank_plugin.parent.iterdir():
            shutil.copy(built, plugin.parent)

    def start(nodes=2, *, python=None, **options):
        box, work = public_folder / f"box{len(started)}", public_folder / f"work{len(started)}"
        work.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "executable", str(python or sys.executable))
            patch.setattr(plugins, "build_spank_plugin", copy_plugin)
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


@pytest.fixture
def database(public_folder):
    """A real slurmdbd. Name it before `start_cluster`, so that it outlasts the cluster."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    require(all(shutil.which(name, path=path) for name in ("slurmdbd", "mariadbd")), "slurmdbd")
    database = Database(public_folder / "database")
    try:
        database.start()
        yield database
    finally:
        database.stop()
