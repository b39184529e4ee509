"""A QEMU guest with memory tiers, which runs this machine's programs and cannot change its files.

The firmware's tables describe the tiers, and the emulator slows none of them.
"""

import ctypes
import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNELS = Path("/var/cache/moorage-tests")
# The guest's view of `Guest.exchange`.
EXCHANGE = Path("/run/exchange")
_PR_SET_PDEATHSIG = 1
_PATIENCE_S = 280


@dataclass(frozen=True)
class Memory:
    """A NUMA node. Those of DRAM have a CPU each, or share all if there is one."""

    size_mb: int
    latency_ns: int
    gb_per_s: int
    socket: int = 0
    has_cpus: bool = False


def three_tiers(dram_mb, cxl_mb, pmem_mb):
    return (
        Memory(dram_mb, 100, 100, has_cpus=True),
        Memory(cxl_mb, 250, 40),
        Memory(pmem_mb, 500, 10),
    )


def can_boot(kernel="6.12"):
    try:
        there = (KERNELS / f"linux-{kernel}" / "vmlinuz").exists()
    except PermissionError:
        return False
    return there and all(map(shutil.which, ("qemu-system-x86_64", "busybox")))


class GuestError(Exception):
    pass


class Guest:
    """Its other attributes are the functions of `inside`, called in the guest.

    It has a CPU for each socket, and they take turns. With `parallel` it has two that run at once;
    before QEMU 8.1 that now and then crashes a kernel that is patching its own code.
    """

    def __init__(self, folder, memories, *, kernel="6.12", swap_mb=0, hmat=True, parallel=False):
        self._folder, self.exchange = folder, folder / "exchange"
        self.exchange.mkdir(parents=True)
        self.exchange.chmod(0o777)
        kernel = KERNELS / f"linux-{kernel}"
        self._line, theirs = socket.socketpair()
        argv = [
            # KVM may open and then hang. Without `rep movsb`, the kernel copies pages far quicker.
            *("qemu-system-x86_64", "-accel", f"tcg,thread={'multi' if parallel else 'single'}"),
            *("-cpu", "max,-erms,-fsrm,-la57"),
            *("-machine", f"q35,hmat={'on' if hmat else 'off'}", "-nodefaults", "-nic", "none"),
            *("-display", "none", "-no-reboot", "-serial", f"file:{folder}/console.log"),
            *("-kernel", kernel / "vmlinuz", "-initrd", _initramfs(folder, kernel)),
            *("-append", "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off"),
            *_numa(memories, hmat, parallel),
            *(
                "-virtfs",
                "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            ),
            *("-virtfs", f"local,path={self.exchange},mount_tag=exchange,security_model=none"),
            *("-virtfs", f"local,path={self.exchange},mount_tag=cached,security_model=none"),
            *("-chardev", f"socket,id=agent,fd={theirs.fileno()}", "-device", "virtio-serial"),
            *("-device", "virtserialport,chardev=agent,name=agent"),
        ]
        if swap_mb:
            with open(folder / "swap", "wb") as swap:
                swap.truncate(swap_mb << 20)
            argv += ["-drive", f"file={folder}/swap,format=raw,if=virtio,cache=unsafe"]
        with theirs, open(folder / "qemu.log", "wb") as log:
            self._qemu = subprocess.Popen(
                argv,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The scheduler may share CPU by session. In the tests' own, the guest's priority
                # would take nearly all of their share.
                start_new_session=True,
                preexec_fn=partial(_prepare, ctypes.CDLL(None)),
            )
        self._line.settimeout(_PATIENCE_S)
        self._replies = self._line.makefile("rb")
        self._has_swap = bool(swap_mb)

    def __enter__(self):
        try:
            self.sh("mkswap /dev/vda && swapon /dev/vda" if self._has_swap else "true")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._qemu.wait()
        self._replies.close()
        self._line.close()
        (self._folder / "swap").unlink(missing_ok=True)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name, *arguments, **options):
        try:
            self._line.sendall(json.dumps([name, arguments, options], default=str).encode() + b"\n")
            reply = json.loads(self._replies.readline())
        except (OSError, ValueError) as error:
            logs = (self._folder / name for name in ("qemu.log", "console.log"))
            said = "".join(log.read_text(errors="replace")[-8000:] for log in logs if log.exists())
            raise GuestError(f"no answer to {name}: {error}\n{said}") from None
        if "error" in reply:
            raise GuestError(reply["error"])
        return reply["value"]


def _prepare(libc):
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The guest's clock runs on while it waits for a CPU, which would spoil its sampling.
    libc.nice(-10)


def _numa(memories, hmat, parallel):
    sockets = [number for number, memory in enumerate(memories) if memory.has_cpus]
    argv = ["-m", f"{sum(memory.size_mb for memory in memories)}M"]
    count = 2 if parallel else len(sockets)
    argv += ["-smp", f"{count},sockets={len(sockets)}"]
    for number, memory in enumerate(memories):
        cpus = f",cpus={'0-1' if count > len(sockets) else memory.socket}" * memory.has_cpus
        initiator = f",initiator={sockets[memory.socket]}" * hmat
        # Or a measurement would include this machine's page faults.
        backend = f"memory-backend-ram,id=m{number},prealloc={'on' if parallel else 'off'}"
        argv += ["-object", f"{backend},size={memory.size_mb}M"]
        argv += ["-numa", f"node,nodeid={number},memdev=m{number}{cpus}{initiator}"]
    for number, memory in enumerate(memories):
        for other, that in enumerate(memories):
            far = 11 * (memory.socket != that.socket)
            distance = 10 + far + (max(memory.latency_ns, that.latency_ns) - 100) // 30
            argv += ["-numa", f"dist,src={number},dst={other},val={distance}"] * (number != other)
        for socket_number, initiator in enumerate(sockets if hmat else ()):
            far = socket_number != memory.socket
            figure = f"hmat-lb,initiator={initiator},target={number},hierarchy=memory,data-type="
            argv += ["-numa", f"{figure}access-latency,latency={memory.latency_ns + 50 * far}"]
            argv += ["-numa", f"{figure}access-bandwidth,bandwidth={memory.gb_per_s >> far}G"]
    return argv


def _initramfs(folder, kernel):
    root = folder / "initramfs"
    shutil.copytree(kernel / "modules", root / "modules")
    (root / "bin").mkdir()
    shutil.copy(shutil.which("busybox"), root / "bin")
    shutil.copy(HERE / "init", root)
    settings = {"PYTHON": sys.executable, "PYTHONPATH": str(HERE.parent.parent)}
    (root / "settings").write_text("".join(f"{k}={shlex.quote(v)}\n" for k, v in settings.items()))
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    with open(folder / "initramfs.cpio", "wb") as archive:
        subprocess.run(
            ["busybox", "cpio", "-o", "-H", "newc"],
            input=names.encode(),
            stdout=archive,
            stderr=subprocess.DEVNULL,
            cwd=root,
            check=True,
        )
    shutil.rmtree(root)
    return archive.name
