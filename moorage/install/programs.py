"""Finds the site's programs, and keeps to them when a later run has a barer PATH.

A package's upgrade has only the system's folders, where a site's own build is not.
"""

import os
import shutil
from pathlib import Path

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def find(names: tuple[str, ...], remembered: str | None) -> str | None:
    found = next((os.path.abspath(path) for path in map(shutil.which, names) if path), None)
    if found and os.path.dirname(found) not in SYSTEM_PATH:
        return found
    return remembered if remembered and Path(remembered).exists() else found or remembered


def search_path(scontrol: str | None) -> list[str]:
    """The system's folders, after that of Slurm's commands."""
    own = os.path.dirname(scontrol) if scontrol else SYSTEM_PATH[0]
    return list(SYSTEM_PATH) if own in SYSTEM_PATH else [own, *SYSTEM_PATH]
