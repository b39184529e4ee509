"""Brings a sandbox up and down, and gives the environment that points Slurm's commands at it."""

import contextlib
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import msgspec
import psutil

from moorage import config
from moorage.errors import BadInputError, MoorageError
from moorage.protocol import questions
from moorage.sandbox import files, image, supervisor
from moorage.sandbox.files import Layout
from moorage.slurm import in_image
from moorage.slurm.commands import Commands, SlurmError
from moorage.slurm.queries import Queries

MAX_NODES = 64
# A socket's path has 107 bytes, and slurmstepd adds up to 40 to the root.
_SHORT_PLAIN_PATH = re.compile(r"[\w./+-]{1,64}", re.ASCII)
# Below the kernel's ephemeral range, so that no outgoing connection takes one meanwhile.
_PORTS = range(10000, 32000)
_READY_S = 60
_CANCEL_S = 3
# Open MPI must treat the nodes as separate hosts that meet on loopback. Its own TCP transport
# listens on every address, whichever interface it is given; libfabric's does not.
_MPI = {
    "OMPI_MCA_pml": "cm",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_mtl": "ofi",
    "OMPI_MCA_mtl_ofi_provider_include": "tcp;ofi_rxm",
    "FI_TCP_IFACE": "lo",
}
# Settings for another cluster, or from a job that the caller is in.
_FOREIGN = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SINFO_", "MOORAGE_")


class Sandbox:
    def __init__(self, folder: Path) -> None:
        """The sandbox that was brought up in `folder`."""
        self.folder = folder.absolute()
        try:
            raw = (self.folder / "sandbox.json").read_bytes()
            self.layout = msgspec.json.decode(raw, type=Layout)
        except (OSError, msgspec.MsgspecError):
            raise BadInputError(
                f"{folder}: not a sandbox; `moorage sandbox up` makes one"
            ) from None
        self._control = str(self.layout.path("run", "supervisor.sock"))

    @classmethod
    def up(
        cls,
        folder: Path,
        nodes: int = 4,
        *,
        site: Mapping[str, object] | None = None,
        slurm_conf: Mapping[str, str] | None = None,
        etc: Mapping[str, str] | None = None,
        with_moorage: bool = True,
        runtime_image: Path | None = None,
    ) -> Self:
        """`site` is laid over the sandbox's moorage.toml, and `slurm_conf` over its slurm.conf.

        A key of `slurm_conf` is a setting's name, `PartitionName=X`, or `NodeName=X`, whose value
        is added to that node's line. `etc` has more files by name, such as gres.conf.
        """
        if not 1 <= nodes <= MAX_NODES:
            raise BadInputError(f"--nodes={nodes}: a sandbox has 1 to {MAX_NODES} nodes")
        config.from_table(files.site_table(site or {}), "--config")
        for name in ("munged", "slurmctld", "slurmd", "sbatch"):
            files.program(name)
        if runtime_image and not runtime_image.exists():
            raise BadInputError(f"--image={runtime_image}: no such file")
        folder = folder.absolute()
        # Other users' jobs must reach the sockets and the plugin.
        umask = os.umask(0o022)
        try:
            cls._clear(folder)
            names = tuple(f"n{number}" for number in range(1, nodes + 1))
            image_path = str(runtime_image.absolute()) if runtime_image else None
            layout = Layout(_short_path(folder), names, with_moorage, image=image_path)
            (folder / "sandbox.json").write_bytes(msgspec.json.encode(layout))
            sandbox = cls(folder)
            claims = _claim_ports(nodes + 2)
            try:
                files.write_all(layout, list(claims), site or {}, slurm_conf or {})
                for name, text in (etc or {}).items():
                    layout.path("etc", name).write_text(text)
                if layout.image:
                    image.prepare(layout)
                sandbox._start_supervisor([claim.fileno() for claim in claims.values()])
                sandbox._boot(controller_port=next(iter(claims)))
            except BaseException:
                sandbox.down()
                raise
            finally:
                for claim in claims.values():
                    claim.close()
        except OSError as error:
            raise BadInputError(f"{error.filename or folder}: {error.strerror}") from None
        finally:
            os.umask(umask)
        return sandbox

    @property
    def is_up(self) -> bool:
        try:
            self.pid("munged")
        except PermissionError:
            # Someone else's sandbox, which other users may submit to.
            return True
        except OSError:
            return False
        return True

    def environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)}
        # Python's own folder too, so that `python` in a job is the one that has Moorage.
        path = [self.layout.path("bin"), Path(sys.executable).parent, os.environ.get("PATH", "")]
        return {
            **_MPI,
            **inherited,
            "PATH": ":".join(map(str, path)),
            "SLURM_CONF": str(self.layout.path("etc", "slurm.conf")),
            config.PATH_VARIABLE: str(self.config_path),
        }

    @property
    def config_path(self) -> Path:
        return self.layout.path("etc", "moorage.toml")

    def status(self) -> questions.Status:
        return questions.ask(config.load(self.config_path), questions.AskStatus(), questions.Status)

    def pid(self, daemon: str) -> int:
        """Of `munged`, `slurmctld`, `planner`, `slurmd.NODE` or `node.NODE`; 0 if it has ended."""
        return supervisor.request(self._control, supervisor.Find(daemon))

    def daemon_pid(self, daemon: str) -> int:
        """As `pid`, which in an image is that of the runtime above the daemon."""
        pid = self.pid(daemon)
        if not pid or not self._is_in_image(daemon):
            return pid
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(pid).children():
                if child.cmdline()[:1] == [in_image.PYTHON]:
                    return child.pid
        return 0

    def start(self, daemon: str, environment: Mapping[str, str] | None = None) -> None:
        kind, _, node = daemon.partition(".")
        run, etc = self.layout.path("run"), self.layout.path("etc")
        moorage = [sys.executable, "-P", "-m", "moorage", "daemon"]
        argv = {
            "munged": [
                *(self._program("munged"), "--foreground", "--force", f"--socket={run}/munge.sock"),
                *(f"--key-file={etc}/munge.key", f"--pid-file={run}/munged.pid"),
                f"--seed-file={run}/munged.seed",
            ],
            "slurmctld": [self._program("slurmctld"), "-D"],
            "slurmd": [self._program("slurmd"), "-D", "-N", node],
            "planner": [*moorage, "planner"],
            "node": [*moorage, "node"],
        }[kind]
        if self._is_in_image(daemon):
            argv = image.command(self.layout, kind)
        # The plugin and the node daemon learn their node's name from this.
        variables = {**self.environment(), "SLURMD_NODENAME": node, **(environment or {})}
        # Slurm's daemons write their own logs, and print them too.
        log = self.layout.path("log", daemon + (".out" if kind.startswith("slurm") else ".log"))
        supervisor.request(self._control, supervisor.Start(daemon, argv, variables, str(log)))

    def kill(self, daemon: str, number: int = signal.SIGKILL) -> None:
        """Signal a daemon, and wait for it to end."""
        inner = self.daemon_pid(daemon)
        if pid := self.pid(daemon):
            os.kill(pid, number)
        while self.pid(daemon) or (inner and psutil.pid_exists(inner)):
            time.sleep(0.02)

    def down(self) -> None:
        """End every process that the sandbox started. Its logs and the jobs' files stay."""
        if self.is_up:
            try:
                self._cancel_jobs()
                supervisor.request(self._control, supervisor.Stop())
            except PermissionError:
                raise MoorageError(f"{self.folder}: only its owner can bring it down") from None
        link = Path(self.layout.root)
        if link != self.folder and link.is_symlink():
            link.unlink()
            link.parent.rmdir()

    @classmethod
    def _clear(cls, folder: Path) -> None:
        """Make room, deleting nothing but an earlier sandbox's own files."""
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "sandbox.json").exists():
            earlier = cls(folder)
            if earlier.is_up:
                raise BadInputError(f"{folder}: already up; `moorage sandbox down` stops it")
            earlier.down()
            for name in files.FOLDERS:
                shutil.rmtree(folder / name, ignore_errors=True)
        elif taken := [name for name in files.FOLDERS if (folder / name).exists()]:
            raise BadInputError(f"{folder}: already holds {taken[0]}/; choose an empty folder")

    def _start_supervisor(self, held_fds: list[int]) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as listener:
            listener.bind(self._control)
            os.chmod(self._control, 0o600)
            listener.listen()
            with open(self.layout.path("log", "supervisor.log"), "ab") as log:
                subprocess.run(
                    [sys.executable, "-P", "-m", supervisor.__name__, str(listener.fileno())],
                    pass_fds=[listener.fileno(), *held_fds],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self.folder,
                    start_new_session=True,
                    check=True,
                )

    def _boot(self, controller_port: int) -> None:
        self.start("munged")
        self._await(self.layout.path("run", "munge.sock").exists, ["munged"])
        nodes = self.layout.nodes
        daemons = ["slurmctld", *(f"slurmd.{node}" for node in nodes)]
        if self.layout.with_moorage:
            daemons += ["planner", *(f"node.{node}" for node in nodes)]
        self.start("slurmctld")
        # A client that finds no controller sleeps for a second.
        self._await(lambda: _listens(controller_port), ["slurmctld"])
        for daemon in daemons[1:]:
            self.start(daemon)
        self._await(self._is_ready, daemons)

    def _is_ready(self) -> bool:
        try:
            # Moorage's daemons are the last to be ready.
            if self.layout.with_moorage and self.status().nodes_connected != len(self.layout.nodes):
                return False
            partitions = Queries(Commands(self.environment())).machine().partitions.values()
            return all(node.up for partition in partitions for node in partition.nodes)
        except MoorageError:
            return False

    def _await(self, ready: Callable[[], bool], daemons: list[str]) -> None:
        give_up = time.monotonic() + _READY_S
        while not ready():
            for daemon in daemons:
                if not self.pid(daemon):
                    logs = sorted(self.layout.path("log").glob(f"{daemon}.*"))
                    said = logs[-1].read_text(errors="replace").strip().splitlines()[-3:]
                    raise MoorageError(f"{daemon} did not start: " + " | ".join(said))
            if time.monotonic() > give_up:
                raise MoorageError(f"not ready after {_READY_S} s; see {self.folder / 'log'}")
            time.sleep(0.1)

    def _cancel_jobs(self) -> None:
        """Gives jobs a moment to end as Slurm would end them."""
        if not self.pid("slurmctld") or not self.pid("munged"):
            return
        commands = Commands(self.environment())
        give_up = time.monotonic() + _CANCEL_S
        with contextlib.suppress(SlurmError):
            if jobs := set(commands.run("squeue", "--all", "--noheader", "--format=%F").split()):
                commands.run("scancel", *jobs)
            while time.monotonic() < give_up and commands.run("squeue", "--all", "--noheader"):
                time.sleep(0.05)

    def _is_in_image(self, daemon: str) -> bool:
        return bool(self.layout.image) and daemon.partition(".")[0] in ("planner", "node")

    def _program(self, name: str) -> str:
        wrapper = self.layout.path("bin", name)
        return str(wrapper) if wrapper.exists() else files.program(name)


def _short_path(folder: Path) -> str:
    if _SHORT_PLAIN_PATH.fullmatch(str(folder)):
        return str(folder)
    holder = Path(tempfile.mkdtemp(prefix="moorage-", dir="/tmp"))
    holder.chmod(0o755)
    (holder / "box").symlink_to(folder)
    return str(holder / "box")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _claim_ports(count: int) -> dict[int, socket.socket]:
    """Free ports, each with a claim that keeps other sandboxes off it while it is not bound."""
    claims: dict[int, socket.socket] = {}
    first = random.SystemRandom().randrange(len(_PORTS))
    for port in (*_PORTS[first:], *_PORTS[:first]):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0moorage-sandbox-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        claims[port] = claim
        if len(claims) == count:
            return claims
    raise MoorageError("no free ports on loopback")
