"""What tests of every part need: waiting, the command line and the optional public data."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def wait_for(condition, what, timeout_s=60):
    """Poll until `condition()` is true, and return its value."""
    began = asked_at = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, f"waited {timeout_s} s for {what}"
        # Many conditions run a command, so a long wait, or a busy machine, asks less often.
        took_s = time.monotonic() - asked_at
        time.sleep(max(0.05, min(0.25, waited_s / 20), min(0.75, 3 * took_s)))
        asked_at = time.monotonic()
    return value


def moorage(*args, **options):
    """Run the command line as a user would."""
    argv = [sys.executable, "-m", "moorage", *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, check=False, **options)


def require(available, what):
    """Skip where a real component is missing, except in CI, where that is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def public_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data folder has no {name}")
    return path
