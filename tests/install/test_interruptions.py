"""Scenario A2: installing twice at once, or half-way, leaves nothing for Slurm to include."""

import contextlib
import glob
import itertools
import os
import signal
import sys
import traceback

import pytest

from moorage.errors import MoorageError
from moorage.install import plugin
from tests.install.hosts import (
    ALL,
    CONFIG,
    DROP_IN,
    LUA_LINE,
    PLUGIN,
    RECORD,
    SCRIPT,
    SITE_SCRIPT,
)

CHANGES = {"os.chmod", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime"}


def in_child(act):
    if pid := os.fork():
        return pid
    try:
        act()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def killed_at(host, number, act):
    """SIGKILL just before that change to the host's files. False if there are fewer."""
    counted = itertools.count()

    def watch(event, arguments):
        # A chmod by descriptor falls between a draft's writing and its renaming.
        ours = event in CHANGES and (
            isinstance(arguments[0], int) or str(host.root) in str(arguments[0])
        )
        if ours and next(counted) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    status = status_of(in_child(lambda: (sys.addaudithook(watch), act())))
    assert status in (0, -signal.SIGKILL)
    return status != 0


def assert_slurm_sees_only_whole_files(host):
    # Python's glob passes over a leading dot, as Slurm's glob(3) does.
    included = set(glob.glob("*", root_dir=(host.root / DROP_IN).parent))
    assert included - {"zz-moorage.conf"} == {"pyxis.conf"}
    assert not glob.glob("**/*draft*", root_dir=host.root, recursive=True)
    assert host.read(SCRIPT) in (SITE_SCRIPT, f"{LUA_LINE}\n{SITE_SCRIPT}")
    if host.has(DROP_IN):
        assert host.read(DROP_IN).endswith("plugstack.conf\n")
        assert host.read(PLUGIN) in ("plugin", "newer")
    if LUA_LINE in host.read(SCRIPT):
        assert host.has("etc/moorage/moorage_submit.lua")


@pytest.mark.parametrize("killed", ["install", "upgrade", "uninstall"])
def test_a_run_killed_at_any_change_can_be_finished_or_undone(make_host, monkeypatch, killed):
    def prepared():
        monkeypatch.setattr(plugin, "files", lambda _: {"moorage.so": b"plugin"})
        host = make_host({"var/lib/other": ""})
        if killed != "install":
            host.install(*ALL, hook=True)
        if killed == "upgrade":
            monkeypatch.setattr(plugin, "files", lambda _: {"moorage.so": b"newer"})
            host.manual = {"share/man/man8/moorage.8": "a page"}
        return host

    def contents(host):
        return host.snapshot() | {RECORD: None}

    bare, whole = make_host({"var/lib/other": ""}).snapshot(), prepared()
    whole.install(*ALL, hook=True)
    for number, finish in ((n, finish) for n in itertools.count() for finish in (True, False)):
        host = prepared()
        act = host.uninstall if killed == "uninstall" else lambda h=host: h.install(*ALL, hook=True)
        if not killed_at(host, number, act):
            break
        assert_slurm_sees_only_whole_files(host)
        if finish:
            host.install(*ALL, hook=True)
            assert contents(host) == contents(whole), number
        host.uninstall()
        assert host.snapshot() == bare, number
    assert number > 10


@pytest.mark.parametrize("with_uninstalls", [False, True])
def test_many_runs_at_once_end_as_one_would(make_host, with_uninstalls):
    host, alone = make_host({"var/lib/other": ""}), make_host({"var/lib/other": ""})
    bare = host.snapshot()
    alone.install(*ALL, hook=True)
    gate, opener = os.pipe()

    def at_the_gate(act):
        os.close(opener)
        os.read(gate, 1)
        for _ in range(5):
            act()

    acts = [lambda role=role: host.install(role, hook=True) for role in ALL * 2]
    acts += [host.uninstall] * 2 * with_uninstalls
    children = [in_child(lambda act=act: at_the_gate(act)) for act in acts]
    os.close(opener)
    os.close(gate)
    assert [status_of(child) for child in children] == [0] * len(acts)
    assert_slurm_sees_only_whole_files(host)
    if not with_uninstalls:
        assert host.snapshot() | {RECORD: None} == alone.snapshot() | {RECORD: None}
    host.uninstall()
    assert host.snapshot() == bare


def test_a_write_that_fails_names_the_file_and_loses_nothing(host, monkeypatch):
    bare = host.snapshot()

    def full(fd):
        with contextlib.suppress(OSError):
            if "job_submit" not in os.readlink(f"/proc/self/fd/{fd}"):
                return
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(MoorageError, match=r"job_submit\.lua: No space left"):
            host.install(*ALL, hook=True)
    assert (host.read(SCRIPT), host.has(CONFIG)) == (SITE_SCRIPT, True)
    host.uninstall()
    assert host.snapshot() == bare
