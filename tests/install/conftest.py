import itertools
import os
import shutil
from pathlib import Path

import pytest

from moorage.install import plugin
from tests.install import debian
from tests.install.hosts import SITE, Host
from tests.support import require


@pytest.fixture
def make_host(tmp_path, monkeypatch):
    """For tests of what goes where, with a stand-in for the plugin's bytes."""
    monkeypatch.setattr(plugin, "files", lambda _: {"moorage-sif": b"sif", "moorage.so": b"plugin"})
    # It guards against a loss of power, which no test brings about.
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    numbers = itertools.count()
    return lambda files=(), base=SITE: Host(tmp_path / f"host{next(numbers)}", base | dict(files))


@pytest.fixture
def host(make_host):
    return make_host()


@pytest.fixture(scope="session")
def package_and_root(tmp_path_factory, worker_id):
    require(os.geteuid() == 0, "root, for a chroot")
    require(shutil.which("mmdebstrap") and shutil.which("dh"), "mmdebstrap and debhelper")
    require("bookworm" in Path("/etc/os-release").read_text(), "Debian 12, to build its package")
    base = tmp_path_factory.getbasetemp()
    return debian.package_and_root((base if worker_id == "master" else base.parent) / "debian-12")


@pytest.fixture
def system(package_and_root, tmp_path):
    """A clean Debian 12 with the package in root's home, not yet installed."""
    package, root = package_and_root
    started = debian.System(root, tmp_path)
    shutil.copy(package, started.path("/root"))
    yield started
    # pytest shows these if the test has failed.
    for log in [
        *started.path("/var/log").glob("moorage*"),
        *started.path("/var/log").glob("slurm/*"),
    ]:
        print(f"--- {log.name}", *log.read_text(errors="replace").splitlines()[-40:], sep="\n")
    started.close()
    shutil.rmtree(tmp_path)
