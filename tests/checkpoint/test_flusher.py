"""The flusher and its pool, whether the node daemon or the library started it."""

import os
import signal
import socket
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import moorage
from moorage import CheckpointError
from moorage.checkpoint import launch
from moorage.checkpoint.flusher import JOB_SIGNALS
from moorage.protocol import flusher, packets
from tests.checkpoint.jobs import debris, flushers_of, has_ended, pool_bytes
from tests.checkpoint.states import bits, filled, restored_step, save
from tests.support import ROOT, wait_for


def test_state_far_larger_than_the_pool_streams_through_it(folder):
    state = {"wide": np.arange(500_000.0).reshape(1000, -1).T, "text": "x" * 200_000}
    with moorage.Checkpointer(folder, pool="128K") as ckpt:
        ckpt.save(1, state).wait("durable")
        assert 0 < pool_bytes(flushers_of()[0].pid) <= 128 << 10
    assert bits(moorage.load(folder)) == bits(state)


def test_six_thousand_arrays_save_and_restore_with_256_descriptors(folder, start):
    source = """
        state = {f"layer.{index}.weight": np.full(3, index) for index in range(6000)}
        fresh = {name: np.zeros(3, int) for name in state}
        with moorage.Checkpointer(folder) as ckpt:
            ckpt.save(1, state)
        with moorage.Checkpointer(folder) as ckpt:
            tell(ckpt.restore(fresh), all((fresh[name] == state[name]).all() for name in state))
    """
    assert start(source, folder, wrapper=["prlimit", "--nofile=256"]).finish().lines == ["1 True"]


def test_clients_share_one_bounded_pool_that_is_given_back(tmp_path, new_daemon, monkeypatch):
    daemon = new_daemon(pool_bytes=256 << 10)
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)

    def client(number):
        with moorage.Checkpointer(tmp_path / str(number)) as ckpt:
            ckpt.save(number, filled(number, 300_000)).wait("durable")
            return pool_bytes(daemon.flusher.pid)

    with ThreadPoolExecutor(5) as threads:
        assert 0 < max(threads.map(client, range(5))) <= 256 << 10
    assert [restored_step(tmp_path / str(n), 300_000) for n in range(5)] == list(range(5))
    wait_for(lambda: pool_bytes(daemon.flusher.pid) == 0, "the memory to be given back")


def test_client_keeps_to_its_own_share_of_the_daemons_pool(folder, daemon):
    with moorage.Checkpointer(folder, pool="64K") as ckpt:
        ckpt.save(1, filled(1, 100_000)).wait("durable")
        assert 0 < pool_bytes(daemon.flusher.pid) <= 64 << 10


def test_flusher_outlives_the_daemon_and_ends_with_its_last_client(folder, daemon):
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.restore({})
        daemon.stop()
        ckpt.save(1, filled(1)).wait("durable")
        assert flushers_of()[0].pid == daemon.flusher.pid
    assert daemon.flusher.wait(30) == 0


@pytest.mark.parametrize("answer", ["dead", "nothing", "refuse"])
def test_job_starts_its_own_flusher_and_says_so(folder, new_daemon, monkeypatch, capfd, answer):
    daemon = new_daemon(answer=answer)
    if answer == "dead":
        daemon.stop()
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
    monkeypatch.setattr(launch, "_DAEMON_WAIT_S", 0.2)
    save(folder, 1, {"a": 1})
    assert moorage.load(folder) == {"a": 1}
    (warning,) = capfd.readouterr().err.splitlines()
    assert "no flusher from the node daemon" in warning


def test_without_a_daemon_nothing_is_printed(folder, capfd):
    save(folder, 1, {"a": 1})
    assert capfd.readouterr() == ("", "")


def test_library_that_is_only_on_pythonpath_finds_its_flusher(folder, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    code = "import moorage, sys\nwith moorage.Checkpointer(sys.argv[1]) as c: c.save(1, {'a': 1})"
    path = os.pathsep.join([str(ROOT), str(Path(np.__file__).parents[1])])
    command = [tmp_path / "bare" / "bin" / "python", "-c", code, folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert moorage.load(folder) == {"a": 1}


def test_flusher_ignores_signals_meant_for_the_job(folder):
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.restore({})
        (own,) = flushers_of()
        for number in JOB_SIGNALS:
            own.send_signal(number)
        ckpt.save(1, {}).wait("durable")
        assert flushers_of() == [own]
        assert os.getsid(own.pid) != os.getsid(0)


def test_flusher_holds_none_of_the_jobs_pipes(folder):
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.restore({})
        pid = flushers_of()[0].pid
        assert {os.readlink(f"/proc/{pid}/fd/{fd}") for fd in (0, 1, 2)} == {os.devnull}


def test_flusher_that_dies_fails_its_save_and_is_replaced(folder, new_daemon, monkeypatch):
    daemon = new_daemon(trap=("die", "fsync:"))
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
    with moorage.Checkpointer(folder) as ckpt:
        with pytest.raises(CheckpointError, match=r"step 1 was not saved.*flusher ended"):
            ckpt.save(1, filled(1)).wait("durable")
        assert not debris(folder)
        daemon.stop()
        ckpt.save(2, filled(2))
    assert restored_step(folder) == 2


def test_flusher_that_dies_idle_costs_no_save(folder):
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, filled(1)).wait("durable")
        (own,) = flushers_of()
        own.send_signal(signal.SIGKILL)
        wait_for(lambda: has_ended(own) and not own.is_running(), "the flusher to be reaped")
        ckpt.save(2, filled(2))
    assert restored_step(folder) == 2


@pytest.mark.parametrize(
    ("packet", "reason"),
    [
        (b'{"type":"open","version":99}', "speaks version 99"),
        (b'{"type":"end"}', "must begin with"),
        (b"\xff garbage", "garbled"),
        (b" " * 20_000, "over 16384 bytes"),
    ],
    ids=["newer", "out of turn", "garbled", "oversized"],
)
def test_bad_client_is_refused_and_others_are_served(folder, tmp_path, daemon, packet, reason):
    fd = os.open(tmp_path, os.O_RDONLY)
    with daemon.new_client() as client:
        socket.send_fds(client, [packet], [fd])
        os.close(fd)
        assert reason in packets.receive(client, flusher.FROM_FLUSHER)[0].reason
    first = daemon.flusher
    save(folder, 1, {"a": 1})
    assert daemon.flusher is first
    assert moorage.load(folder) == {"a": 1}


def test_last_packets_of_a_client_that_died_with_some_unread_still_count(folder, daemon):
    (folder / ".moorage" / "attempt-000001").mkdir(parents=True)
    contents = b'{"tree": {"provider": "dict", "items": [["a", 1]]}, "arrays": {}, "aliases": {}}'
    fd = os.open(folder, os.O_RDONLY)
    with daemon.new_client() as client:
        packets.send(client, flusher.Open(flusher.VERSION), [fd])
        _, (pool,) = packets.receive(client, flusher.FROM_FLUSHER, max_fds=1)
        packets.send(client, flusher.Begin(1, 1, 0.0, []))
        grant = flusher.FROM_FLUSHER.decode(client.recv(1000, socket.MSG_PEEK))
        os.pwrite(pool, contents, grant.offsets[0])
        daemon.flusher.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, daemon.flusher.pid, os.WSTOPPED)
        packets.send(client, flusher.Filled([flusher.Chunk(0, 0, len(contents), grant.offsets[0])]))
        packets.send(client, flusher.End())
    os.close(fd)
    os.close(pool)
    daemon.flusher.send_signal(signal.SIGCONT)
    daemon.stop()
    daemon.flusher.wait(30)
    assert moorage.load(folder) == {"a": 1}


def test_flusher_run_by_hand_says_how_it_is_used():
    command = [sys.executable, "-m", "moorage.checkpoint.flusher", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")
