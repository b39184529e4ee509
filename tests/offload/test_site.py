"""The default paths, where no node daemon answers."""

import json
import os
import pwd
import stat

import pytest

from moorage.errors import OffloadError
from moorage.offload import site
from tests.support import require

USER = pwd.getpwuid(os.geteuid()).pw_name
SOCKETS = ("MOORAGE_SOCKET", "MOORAGE_GPU_SOCKET", "MOORAGE_RUN_DIR")


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    for name in (*SOCKETS, "SLURM_TMPDIR", "TMPDIR", "APPTAINER_CONTAINER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setenv("MOORAGE_CONFIG", str(tmp_path / "moorage.toml"))
    monkeypatch.setattr(site, "_TEMPORARY_FOLDERS", (str(tmp_path),))
    configure(tmp_path)


def configure(folder, *paths):
    (folder / "moorage.toml").write_text(
        f'[node]\nrun_dir = "{folder}/run/%n"\n[from_a_later_release]\nkey = 1\n'
        f"[offload]\nnovel = true\npaths = {json.dumps([f'{folder}/{path}' for path in paths])}\n"
    )


def test_sites_paths_are_expanded_and_only_the_users_own_folder_is_made(tmp_path, capsys):
    (tmp_path / "n1").mkdir()
    configure(tmp_path, "%n", "of-%u", "absent", "%u/below", "absent/%u", "moorage.toml")

    assert site.default_paths() == [f"{tmp_path}/n1", f"{tmp_path}/of-{USER}"]
    assert stat.S_IMODE((tmp_path / f"of-{USER}").stat().st_mode) == 0o700
    assert len(list(tmp_path.iterdir())) == 3
    log = capsys.readouterr().err
    assert (log.count("is missing on this node"), log.count("is not a folder")) == (3, 1)


def test_folder_or_link_that_another_user_put_there_is_refused(tmp_path, capsys):
    require(os.geteuid() == 0, "root, to act as another user")
    (tmp_path / f"a-{USER}").mkdir()
    (tmp_path / f"b-{USER}").symlink_to(tmp_path)
    for name in "ab":
        os.lchown(tmp_path / f"{name}-{USER}", 1, 1)
    configure(tmp_path, "a-%u", "b-%u/")

    assert site.default_paths() == [str(tmp_path)]
    assert capsys.readouterr().err.count("belongs to another user") == 2


def test_path_that_an_image_hides_is_named_with_the_remedy(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("APPTAINER_CONTAINER", "train.sif")
    configure(tmp_path, "absent", "absent/%u")

    assert site.default_paths() == [str(tmp_path)]
    assert capsys.readouterr().err.count(f"add --sif-bind={tmp_path}/absent\n") == 2


def test_outside_a_job_the_site_is_not_asked(tmp_path, monkeypatch):
    configure(tmp_path, "%u")
    monkeypatch.delenv("SLURM_JOB_ID")

    assert (site.default_paths(), site.daemon_socket()) == ([str(tmp_path)], None)


@pytest.mark.parametrize(
    "text", [b"[offload", b"\xff", b"offload = 1", b"offload.paths = [1, 'x']"]
)
def test_bad_file_gives_no_paths(tmp_path, monkeypatch, text):
    monkeypatch.setenv("MOORAGE_RUN_DIR", str(tmp_path))
    (tmp_path / "moorage.toml").write_bytes(text)

    assert site.default_paths() == [str(tmp_path)]


def test_memory_is_the_last_resort(tmp_path, monkeypatch, capsys):
    require(site._is_memory("/dev/shm") and not site._is_memory(tmp_path), "a tmpfs and a disk")
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path / "absent"))
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert (site.default_paths(), capsys.readouterr().err) == ([str(tmp_path)], "")

    monkeypatch.setattr(site, "_TEMPORARY_FOLDERS", ())
    assert site.default_paths() == ["/dev/shm"]
    assert "which is memory" in capsys.readouterr().err

    monkeypatch.delenv("TMPDIR")
    with pytest.raises(OffloadError, match=r"absent can be written; pass paths="):
        site.default_paths()


def test_daemon_is_looked_for_where_a_flag_says_and_then_where_the_file_does(tmp_path, monkeypatch):
    assert site.daemon_socket() == f"{tmp_path}/run/n1/offload.sock"
    monkeypatch.setenv("MOORAGE_GPU_SOCKET", f"{tmp_path}/other/gpus.sock")
    assert site.daemon_socket() == f"{tmp_path}/other/offload.sock"
