"""Turns among one user's processes, with no node daemon."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from moorage.offload.turns import Turns, devices, gate, lines
from moorage.protocol import offload as wire
from moorage.protocol import packets
from tests.cluster import PROGRAMS
from tests.offload.transfers import Transfers
from tests.support import require, wait_for


@pytest.fixture
def device(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return random.SystemRandom().randrange(1 << 40, 1 << 60)


@pytest.fixture
def transfers(tmp_path):
    return Transfers(tmp_path)


@pytest.fixture
def start(device, transfers):
    started = []

    def start():
        argv = [sys.executable, PROGRAMS / "take_turns.py", str(device), transfers.path]
        started.append(subprocess.Popen(argv))
        transfers.wait_more(started[-1].pid, 1)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def is_hosted(device):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        return probe.connect_ex(lines.own_address(device, 0)) == 0


def test_processes_take_turns_and_outlive_the_one_that_keeps_the_queue(start, transfers):
    first, *_ = start(), start(), start()
    transfers.wait_turns(3)

    first.kill()
    first.wait()

    transfers.wait_turns(2)


@pytest.mark.parametrize("stopped", [0, 1], ids=["host", "guest"])
def test_stopped_process_stalls_the_others_once_and_rejoins(start, transfers, stopped):
    processes = [start(), start(), start()]

    processes[stopped].send_signal(signal.SIGSTOP)
    # A stall at each of these would take minutes.
    transfers.wait_more(processes[2].pid, 100, timeout_s=20)
    transfers.wait_turns(2)

    processes[stopped].send_signal(signal.SIGCONT)
    transfers.wait_turns(3)


def test_lone_process_asks_once_and_gives_way_when_it_is_idle(device, start, monkeypatch):
    said, say = [], lines.Line.say

    def note(line, word):
        if line._sock.getpeername().decode() == lines.own_address(device, 0):
            said.append(word)
        say(line, word)

    monkeypatch.setattr(lines.Line, "say", note)
    one, another = Turns(device), Turns(device)
    for _ in range(1000):
        with one.held(), another.held():
            pass
    assert said == ["want", "taken"]

    start()

    wait_for(lambda: said == ["want", "taken", "given"], "the turn to be given")


def test_socket_goes_with_the_last_user_though_a_forked_child_lives(device):
    closed, forgotten = Turns(device), Turns(device)
    with closed.held():
        pass
    ours, theirs = packets.pair()
    if not (child := os.fork()):
        try:
            with forgotten.held():
                theirs.send(b"went ahead")
            time.sleep(60)
        finally:
            os._exit(0)
    try:
        ours.settimeout(5)
        assert ours.recv(100) == b"went ahead"
        closed.close()
        assert is_hosted(device)
        del forgotten
        wait_for(lambda: not is_hosted(device), "the socket to close", 20)
        with closed.held():
            pass
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        ours.close()
        theirs.close()


def test_transfer_goes_ahead_when_its_turn_never_comes(monkeypatch):
    monkeypatch.setattr(gate, "_PATIENCE_S", 0.01)

    with gate.Gate():
        pass


@pytest.mark.parametrize(
    ("under_way", "quantum_s", "lease_s"), [(2, 60, 60), (4, 0, 0.01)], ids=["few", "hung"]
)
def test_turn_is_kept_neither_for_few_transfers_nor_for_hung_ones(
    monkeypatch, under_way, quantum_s, lease_s
):
    monkeypatch.setattr(gate, "LEASE_S", lease_s)
    held, began = gate.Gate(), time.monotonic()
    held.open()

    with contextlib.ExitStack() as transfers:
        for _ in range(under_way):
            transfers.enter_context(held)
        held.wind_down(began + quantum_s)

    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("kind", "switch", "takes_turns"),
    [("xfs", "", True), ("lustre", "", False), ("xfs", "off", False), ("lustre", "all", True)],
)
def test_no_turns_are_taken_on_a_network_file_system_or_when_switched_off(
    device, tmp_path, monkeypatch, kind, switch, takes_turns
):
    monkeypatch.setenv("MOORAGE_OFFLOAD_TURNS", switch)
    monkeypatch.setattr(devices, "_MOUNTS", tmp_path / "mountinfo")
    devices._MOUNTS.write_text(
        "21 1 0:44 / /home rw - nfs4 home:/ rw\n"
        f"22 1 {os.major(device)}:{os.minor(device)} / /scratch rw shared:1 - {kind} source rw\n"
    )
    turns = Turns(device)

    with turns.held():
        assert is_hosted(device) == takes_turns


def test_garbled_host_is_passed_over(device):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(lines.own_address(device, 0))
        listener.listen()
        found = []
        search = lines.Lines(device)
        thread = threading.Thread(target=lambda: found.append(search.best()))
        thread.start()
        with listener.accept()[0] as sock:
            sock.send(b"{")
            thread.join()
        found[0].say("want")
        assert found[0].hear(20) == "granted"
        search.close()


def test_another_user_is_neither_host_nor_guest(device):
    require(os.geteuid() == 0, "root, to act as another user")
    taken, ours = lines.own_address(device, 0), lines.own_address(device, 1)
    stranger = (
        "import os, socket, sys\n"
        "os.setuid(1)\n"
        "host, guest = (socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in 'ab')\n"
        f"host.bind({taken!r}); host.listen(); print(flush=True); input()\n"
        f"guest.connect({ours!r}); print(host.accept()[0].recv(99), guest.recv(99))\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", stranger], **pipes) as process:
        process.stdout.readline()
        turns = Turns(device)
        with turns.held(), packets.connect(ours, 20) as sock:
            packets.send(sock, wire.Hello(wire.VERSION, device))
            assert packets.receive(sock, wire.TO_JOB)[0].gives_turns

        assert process.communicate("\n", timeout=20)[0] == "b'' b''\n"
