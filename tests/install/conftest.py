import itertools
import os

import pytest

from moorage.install import plugin
from tests.install.hosts import SITE, Host


@pytest.fixture
def make_host(tmp_path, monkeypatch):
    """For tests of what goes where, with a stand-in for the plugin's bytes."""
    monkeypatch.setattr(plugin, "files", lambda: {"moorage-sif": b"sif", "moorage.so": b"plugin"})
    # It guards against a loss of power, which no test brings about.
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    numbers = itertools.count()
    return lambda files=(), base=SITE: Host(tmp_path / f"host{next(numbers)}", base | dict(files))


@pytest.fixture
def host(make_host):
    return make_host()
