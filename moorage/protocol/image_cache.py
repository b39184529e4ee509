"""What a node's image cache holds, for the daemon that takes the folder over and for doctor."""

import re
from pathlib import Path

# An image by its digest, or one that is being copied.
OWN_FILE = re.compile(r"[0-9a-f]{64}\.sif|draft-\w+")
_EXPECTED = {"index.json", "lost+found"}


def why_unfit(folder: Path, daemon_uid: int) -> str | None:
    """The daemon closes the folder to users and deletes from it, so it may be nobody else's."""
    status = folder.stat()
    if status.st_uid != daemon_uid:
        return "belongs to another user"
    if status.st_mode & 0o022:
        return "can be written by other users"
    names = (path.name for path in folder.iterdir())
    foreign = next((n for n in names if n not in _EXPECTED and not OWN_FILE.fullmatch(n)), None)
    return f"holds other files, such as {foreign!r}" if foreign else None
