"""Which plugin a host gets: a package's, a new build, or none that would fail to load."""

import re
import shutil
import subprocess

import pytest

from moorage.errors import MoorageError
from moorage.install import plugin
from tests.support import require


@pytest.fixture
def release(tmp_path, monkeypatch):
    require(shutil.which("sbatch"), "Slurm")
    monkeypatch.setattr(plugin, "CARRIED", tmp_path)
    (tmp_path / "slurm-20.11").mkdir()
    (tmp_path / "slurm-20.11" / "moorage.so").write_text("for 20.11")
    daemon = shutil.which("slurmctld") or "/usr/sbin/slurmctld"
    return re.search(r"\d+\.\d+", subprocess.check_output([daemon, "-V"], text=True))[0]


def test_the_packages_plugin_needs_no_compiler(release, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-compiler")
    (tmp_path / f"slurm-{release}").mkdir()
    (tmp_path / f"slurm-{release}" / "moorage.so").write_text("carried")
    assert plugin.files() == {"moorage.so": b"carried"}


def test_after_a_slurm_upgrade_a_new_one_is_built_or_both_releases_are_named(release, monkeypatch):
    assert plugin.files()["moorage.so"].startswith(b"\x7fELF")
    monkeypatch.setenv("CC", "no-compiler")
    with pytest.raises(MoorageError, match=rf"for Slurm 20\.11, .* Slurm {release}: no C compiler"):
        plugin.files()


def test_stale_headers_are_refused(release, monkeypatch):
    monkeypatch.setattr(plugin, "slurm_release", lambda _: "99.05")
    with pytest.raises(MoorageError, match=rf"Slurm 99\.05: .* headers are those of {release}"):
        plugin.files()
