"""The real runtime image: what it holds, and how signals reach into it."""

import os
import signal
import subprocess
from urllib.parse import urlsplit

from moorage import config
from moorage.images import contents, settings
from moorage.slurm import in_image
from tests.images.shelf import MARKS, run

pytestmark = MARKS


def test_image_has_this_slurm_and_nothing_that_the_build_borrowed(shelf):
    report = shelf.report("runtime")
    assert (report["contents"]["slurm"], report["warnings"]) == (contents.slurm_release(), [])

    inside = (in_image.find_runtime(), "--silent", "exec", "--no-privs", "--no-home", "--cleanenv")
    inside += (shelf.image("runtime"), "sh", "-c")
    borrowed = {urlsplit(source.uri).netloc for source in settings.apt_sources()} - {""}
    borrowed |= {"PIP_", "find-links", "Acquire::"}
    search = "find /etc/apt /var/lib/apt /var/log /.singularity.d/env /root -type f -exec cat {} +"
    text = run(*inside, f"{search} 2>/dev/null; env", errors="replace")
    assert "install python3-venv" in text
    assert not [word for word in borrowed if word in text]
    stray = "/mnt/* /etc/munge/* /etc/pip.conf /root/.cache /usr/local/share/ca-certificates/*"
    assert run(*inside, f"ls -d {stray} 2>/dev/null || true") == ""


def test_hup_and_term_reach_a_daemon_once(shelf, public_folder):
    table = {"cluster": {"slurm_user": str(os.geteuid())}}
    site = config.from_table(table | {"planner": {"state_dir": str(public_folder)}}, "the test")
    argv = in_image.command(
        site,
        in_image.find_runtime(),
        shelf.image("runtime"),
        ["daemon", "planner"],
        config_path=public_folder / "moorage.toml",
    )
    # Signals that arrive together count once, so it also says who sent each.
    listen = """if True:
        import os, signal
        numbers = {signal.SIGHUP, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready", flush=True)
        while (got := signal.sigwaitinfo(numbers)).si_signo != signal.SIGTERM:
            print("HUP from the runtime:", got.si_pid == os.getppid(), flush=True)
        print(signal.sigtimedwait(numbers, 0.5))
        raise SystemExit(7)
    """
    argv[argv.index("-m") :] = ["-c", listen]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, cwd="/") as main:
        try:
            assert main.stdout.readline() == "ready\n"
            main.send_signal(signal.SIGHUP)
            assert main.stdout.readline() == "HUP from the runtime: True\n"
        finally:
            main.terminate()
        assert main.stdout.read() == "None\n"
    assert main.returncode == 7
