"""examples/workflow, both ways, with an urgent job in the middle of the ensemble."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from tests.cluster import Job
from tests.images.shelf import MARKS, run
from tests.support import ROOT, wait_for

pytestmark = MARKS

EXAMPLE = ROOT / "examples" / "workflow"
STEPS, PAUSE_AT = 4000, 2500
OUTPUTS = ["initial.npy", "member-0.npy", "member-1.npy", "summary.json"]
TICK = "            ckpt.tick(step + 1, state)\n"
# So that the urgent job finds the members at work, however slow the machine is.
PAUSE = f"""\
            while step + 1 == {PAUSE_AT} and not os.path.exists("go"):
                assert os.path.isdir("/.singularity.d")
                Path(f"paused-{{number}}").touch()
                __import__("time").sleep(0.05)
                ckpt.tick(step + 1, state)
"""


@pytest.fixture
def folder(cluster, monkeypatch):
    folder = cluster.work / "workflow"
    shutil.copytree(EXAMPLE, folder)
    program = folder / "forecast.py"
    program.write_text(program.read_text().replace(TICK, TICK + PAUSE))
    cluster.env["FORECAST_STEPS"] = str(STEPS)
    monkeypatch.setenv("FORECAST_STEPS", str(STEPS))
    yield folder
    print(logs(folder))


@pytest.fixture
def image(shelf):
    """The forecast needs only NumPy and Moorage, which the smaller image has too."""
    return shelf.image("runtime")


def logs(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("logs/**/*.*")))


def preempt_one_member(cluster, folder, is_alive=lambda: True):
    def both_paused():
        assert is_alive()
        return len(list(folder.glob("paused-*"))) == 2

    wait_for(both_paused, "both members", 240)
    wait_for(lambda: len(cluster.sandbox.status().checkpointing) == 2, "the planner to know them")
    cluster.urgent("-N1").wait("COMPLETED")
    assert not (folder / "results" / "summary.json").exists()
    (folder / "go").touch()


def check_outputs(cluster, folder, tmp_path):
    said, results = logs(folder), folder / "results"
    assert sorted(path.name for path in results.iterdir()) == OUTPUTS
    assert Counter(re.findall(r"^wrote results/(\S+)", said, re.M)) == dict.fromkeys(OUTPUTS, 1)
    assert sorted(map(int, re.findall(r"starts at step (\d+)", said))) == [0, 0, PAUSE_AT]
    assert "notice of preemption" in said
    # Four jobs and the urgent one: Slurm restarted the victim, and nobody submitted it again.
    jobs = cluster.out(
        "squeue", "-h", "-r", "-t", "all", "-O", "State:0 ,RestartCnt:0"
    ).splitlines()
    assert Counter(jobs) == {"COMPLETED 0": 4, "COMPLETED 1": 1}

    ends = []
    for number in (0, 1):
        out = tmp_path / f"{number}.npy"
        member = (EXAMPLE / "forecast.py", "member", number, results / "initial.npy", out)
        run("env", f"MOORAGE_CKPT_DIR={tmp_path}/ckpt{number}", sys.executable, *member)
        assert out.read_bytes() == (results / f"member-{number}.npy").read_bytes()
        ends.append(np.load(out))
    assert json.loads((results / "summary.json").read_text())["mean"] == pytest.approx(
        np.mean(ends)
    )


def test_sbatch_dependencies_survive_a_preemption(image, cluster, folder, tmp_path):
    last = cluster.out("./submit.sh", image, 2, cwd=folder)
    assert "an earlier run's" in cluster.run("./submit.sh", image, cwd=folder).stderr
    preempt_one_member(cluster, folder)
    Job(cluster, last, folder).wait("COMPLETED", 180)
    check_outputs(cluster, folder, tmp_path)


@pytest.fixture
def snakemake(tmp_path):
    """Apart from the tests' own packages, some of which it would hold back."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "venv" / "bin" / "python")
    run(*pip, "install", "--no-compile", "-r", EXAMPLE / "requirements.txt")
    return tmp_path / "venv" / "bin" / "snakemake"


@pytest.mark.thorough
def test_snakemake_profile_survives_a_preemption(snakemake, image, cluster, folder, tmp_path):
    argv = [snakemake, "--profile=profile", "--slurm-init-seconds-before-status-checks=1"]
    argv += ["--config", f"image={image}", "members=2"]
    environment = cluster.env | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    # Each job starts Snakemake twice.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with (
        (tmp_path / "said").open("w") as said,
        subprocess.Popen(argv, cwd=folder, env=environment, stdout=said, stderr=said) as process,
    ):
        try:
            preempt_one_member(cluster, folder, lambda: process.poll() is None)
            assert process.wait(600) == 0
        finally:
            process.kill()
            print((tmp_path / "said").read_text())
    check_outputs(cluster, folder, tmp_path)
