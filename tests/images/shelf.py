"""The real images, each built once a run by whichever worker first needs it.

Between them they cover each way to build: the base from the system's apt sources, the runtime image
by an ordinary user from the wheel, and the workload image by the tests' own user from the checkout.
That one is built on the runtime image, to save installing Python and SciPy again.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster import as_user
from tests.support import ROOT, require

USER = "nobody"
BELOW = {"runtime": "base", "workload": "runtime", "search": "base", "lidar": "base"}
# On one worker, since others would only wait for its builds.
MARKS = [pytest.mark.one_release, pytest.mark.timeout(1500), pytest.mark.xdist_group("images")]


def need_runtime():
    require(shutil.which("apptainer") or shutil.which("singularity"), "Apptainer")


def run(*argv, user=None, home=None, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HOME": str(home)} if home else {}
    done = subprocess.run(
        list(map(str, argv)),
        env=environment,
        capture_output=True,
        text=True,
        **as_user(user),
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def home_for_user(folder):
    home = folder / "home"
    home.mkdir(exist_ok=True)
    os.chown(home, as_user(USER)["user"], as_user(USER)["group"])
    return home


class Shelf:
    def __init__(self, folder, public, request):
        self._folder, self._public, self._request = folder, public, request

    def report(self, kind):
        """What `moorage image build --json` said."""
        report, fault = self._folder / f"{kind}.json", self._folder / f"{kind}.fault"
        with (self._folder / f"{kind}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            assert not fault.exists(), fault.read_text()
            if not report.exists():
                try:
                    said = self._build(kind)
                except AssertionError as error:
                    fault.write_text(str(error))
                    raise
                shutil.move(json.loads(said)["path"], self._folder / f"{kind}.sif")
                report.write_text(said)
        return json.loads(report.read_text())

    def image(self, kind):
        """Where every user can read it."""
        self.report(kind)
        source, path = self._folder / f"{kind}.sif", self._public / f"{kind}.sif"
        if not path.exists():
            run("cp", "--link" if _one_disk(source, self._public) else "-p", source, path)
        return path

    def _build(self, kind):
        below = BELOW.get(kind)
        argv = ["-m", "moorage", "image", "build", kind, "--compress=lz4", "--json"]
        argv += [f"--base={self.image(below) if below else 'system'}"]
        if kind != "runtime" or os.geteuid():
            return run(sys.executable, *argv, cwd=self._public)
        home = home_for_user(self._public)
        return run(self._python_from_wheel(), *argv, user=USER, home=home, cwd=home)

    def _python_from_wheel(self):
        venv = self._public / "venv"
        public_python = self._request.getfixturevalue("public_python")
        shutil.copytree(public_python.parent.parent, venv, symlinks=True)
        (packages,) = venv.glob("lib/*/site-packages")
        for earlier in packages.glob("moorage*"):
            shutil.rmtree(earlier)
        run(sys.executable, "-m", "build", "--wheel", "--outdir", venv, ROOT)
        pip = (sys.executable, "-m", "pip", "--python", venv / "bin" / "python")
        run(*pip, "install", "--no-deps", "--no-compile", *venv.glob("*.whl"), umask=0o022)
        return venv / "bin" / "python"


def _one_disk(first, second):
    return first.stat().st_dev == second.stat().st_dev


@pytest.fixture(scope="session")
def shelf(tmp_path_factory, request):
    need_runtime()
    require(shutil.which("mmdebstrap") and find_spec("torch"), "mmdebstrap and the demo extra")
    run_folder = tmp_path_factory.getbasetemp()
    folder = (run_folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else run_folder) / "images"
    folder.mkdir(exist_ok=True)
    public = Path(run("mktemp", "-d", "/tmp/moorage-test-XXXXXXXX").strip())
    public.chmod(0o755)
    yield Shelf(folder, public, request)
    shutil.rmtree(public)
