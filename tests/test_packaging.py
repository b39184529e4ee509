"""What is built, and that it works away from the checkout. The whole demo runs here."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import ROOT, require, wait_for

# Folders of the checkout, and where each is installed.
INSTALLED_AS = {
    "moorage": "moorage",
    "daemons": "moorage/daemons",
    "policies": "moorage/policies",
    "slurm_plugins": "moorage/slurm_plugins",
    "containers": "moorage/containers",
}


def run(*argv, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, argv)), cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources():
    """The working tree's files that git does not ignore, committed or not."""
    require(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in listed.split("\0")[:-1] if os.path.lexists(ROOT / name)}


def package_files():
    """A link to a file, as to the docs that are man pages too, is packed as that file."""
    parts = (name.partition("/") for name in sources() if not (ROOT / name).is_dir())
    return {f"{INSTALLED_AS[top]}/{rest}" for top, _, rest in parts if top in INSTALLED_AS}


def install(requirement, folder):
    """Into a new venv in `folder`. Returns the installed package's folder and its command."""
    home = folder / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", "--no-compile", requirement, cwd=folder)
    # The dependencies are borrowed. Python follows no .pth in a folder that a .pth names, so the
    # development venv's link to the checkout stays out.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    show = "import moorage, sys; print(moorage.__file__, *sys.path, sep='\\n')"
    found, *path = run(python, "-Bc", show, cwd=folder).splitlines()
    assert Path(found) == site / "moorage" / "__init__.py"
    assert str(ROOT) not in path
    return site / "moorage", home / "bin" / "moorage"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def test_wheel_is_one_package_with_the_plugins_sources_and_nothing_stray(dist):
    sdist, wheel = dist
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert sorted(names) == sorted(package_files())
    assert {
        "moorage/daemons/planner/daemon.py",
        "moorage/policies/preemption.py",
        "moorage/slurm_plugins/job_submit.lua",
        "moorage/slurm_plugins/spank/dispatch.c",
        "moorage/slurm_plugins/spank/moorage.h",
        "moorage/slurm_plugins/gpu_shares.lua",
        "moorage/gpu/startup/sitecustomize.py",
        "moorage/sandbox/loopback.c",
        "moorage/py.typed",
    } <= set(names)
    assert {Path(name).suffix for name in names} == {
        ".py",
        ".typed",
        ".bin",
        ".c",
        ".css",
        ".h",
        ".lua",
        ".md",
        ".def",
        ".sh",
    }

    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert packed - sources() - package_files() == {"PKG-INFO"}


def test_help_loads_nothing_heavy(tmp_path):
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import moorage.__main__"
    )
    loaded = set(run(sys.executable, "-c", code, "--help", cwd=tmp_path).split())
    assert "moorage.cli.demo" in loaded
    assert not loaded & {"torch", "numpy", "mpi4py", "moorage.demo", "moorage.sandbox"}


def test_install_from_git_starts_an_urgent_job(tmp_path):
    require(shutil.which("sbatch"), "Slurm")
    repository = tmp_path / "repository"
    for name in sources():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *command, cwd=repository)
    package, moorage = install(f"git+{repository.as_uri()}", tmp_path)
    shutil.rmtree(repository)
    files = {str(path.relative_to(package.parent)) for path in package.rglob("*") if path.is_file()}
    assert files == package_files()

    def inside(*argv):
        return run(moorage, "sandbox", "exec", "box", "--", *argv, cwd=tmp_path).strip()

    run(moorage, "sandbox", "up", "box", "--nodes=1", cwd=tmp_path)
    try:
        victim = inside("sbatch", "--parsable", "--wrap=touch busy; exec sleep 3600")
        wait_for((tmp_path / "busy").exists, "the node to be taken")
        inside("sbatch", "--urgent=1m", "--wrap=touch started")
        wait_for((tmp_path / "started").exists, "the urgent job to start")
        assert "preempted" in inside("moorage", "why", victim)
    finally:
        run(moorage, "sandbox", "down", "box", cwd=tmp_path)


def logged(folder, job, event):
    """The time and the value of each such line, read without the demo's own reader."""
    lines = (line.split() for line in (folder / f"{job}.log").read_text().splitlines())
    return [(float(words[0]), words[-1]) for words in lines if words[1] == event]


@pytest.mark.lasts(120)
@pytest.mark.timeout(900)
def test_demo_from_the_wheel_is_on_time_and_its_victims_lose_nothing(dist, tmp_path):
    require(shutil.which("sbatch"), "Slurm")
    require(find_spec("torch") and find_spec("mpi4py"), "the demo extra")
    _, moorage = install(dist[1], tmp_path)
    folder = tmp_path / "kept, 100% of it"
    report = json.loads(run(moorage, "demo", "--json", "--dir", folder, cwd=tmp_path))

    ours, theirs = report["moorage"], report["slurm"]
    assert report["passed"]
    assert 0 < ours["time_to_start_s"] <= report["deadline_s"]
    assert {v["name"]: v["notified"] for v in ours["victims"]} == {"train": True, "solver": True}
    assert {v["id"] for v in report["plan"]["victims"]} == {v["id"] for v in ours["victims"]}
    assert (ours["repeated_steps"], ours["repeated_node_seconds"]) == (0, 0)
    assert theirs["repeated_node_seconds"] > 0
    assert not any(victim["notified"] for victim in theirs["victims"])

    jobs, unbroken = folder / "moorage" / "jobs", folder / "slurm" / "unbroken"
    ((urgent_at, _),) = logged(jobs, "urgent", "start")
    # Backfill gets none of the freed nodes: it waits until some job has ended.
    first_end = min(logged(jobs, log.stem, "result")[0][0] for log in jobs.glob("*.log"))
    for job in ("short-a", "short-b"):
        assert logged(jobs, job, "start")[0][0] > first_end
    for job in ("train", "solver"):
        steps = logged(jobs, job, "step")
        assert [int(step) for _, step in steps] == list(range(100))
        _, (resumed_at, first) = logged(jobs, job, "begin")
        assert int(first) >= 60
        assert steps[int(first) - 1][0] < urgent_at < resumed_at
        assert [first for _, first in logged(unbroken, job, "begin")] == ["0"]
        ((_, result),) = logged(jobs, job, "result")
        assert [result] == [value for _, value in logged(unbroken, job, "result")]
        assert result == report["unbroken"][job]

    stock = folder / "slurm" / "jobs"
    runs = Counter(
        (log.stem, step)
        for log in stock.glob("*.log")
        for _, step in logged(stock, log.stem, "step")
    )
    assert theirs["repeated_steps"] == runs.total() - len(runs) > 0
    assert "JobSubmitPlugins" not in (folder / "slurm" / "etc" / "slurm.conf").read_text()
    for name in ("moorage", "slurm"):
        argv = [moorage, "sandbox", "exec", folder / name, "true"]
        assert b"is down" in subprocess.run(argv, capture_output=True, check=False).stderr
