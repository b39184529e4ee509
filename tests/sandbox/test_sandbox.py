"""`moorage sandbox`, as it is typed."""

import contextlib
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from moorage.sandbox.cluster import Sandbox
from tests.cluster import as_user
from tests.support import moorage, require, wait_for

pytestmark = pytest.mark.slurm

# Leaves a daemon behind that Slurm loses track of, and that ignores TERM.
MESSY_JOB = "setsid -f sh -c 'trap \"\" TERM; exec sleep 3000'; srun sleep 3000"


@pytest.fixture
def box(public_folder):
    require(shutil.which("sbatch"), "Slurm")
    yield public_folder / "box"
    for marker in public_folder.rglob("sandbox.json"):
        Sandbox(marker.parent).down()


def processes_of(folder):
    supervisor = psutil.Process(Sandbox(folder).pid("munged")).parent()
    return [supervisor, *supervisor.children(recursive=True)]


def ask_each(processes, question):
    """Short-lived processes, such as the planner's squeue, end while they are being asked."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield question(process)


def sleepers(folder):
    return list(ask_each(processes_of(folder), psutil.Process.name)).count("sleep")


def addresses_of(processes):
    listening = (psutil.CONN_LISTEN, psutil.CONN_NONE)
    held = ask_each(processes, lambda process: process.net_connections("inet"))
    sockets = [each for connections in held for each in connections]
    return {each.laddr.ip for each in sockets if each.status in listening}


def still_running(processes):
    alive = psutil.wait_procs(processes, timeout=0.5)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def exercise(folder, run):
    """Up, a hand-over, and down with a job running."""
    assert run("sandbox", "up", folder, "--nodes", "2").returncode == 0

    def inside(*argv):
        done = run("sandbox", "exec", folder, "--", *argv)
        assert done.returncode == 0, done.stderr
        return done.stdout

    inside("sbatch", "-N2", "-o/dev/null", "--ckpt-command=true", "--wrap", MESSY_JOB)
    wait_for(lambda: "command" in inside("moorage", "status"), "the job")
    assert inside("srun", "--urgent=1m", "-N2", "printenv", "SLURMD_NODENAME").split() in (
        ["n1", "n2"],
        ["n2", "n1"],
    )
    assert "it saved a checkpoint" in inside("moorage", "why", "1")
    # The queue lists a step before its tasks have started.
    wait_for(lambda: "1.0" in inside("squeue", "-hs"), "the job to run again")
    wait_for(lambda: sleepers(folder) >= 3, "its two tasks and its stray daemon")
    processes = processes_of(folder)
    assert addresses_of(processes) == {"127.0.0.1"}

    assert run("sandbox", "down", folder).returncode == 0
    assert still_running(processes) == []


@pytest.mark.lasts(20)
def test_sandbox_stays_on_loopback_and_down_leaves_no_process(box):
    exercise(box, lambda *args: moorage(*args, cwd=box.parent))


@pytest.mark.lasts(20)
def test_ordinary_user_can_run_a_sandbox(box, public_python):
    box.mkdir()
    shutil.chown(box, "daemon")

    def run(*args):
        argv = [public_python, "-m", "moorage", *args]
        options = {"cwd": box, "env": {"PATH": "/usr/bin:/bin"}, **as_user("daemon")}
        return subprocess.run(argv, capture_output=True, text=True, **options)

    exercise(box, run)


@pytest.mark.one_release
def test_host_whose_name_is_not_127_0_0_1(box):
    require(os.geteuid() == 0 and shutil.which("unshare"), "root, for a private host name")
    rename = (
        "import os, socket, sys; socket.sethostname('127.0.1.1'); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )

    def run(*args):
        argv = ["unshare", "--uts", sys.executable, "-c", rename, sys.executable, "-m", "moorage"]
        return subprocess.run([*argv, *args], capture_output=True, text=True, cwd=box.parent)

    exercise(box, run)


@pytest.mark.one_release
def test_folder_too_long_for_a_socket_and_with_spaces(box):
    folder = box / ("a long name " * 10)
    exercise(folder, lambda *args: moorage(*args, cwd=box.parent))

    assert not os.path.lexists(Sandbox(folder).layout.root)


@pytest.mark.one_release
def test_sandbox_can_be_brought_up_again_and_keeps_the_users_files(box):
    box.mkdir()
    (box / "notes.txt").write_text("mine")
    assert moorage("sandbox", "up", box, "--nodes=1").returncode == 0
    twice = moorage("sandbox", "up", box)
    assert (twice.returncode, "already up" in twice.stderr) == (2, True)
    assert moorage("sandbox", "exec", box, "--", "sh", "-c", "exit 7").returncode == 7
    assert moorage("sandbox", "exec", box, "--", "no-such-program").returncode == 2
    for _ in range(2):
        assert moorage("sandbox", "down", box).returncode == 0
    assert "the sandbox is down" in moorage("sandbox", "exec", box, "--", "sinfo").stderr

    assert moorage("sandbox", "up", box, "--nodes=3").returncode == 0
    assert moorage("sandbox", "exec", box, "--", "sinfo", "-ho%D").stdout == "3\n"
    assert (box / "notes.txt").read_text() == "mine"


@pytest.mark.one_release
def test_deleting_the_folder_ends_the_sandbox(box):
    Sandbox.up(box, 1)
    processes = processes_of(box)
    shutil.rmtree(box)

    wait_for(lambda: not still_running(processes), "its processes to end")


@pytest.mark.one_release
def test_bad_input_is_refused_and_nothing_is_lost(box):
    (box / "etc").mkdir(parents=True)
    (box / "site.toml").write_text('[victims]\nmin_run_time = "5x"\n')
    for args, reason in [
        (["up", box], "already holds etc/"),
        (["up", box / "new", "--nodes=0"], "1 to 64 nodes"),
        (
            ["up", box / "new", "--config", box / "site.toml"],
            "victims.min_run_time: 5x: not a time",
        ),
        (["up", box / "site.toml"], "File exists"),
        (["down", box], "not a sandbox"),
    ]:
        done = moorage("sandbox", *args)
        assert (done.returncode, reason in done.stderr) == (2, True), done.stderr
    assert sorted(os.listdir(box)) == ["etc", "site.toml"]
