"""Real job processes, alone or under mpirun, and what they leave in a folder."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.support import require, wait_for

_PRELUDE = """\
import os, signal, sys, time
import numpy as np
import moorage
folder = sys.argv[1]
def tell(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""
_MPI_PRELUDE = """\
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank = comm.rank
if os.environ.get("SOCKETS"):
    os.environ["MOORAGE_SOCKET"] = os.environ["SOCKETS"].split(",")[rank]
"""
_MPI_ENVIRONMENT = {
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# mpirun listens on every address, so where that is allowed it gets a network with loopback alone.
_PRIVATE_NETWORK = """
import ctypes, fcntl, os, socket, struct, sys
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def torchrun(ranks):
    """A `wrapper` for a Job."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    meeting = ["--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    private = [sys.executable, "-c", _PRIVATE_NETWORK]
    return ["env", "GLOO_SOCKET_IFNAME=lo", *private, *launcher, *meeting]


class Job:
    """Its source may use `folder` (the first argument), `tell`, and with ranks `comm`, `rank`."""

    def __init__(self, home, source, arguments, ranks=None, env=None, wrapper=()):
        home.mkdir()
        script = home / "job.py"
        script.write_text(_PRELUDE + (_MPI_PRELUDE if ranks else "") + textwrap.dedent(source))
        command = [*wrapper, sys.executable, script, *arguments]
        if ranks:
            require(shutil.which("mpirun"), "Open MPI")
            command = ["mpirun", "--oversubscribe", "-n", ranks, *command]
            command = [sys.executable, "-c", _PRIVATE_NETWORK, *command]
        self._out, self._err = home / "out", home / "err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, "OMP_NUM_THREADS": "1", **_MPI_ENVIRONMENT, **(env or {})},
            )

    @property
    def lines(self):
        return self._out.read_text().splitlines()

    @property
    def errors(self):
        return self._err.read_text()

    def told(self, word):
        """The rest of each line that begins with `word`."""
        return [line.partition(" ")[2] for line in self.lines if line.split()[:1] == [word]]

    def wait_until_told(self, word, times=1):
        def has_told():
            ended = self.process.poll() is not None
            found = self.told(word)
            assert len(found) >= times or not ended, self.errors
            return len(found) >= times and found

        return wait_for(has_told, f"the job to say {word}")

    def finish(self, status=0, timeout_s=60):
        assert self.process.wait(timeout_s) == status, self.errors
        return self

    def end(self):
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
            self.process.wait()


def flushers_of(pid=None):
    """The flushers that a process, by default this one, has started itself."""
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "moorage.checkpoint.flusher" in child.cmdline():
                found.append(child)
    return found


def pool_bytes(pid):
    """The memory that a flusher's pool really holds."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if link.exists() and "moorage-pool" in os.readlink(link):
            return link.stat().st_blocks * 512
    raise AssertionError("the flusher has no pool")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def checkpoints(folder):
    return sorted(folder.glob("checkpoint-??????-??????"))


def debris(folder):
    """Shard files outside any checkpoint."""
    return list(folder.glob(".moorage/**/rank-*"))


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
