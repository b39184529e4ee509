"""Checks what --sif needs of a node, by opening a container as a job would."""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moorage.config import Containers, uid_of
from moorage.doctor import files, patience
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.errors import MoorageError
from moorage.protocol.image_cache import why_unfit
from moorage.units import format_size

CONTAINERS = Topic("containers")
# As slurm_plugins/sif/runtime.c has them.
_USUAL = [
    f"{folder}/{name}"
    for name in ("apptainer", "singularity")
    for folder in ("usr/local/bin", "usr/bin")
]
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Each with the value that keeps users from making a user namespace, and one that lets them.
_SYSCTLS = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}
_SHARED = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|panfs|wekafs")
_HOSTS_FOLDERS = ("usr", "bin", "lib", "lib64")


def check(host: Host) -> Iterator[Finding]:
    if host.site is None:
        return
    wanted = host.site.containers
    if wanted.staging == "enforce":
        yield from _cache(host, wanted, host.site.cluster.slurmd_user)
    usual = (str(host.root / name) for name in _USUAL)
    runtime = wanted.runtime or next((path for path in usual if os.access(path, os.X_OK)), None)
    if runtime is None:
        elsewhere = shutil.which("apptainer") or shutil.which("singularity")
        fix = f'set containers.runtime = "{elsewhere}"' if elsewhere else "install Apptainer"
        text = "no apptainer or singularity in /usr/local/bin or /usr/bin, so --sif jobs fail here"
        yield CONTAINERS.warning(text, fix)
        return
    yield _try_it(host, runtime, wanted.setuid)
    if wanted.setuid:
        text = "containers.setuid lets the runtime mount users' images as root"
        yield CONTAINERS.note(text, "allow user namespaces, and take the key out")
    elif not _is_open_to_users(host.root / "dev/fuse"):
        yield CONTAINERS.warning(
            "/dev/fuse is missing or closed to users, so a SIF is unpacked for each step",
            "run `modprobe fuse && chmod 666 /dev/fuse`",
        )


def _is_open_to_users(device: Path) -> bool:
    both = stat.S_IROTH | stat.S_IWOTH
    return device.exists() and device.stat().st_mode & both == both


def _try_it(host: Host, runtime: str, setuid: bool) -> Finding:
    """In an empty folder that borrows the host's programs, so that it needs no image."""
    with tempfile.TemporaryDirectory(prefix="moorage-doctor-", dir="/tmp") as scratch:
        image, binds = Path(scratch, "image"), []
        for name in ("", "dev", "etc", "proc", "sys", "tmp", "var", "var/tmp"):
            (image / name).mkdir()
        for name in _HOSTS_FOLDERS:
            if (own := Path("/", name)).is_symlink():
                (image / name).symlink_to(own.readlink())
            elif own.is_dir():
                (image / name).mkdir()
                binds.append(f"--bind={own}:{own}:ro")
        for name in ("passwd", "group", "hosts"):
            (image / "etc" / name).touch()
        # The closed outer folder last, or its new owner could put links in root's way.
        inside = [
            os.path.join(folder, name)
            for folder, folders, others in os.walk(scratch)
            for name in folders + others
        ]
        for path in (*inside, scratch):
            os.chown(path, *patience.ordinary_user(), follow_symlinks=False)
        # The runtime must leave nothing in a home.
        environment = {"PATH": f"{Path(runtime).parent}:{_SYSTEM_PATH}", "HOME": scratch}
        for name in ("APPTAINER", "SINGULARITY"):
            environment |= {f"{name}_CONFIGDIR": scratch, f"{name}_CACHEDIR": scratch}
        version = patience.run([runtime, "--version"], host.timeout_s, environment, as_a_user=True)
        if version.status != 0:
            fix = "reinstall it where users can run it, or correct containers.runtime"
            return CONTAINERS.error(f"{runtime} does not run: {version.last_words}", fix)
        argv = [runtime, "--silent", "exec", *([] if setuid else ["--userns"]), "--no-home"]
        argv += [*binds, "--pwd=/", str(image), "/bin/sh", "-c", "test ! -e /etc/os-release"]
        ran = patience.run(argv, host.timeout_s, environment, as_a_user=True)
    if ran.status == 0:
        return CONTAINERS.ok(f"{runtime} ({version.last_words}) ran a container for a user")
    fix = f"as a user, try `{runtime} --debug exec IMAGE true`"
    for name, (closed, opened) in _SYSCTLS.items():
        if not setuid and files.value(host.root / "proc/sys" / name.replace(".", "/")) == closed:
            fix = (
                "user namespaces are restricted: see containers.setuid, give the runtime an "
                f"AppArmor profile if that applies, or run `sysctl {name}={opened}`"
            )
    # Only --sif needs it.
    return CONTAINERS.warning(f"{runtime} cannot run a container for a user: {ran.last_words}", fix)


def _cache(host: Host, wanted: Containers, daemon_user: str) -> Iterator[Finding]:
    cache = Path(wanted.cache_dir.replace("%n", host.node))
    # The node daemon makes it.
    folder = next(path for path in (cache, *cache.parents) if os.path.exists(path))
    move = "put containers.cache_dir on a local ext4 or XFS disk"
    if _SHARED.fullmatch(kind := _file_system(host, folder)):
        yield CONTAINERS.error(f"{cache} is on {kind}, but each node needs its own cache", move)
        return
    # Only its owner can list it.
    with contextlib.suppress(OSError, MoorageError):
        if fault := why_unfit(cache, uid_of(daemon_user)):
            fix = "give containers.cache_dir a folder of its own"
            yield CONTAINERS.error(f"{cache} {fault}, so no image is staged", fix)
            return
    try:
        os.getxattr(folder, "system.posix_acl_access")
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            yield CONTAINERS.error(f"{cache} has no POSIX ACLs, so no image is staged", move)
            return
    size_bytes = shutil.disk_usage(folder).total
    if size_bytes < wanted.cache:
        text = f"containers.cache is over the {format_size(size_bytes)} of {cache}'s disk"
        yield CONTAINERS.note(text, "lower it, or use a larger disk")
    else:
        yield CONTAINERS.ok(f"{cache} is local, and has POSIX ACLs")


def _file_system(host: Host, folder: Path) -> str:
    mounts = (line.split() for line in files.value(host.root / "proc/self/mounts").splitlines())
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in mounts}
    real = folder.resolve()
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), "")
