"""A clean Debian 12 and its package, made once a run, and throw-away systems on top of it."""

import fcntl
import re
import subprocess
from pathlib import Path

import psutil

from tests.support import ROOT

SLURM = "slurmctld slurmd slurm-client munge"
SLURM_DEBS = "/srv/slurm"
# Every mount is made in the new namespace, so none can be seen, or deleted through, from outside.
_BOOT = """
set -e
mkdir upper work root
mount -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work" overlay root
mount -t proc proc root/proc
mount -t sysfs -o ro sysfs root/sys
mount -t tmpfs -o mode=755 tmpfs root/dev
mkdir -m 1777 root/dev/shm
for name in null zero random urandom; do
    touch root/dev/$name
    mount --bind /dev/$name root/dev/$name
done
ln -s /proc/self/fd root/dev/fd
hostname head
ip link set lo up
ip address add 127.0.0.2/8 dev lo
exec chroot root bash -c 'echo up; cat; exit'
"""
_LIST = """
cd /
find . -xdev \\( {skipped} \\) -prune -o \\
    -printf '%p %y %m %U:%G %l\\n' -type f -fprint0 /dev/shm/files
xargs -0 cksum </dev/shm/files
"""


def run(*argv, **options):
    options = {"stdin": subprocess.DEVNULL} | options
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{argv[-1]}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def package_and_root(folder):
    """Whichever worker comes first makes them."""
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            run(ROOT / "packaging" / "build", "deb", folder)
            _bootstrap(folder / "root", next(folder.glob("*.deb")))
            (folder / "done").touch()
    return next(folder.glob("*.deb")), folder / "root"


def _bootstrap(root, package):
    """With what the package says it needs and no more. Slurm is fetched, but not installed."""
    depends = re.sub(r"\(.*?\)|\s", "", run("dpkg-deb", "--field", package, "Depends"))
    targets = ("apt-get", "indextargets", "--format", "$(REPO_URI)")
    if not run(*targets, "Origin: Debian", "Label: Debian"):
        run("apt-get", "update", "-qq")
    mirror = run(*targets, "Origin: Debian", "Label: Debian").split()[0]
    settings = run("apt-config", "dump", "--no-empty", "--format", '%f "%v"%n', "Acquire")
    access = [
        s for s in settings.splitlines() if re.search("(?i)::(Proxy|Check-|Verify-|CaInfo)", s)
    ]
    fetch = f"apt-get install -qq --download-only -o Dir::Cache::archives={SLURM_DEBS} {SLURM}"
    run(
        *("unshare", "--mount", "mmdebstrap", "--mode=root", "--variant=apt"),
        f"--include={depends}",
        "--dpkgopt=force-unsafe-io",
        *(f"--aptopt={setting}" for setting in access),
        f'--customize-hook=mkdir -p "$1"{SLURM_DEBS}/partial',
        f'--customize-hook=chroot "$1" {fetch} --no-install-recommends',
        *("bookworm", root, f"deb {mirror} bookworm main"),
    )


class System:
    """A host named head, with its own files, processes and loopback. `close` ends them all."""

    def __init__(self, lower, folder, boot=_BOOT):
        namespaces = ("--mount", "--net", "--pid", "--uts", "--ipc", "--fork", "--kill-child")
        self._unshare = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", boot, "boot", lower],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._unshare.stdout.readline() == b"up\n"
        self._init = psutil.Process(self._unshare.pid).children()[0].pid
        self.write("/etc/hosts", "127.0.0.1 localhost head\n")
        # No package may start a service by itself.
        self.write("/usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)

    def path(self, name):
        return Path(f"/proc/{self._init}/root{name}")

    def write(self, name, text, mode=0o644):
        self.path(name).write_text(text)
        self.path(name).chmod(mode)

    def shell(self, script, user="root"):
        """In the user's home. Any command that fails, fails the test."""
        enter = ("nsenter", "-t", self._init, "-m", "-n", "-p", "-u", "-i", "-r", "-w")
        become = ("setpriv", "--reuid", user, "--regid", user, "--init-groups", "--reset-env")
        start = "umask 022; cd; export DEBIAN_FRONTEND=noninteractive; exec 2>&1\n"
        return run(*enter, *become, "bash", "-euo", "pipefail", "-c", start + script, timeout=240)

    def files(self, *skipped):
        """The type, mode, owner and checksum of everything but the packager's own bookkeeping."""
        usual = ("dev", "proc", "sys", "var/log", "var/lib/dpkg", "var/lib/apt", "var/cache/apt")
        tests = " -o ".join(f"-path './{name}'" for name in (*usual, *skipped))
        return set(self.shell(_LIST.format(skipped=tests)).splitlines())

    def close(self):
        self._unshare.communicate(timeout=60)
