"""Oversized and garbled messages are refused, and the daemons go on."""

import asyncio
import contextlib
import os
import socket
import struct

import msgspec
import psutil
import pytest

from moorage import config
from moorage.protocol import cluster as wire
from moorage.protocol import packets
from moorage.protocol.link import LINK_ERRORS
from tests.support import wait_for

GARBLED = [
    b"\xff\xfe\x00",
    b"{",
    b"[" * 10000,
    b'{"type": "hello"}',
    b'{"type": "hello", "version": "one", "role": "notices"}',
    b'{"type": "hello", "version": 1, "role": "root"}',
    b'{"type": "progress", "save_s": 1}',
    b" " * 100_000,
]

pytestmark = pytest.mark.one_release


def assert_still_hands_over(cluster, victim, pids):
    assert {name: cluster.sandbox.pid(name) for name in pids} == pids
    cluster.urgent().wait("COMPLETED")
    assert "lost no work" in victim.log


def pids_of(cluster):
    return {name: cluster.sandbox.pid(name) for name in ("planner", "node.n1", "node.n2")}


def test_node_daemon_refuses_bad_packets_and_stray_descriptors(cluster):
    victim, pids = cluster.counter("-N2"), pids_of(cluster)
    daemon = psutil.Process(pids["node.n1"])
    descriptors = daemon.num_fds()
    path = str(cluster.sandbox.folder / "run" / "n1" / "node.sock")

    for packet, fds in [*((packet, []) for packet in GARBLED), (b"{}", [0, 1, 2])]:
        with packets.connect(path, 30) as sock:
            socket.send_fds(sock, [packet], fds)
            assert sock.recv(4096).startswith(b'{"type":"refused"')
            assert sock.recv(4096) == b""
    wait_for(lambda: daemon.num_fds() <= descriptors, "its descriptors to be closed")
    with packets.connect(path, 30):
        assert_still_hands_over(cluster, victim, pids)


def test_jobs_claims_are_capped_and_a_bad_one_ends_only_its_connection(start_cluster):
    cluster = start_cluster(site={"saves": {"max_time": "40s"}})
    script = """python - <<'END'
import os, time
from moorage.protocol import packets
def connect():
    sock = packets.connect(os.environ["MOORAGE_SOCKET"], 60)
    sock.send(b'{"type": "hello", "version": 99, "role": "notices", "new": 1}')
    print(sock.recv(999).decode(), flush=True)
    return sock
bad, bold = connect(), connect()
bad.send(b'{"type": "progress", "save_s": -1}')
bold.send(b'{"type": "progress", "save_s": 1e9, "durable_at": 9e9}')
print(bad.recv(999).decode(), flush=True)
time.sleep(300)
END"""
    job = cluster.sbatch(script, "--ckpt-dir=c").wait_log("refused").wait_why("a save takes 40 s")

    assert job.log.count('{"type":"welcome","version":1}') == 2
    wait_for(lambda: cluster.reported(job.id).unsaved_seconds > 1, "its checkpoint to age")


def test_planner_refuses_bad_frames(cluster):
    victim, pids = cluster.counter("-N2"), pids_of(cluster)
    address = ("127.0.0.1", config.load(cluster.sandbox.config_path).planner.port)
    greeting = b"moorage1" + bytes(16)

    for sent in [
        b"GET / HTTP/1.1\r\n\r\n" + bytes(16),
        greeting + struct.pack("!II", 2**32 - 1, 2**32 - 1),
        greeting + struct.pack("!II", 10, 1 << 20),
        greeting + struct.pack("!II", 10, 2) + b"MUNGE:xxx:{}",
        greeting + struct.pack("!II", 0, 0),
    ]:
        with socket.create_connection(address, 30) as sock, contextlib.suppress(ConnectionError):
            sock.sendall(sent)
            assert len(sock.makefile("rb").read()) == len(greeting)
    with socket.socket(type=socket.SOCK_DGRAM) as nudger:
        for _ in range(2000):
            nudger.sendto(os.urandom(1000), address)

    log = cluster.daemon_log("planner")
    assert "is too large" in log and "MUNGE:" in log and "does not speak" in log
    with socket.create_connection(address, 30):
        assert_still_hands_over(cluster, victim, pids)


class Nonsense(msgspec.Struct, tag="report"):
    jobs: str = "none"


@pytest.mark.parametrize("fault", ["altered", "replayed", "garbled"])
def test_authenticated_peer_is_dropped_for_a_bad_frame(cluster, fault):
    async def attempt():
        link = await wire.dial(config.load(cluster.sandbox.config_path), "n9")
        write = link._writer.write
        link._writer.write = {
            "altered": lambda frame: write(frame.replace(b'"obeyed":1', b'"obeyed":2')),
            "replayed": lambda frame: write(frame * 2),
            "garbled": write,
        }[fault]
        await link.send(Nonsense() if fault == "garbled" else wire.Report(0, 1, ()))
        with contextlib.closing(link), pytest.raises(LINK_ERRORS):
            while True:
                await link.receive(wire.ORDERS)

    asyncio.run(attempt())
    wait_for(lambda: "refused 127.0.0.1" in cluster.daemon_log("planner"), "the refusal")
    assert cluster.sandbox.status().nodes_connected == 2
