"""What is found of real processes on this machine. No page is moved."""

import mmap
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from moorage.daemons.node.tiers.census import Census
from moorage.daemons.node.tiers.holders import Holders
from moorage.daemons.node.tiers.orders import Orders, Step
from moorage.daemons.node.tiers.records import Input
from moorage.policies.tiers import Memory, Tiers
from tests.support import require, wait_for

MB = 1 << 20
ONE_NODE = Tiers({0: Memory(0, 1 << 30)}, ((0,),))
PROGRAM = """
import ctypes, os, sys, threading
{}
memory = b"x" * (32 << 20)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def run():
    with ExitStack() as programs:

        def start(code):
            argv, pipe = [sys.executable, "-S", "-c", PROGRAM.format(code)], subprocess.PIPE
            program = programs.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe))
            assert program.stdout.readline()
            return program.pid

        yield start


@pytest.fixture
def holders():
    yield (holders := Holders())
    holders.tend(())


def spaces(tiers=ONE_NODE, kind=None, holders=()):
    steps = (Step(os.getuid(), os.getpid(), kind),) if kind else ()
    (census := Census()).take(Orders(tiers, True, 0.05, MB, 0.2, "auto", 1, steps, holders))
    return {space.pid: space for space in census.spaces}


def hold(holders, job, path, bound):
    wanted = Input(os.getuid(), os.getgid(), (), "capacity", bytes(path))
    holders.start(job, wanted, bound, ())

    def said():
        holders.tend(range(9))
        (line,) = holders.sayings(job, [wanted])
        return "still being read" not in line and line

    return wait_for(said, "it to be read")


def test_threads_that_are_pinned_to_two_sockets_use_the_memory_of_both(run):
    require(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    first, second, *_ = os.sched_getaffinity(0)
    sockets = {n: Memory(n, 1 << 30, frozenset([cpu])) for n, cpu in enumerate((first, second))}
    pid = run(
        f"os.sched_setaffinity(0, [{second}])\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        f"os.sched_setaffinity(0, [{first}])"
    )
    assert spaces(Tiers(sockets, ((0, 1),)), "bandwidth")[pid].cpus == {first, second}


def test_local_policy_is_the_users_own_in_a_class_that_never_gets_it(run):
    require(os.uname().machine == "x86_64", "the number of set_mempolicy")
    pid = run("assert not ctypes.CDLL(None).syscall(238, 4, None, 0)")
    assert len(spaces(kind="latency")[pid].starts) >= 16
    assert len(spaces(kind="capacity")[pid].starts) == 0


def test_input_of_several_jobs_may_go_down_unless_somebody_else_has_mapped_it(holders, tmp_path):
    (path := tmp_path / "input").write_bytes(b"x" * 20 * MB)
    for job in (1, 2):
        hold(holders, job, path, 20 * MB)
    placing, other = spaces(holders=holders.holding()).values()
    assert (placing.is_only_held(0), len(other.starts)) == (True, 0)

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[0] == ord("x")
        placing, _ = spaces(holders=holders.holding()).values()
        assert not placing.is_only_held(0)


def test_file_counts_once_against_the_bound_and_again_when_it_is_replaced(holders, tmp_path):
    (path := tmp_path / "current").write_bytes(b"x" * MB)
    for job in (1, 2):
        assert hold(holders, job, path, MB).endswith("1.0 MiB in 1 file held")
    (tmp_path / "next").write_bytes(b"y" * MB)
    (tmp_path / "next").replace(path)
    assert hold(holders, 3, path, MB).endswith("it passes the site's bound")
    assert [holder.job for holder in holders.holding()] == [1, 2]


def test_input_that_has_had_no_turn_is_named(holders):
    (line,) = holders.sayings(1, [Input(0, 0, (), "short", b"/late")])
    assert line.startswith("/late: not held")
