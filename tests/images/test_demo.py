"""The main job, with the daemons and every job in images."""

import json
import shutil

import pytest

from moorage.demo import images
from moorage.demo.whereabouts import Whereabouts
from moorage.demo.workload import URGENT
from tests.images.shelf import MARKS, need_runtime
from tests.support import moorage, require

pytestmark = MARKS


@pytest.mark.lasts(300)
def test_demo_is_on_time_and_its_victims_lose_nothing(shelf, tmp_path):
    require(shutil.which("sbatch"), "Slurm")
    given = [f"--{kind}-image={shelf.image(kind)}" for kind in ("runtime", "workload")]
    done = moorage("demo", "--containers", *given, "--json", f"--dir={tmp_path}")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    checks = {check["name"]: check["detail"] for check in report["checks"] if check["passed"]}
    assert set(checks) == {"on_time", "nothing_repeated", "bit_equal", "in_images"}
    assert "1 of 1 planners, 8 of 8 node daemons" in checks["in_images"]
    victims = {victim["name"]: victim["notified"] for victim in report["moorage"]["victims"]}
    assert victims == {"train": True, "solver": True}
    assert set(shelf.report("workload")["contents"]) >= {"torch", "mpi4py", "mpi", "moorage"}


def test_task_on_the_host_fails_the_check():
    class Queue:
        folder = "jobs"

        def __init__(self):
            self.entries = {"urgent": type("Entry", (), {"task": URGENT})}

        def places(self, _task):
            return ["mnt:[1]", "host"]

    whereabouts = Whereabouts()
    whereabouts.read_jobs(Queue())
    check = whereabouts.check()
    assert not check.passed
    assert "1 of 2 tasks" in check.detail


def test_images_are_built_once_for_each_state_of_the_code(tmp_path, monkeypatch):
    need_runtime()
    built = []

    def make(kind, _base, path):
        built.append(kind)
        path.touch()
        return str(path)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(images, "_make", make)
    monkeypatch.setattr(images.bases, "can_bootstrap", lambda: True)
    first = images.obtain(images.Wanted())
    assert images.obtain(images.Wanted()) == first
    assert built == ["base", "runtime", "workload"]
    monkeypatch.setattr(images.wheel, "digest", lambda: "other code")
    second = images.obtain(images.Wanted())
    assert set(tmp_path.rglob("*.sif")) == {second.runtime, second.workload}
    assert second != first


def test_missing_image_is_named_before_anything_starts():
    need_runtime()
    require(shutil.which("sbatch"), "Slurm")
    done = moorage("demo", "--workload-image=absent.sif")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "moorage: --workload-image=absent.sif: no such file\n"
