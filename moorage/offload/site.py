"""What the site offers a job: the paths for optimizer state, and the node daemon's socket."""

import contextlib
import ctypes
import os
import pwd
import socket
import stat
import tomllib

from moorage import config
from moorage.checkpoint.log import say
from moorage.errors import OffloadError
from moorage.protocol import gpu, job, packets
from moorage.protocol import offload as wire
from moorage.units import printable

_TEMPORARY_VARIABLES = ("SLURM_TMPDIR", "TMPDIR")
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")
# tmpfs and ramfs.
_MEMORY_FILE_SYSTEMS = (0x01021994, 0x858458F6)
_WELCOME_S = 2


def default_paths() -> list[str]:
    """Existing, writable folders: the site's under Slurm, else one for temporary files."""
    paths = []
    for pattern in _site_patterns():
        path = pattern.replace("%n", _node()).replace("%u", _user())
        is_own = "%u" in os.path.basename(pattern.rstrip("/"))
        if fault := (is_own and _claim(path.rstrip("/"))) or _why_unusable(path):
            # The user's folder may have yet to be made, and only what exists can be bound.
            needed = os.path.dirname(path.rstrip("/")) if is_own else path
            if _is_hidden_by_image(needed):
                fault = f"it is not visible in this image; add --sif-bind={printable(needed)}"
            say(f"not offloading to the site's {printable(path)}: {fault}")
        else:
            paths.append(path)
    return list(dict.fromkeys(paths)) or [_temporary_folder()]


def daemon_socket() -> str | None:
    """Where a node daemon would listen. None outside a job."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    sockets = (os.environ.get(name, "") for name in (job.SOCKET_VARIABLE, gpu.SOCKET_VARIABLE))
    folder = next(filter(None, map(os.path.dirname, sockets)), None)
    folder = folder or os.environ.get(wire.RUN_DIR_VARIABLE)
    if not folder:
        written = _setting("node", "run_dir")
        pattern = written if isinstance(written, str) else config.Node().run_dir
        folder = pattern.replace("%n", _node())
    return os.path.join(folder, wire.SOCKET_NAME)


def _site_patterns() -> list[str]:
    if not (address := daemon_socket()):
        return []
    with (
        contextlib.suppress(OSError, EOFError, packets.ProtocolError),
        packets.connect(address, _WELCOME_S) as sock,
    ):
        packets.send(sock, wire.Hello(wire.VERSION))
        if isinstance(welcome := packets.receive(sock, wire.TO_JOB)[0], wire.Welcome):
            return list(welcome.paths)
    written = _setting("offload", "paths")
    listed = written if isinstance(written, list) else []
    return [path for path in listed if isinstance(path, str) and os.path.isabs(path)]


def _setting(section: str, key: str) -> object:
    """Not by `config.load`: a library that is pinned must get past a newer site's keys."""
    try:
        table = tomllib.loads(config.path_in_use().read_text("utf-8-sig")).get(section)
    except (OSError, ValueError):
        return None
    return table.get(key) if isinstance(table, dict) else None


def _node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def _user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        # An image may lack the entry.
        return os.environ.get("SLURM_JOB_USER") or str(os.geteuid())


def _claim(path: str) -> str | None:
    """Make the user's own folder. Why it cannot be had, if so."""
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        # The link may be the site's, but not another user's.
        if os.stat(path).st_uid != os.geteuid() or os.lstat(path).st_uid not in (0, os.geteuid()):
            return "it belongs to another user"
    except (OSError, ValueError) as error:
        return _fault(error)
    return None


def _why_unusable(path: str) -> str | None:
    try:
        if not stat.S_ISDIR(os.stat(path).st_mode):
            return "it is not a folder"
    except (OSError, ValueError) as error:
        return _fault(error)
    return None if os.access(path, os.W_OK | os.X_OK) else "it cannot be written"


def _fault(error: OSError | ValueError) -> str:
    if isinstance(error, FileNotFoundError):
        return "it is missing on this node"
    return getattr(error, "strerror", None) or str(error)


def _is_hidden_by_image(path: str) -> bool:
    if "APPTAINER_CONTAINER" not in os.environ and "SINGULARITY_CONTAINER" not in os.environ:
        return False
    try:
        # Images often bring an empty /scratch of their own.
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)


def _temporary_folder() -> str:
    named = (*map(os.environ.get, _TEMPORARY_VARIABLES), *_TEMPORARY_FOLDERS)
    tried = list(dict.fromkeys(os.path.abspath(path) for path in named if path))
    usable = [path for path in tried if not _why_unusable(path)]
    if not usable:
        raise OffloadError(
            f"no folder to offload to: none of {printable(', '.join(tried), 1000)} can be "
            "written; pass paths=[...]"
        )
    if on_disk := next((path for path in usable if not _is_memory(path)), None):
        return on_disk
    say(
        f"offloading to {printable(usable[0])}, which is memory, so none is saved; "
        "pass paths=[...] with a folder on a disk"
    )
    return usable[0]


def _is_memory(path: str) -> bool:
    # Larger than a struct statfs, whose first field is the type.
    facts = (ctypes.c_long * 32)()
    is_known = ctypes.CDLL(None).statfs(os.fsencode(path), facts) == 0
    return is_known and facts[0] & 0xFFFFFFFF in _MEMORY_FILE_SYSTEMS
