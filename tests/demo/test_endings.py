"""Every way that the demo ends but the good one, which test_packaging.py runs from a wheel."""

import json
import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from moorage.cli import main
from moorage.demo import report, requirements, schedulers, story
from tests.support import moorage, require, wait_for


@pytest.fixture
def equipped():
    require(shutil.which("sbatch"), "Slurm")
    require(find_spec("torch") and find_spec("mpi4py"), "the demo extra")


@pytest.fixture
def temporary(tmp_path):
    """The demo's TMPDIR. Deleting it ends a sandbox that a failed test has left."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


def processes_in(folder):
    """A sandbox's daemons and jobs all work in its folder."""
    return [
        process
        for process in psutil.process_iter(["cwd"])
        if Path(process.info["cwd"] or "/").is_relative_to(folder)
    ]


def with_broken(package, module, tmp_path, temporary):
    """An environment in which `package` is installed, but `module` of it fails to load."""
    folder = tmp_path / "site" / package
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text("class rc: pass\n")
    (folder / f"{module}.py").write_text("raise ImportError('a library is gone')\n")
    return {**os.environ, "PYTHONPATH": str(folder.parent), "TMPDIR": str(temporary)}


@pytest.mark.usefixtures("equipped")
@pytest.mark.parametrize(
    ("number", "sign"),
    [
        pytest.param(signal.SIGINT, "*/moorage/jobs/gate", id="Ctrl-C while jobs run"),
        pytest.param(signal.SIGTERM, "*/moorage/log/slurmctld.log", id="TERM while it comes up"),
    ],
)
def test_signal_leaves_no_process_and_no_folder(temporary, number, sign):
    with subprocess.Popen(
        [sys.executable, "-m", "moorage", "demo", "--json"],
        env={**os.environ, "TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell starts its background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        try:
            wait_for(lambda: any(temporary.glob(sign)), sign, timeout_s=200)
            assert processes_in(temporary)
        finally:
            # To the whole group, as a terminal does.
            os.killpg(demo.pid, number)
        assert demo.communicate() == (b"", b"")
    assert demo.returncode == 128 + number
    wait_for(lambda: not processes_in(temporary), "the sandbox's supervisor to exit", 5)
    assert list(temporary.iterdir()) == []


@pytest.mark.usefixtures("equipped")
def test_job_that_fails_ends_the_demo_which_keeps_and_names_its_logs(tmp_path, temporary):
    done = moorage("demo", "--json", env=with_broken("torch", "__init__", tmp_path, temporary))
    (kept,) = temporary.iterdir()
    assert (done.returncode, done.stdout) == (1, "")
    assert "job train ended as FAILED" in done.stderr
    assert "a library is gone" in done.stderr
    assert f"logs are in {kept}\n" in done.stderr
    wait_for(lambda: not processes_in(temporary), "the sandbox's supervisor to exit", 5)


def test_failed_check_exits_1_with_the_figures_and_the_reason(tmp_path, monkeypatch, capsys):
    victim = report.Victim("train", "1", 1, True, 3, 0.8, "abc")
    monkeypatch.setattr(requirements, "check", lambda: None)
    monkeypatch.setattr(schedulers.Sandbox, "up", lambda *args, **options: None)
    monkeypatch.setattr(story, "_play", lambda *args: report.Outcome(1, (victim,), 3, 0.8, 20))
    monkeypatch.setattr(story, "_run_unbroken", lambda *args: {"train": "abc"})
    monkeypatch.setattr(sys, "argv", ["moorage", "demo", "--json", f"--dir={tmp_path}"])
    with pytest.raises(SystemExit, match=r"^1$"):
        main.main()
    out, err = capsys.readouterr()
    assert json.loads(out)["passed"] is False
    assert "the demo failed: train had a notice, and still repeated 3" in err


@pytest.mark.parametrize("package", ["torch", "mpi4py"])
def test_missing_extra_gives_its_install_line(package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(sys, "argv", ["moorage", "demo"])
    with pytest.raises(SystemExit, match=r"^1$"):
        main.main()
    said = capsys.readouterr().err
    assert package in said.splitlines()[0]
    assert "pip install '.[demo]'" in said


@pytest.mark.usefixtures("equipped")
def test_missing_slurm_is_named(tmp_path):
    done = moorage("demo", env={**os.environ, "PATH": str(tmp_path)})
    assert (done.returncode, done.stdout) == (1, "")
    assert "is not installed; on Debian: apt-get install slurmctld" in done.stderr


@pytest.mark.usefixtures("equipped")
def test_missing_mpi_is_named(tmp_path, temporary):
    done = moorage("demo", env=with_broken("mpi4py", "MPI", tmp_path, temporary))
    assert (done.returncode, done.stdout) == (1, "")
    assert "no MPI library; on Debian: apt-get install openmpi-bin" in done.stderr
    assert list(temporary.iterdir()) == []


@pytest.mark.usefixtures("equipped")
def test_folder_that_holds_something_is_refused_and_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    done = moorage("demo", "--dir", tmp_path)
    assert done.returncode == 2
    assert "not empty" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
