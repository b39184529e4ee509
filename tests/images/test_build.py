"""`moorage image build` on each kind of base, and each way that it fails. The bases are tiny."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile

import psutil
import pytest

from moorage.slurm import in_image
from tests.images.registry import Oci
from tests.images.shelf import need_runtime, run
from tests.support import moorage, require, wait_for


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    need_runtime()
    for name in ("out", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "out")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    for runtime in ("APPTAINER", "SINGULARITY"):
        monkeypatch.setenv(f"{runtime}_CACHEDIR", str(tmp_path / "cache"))
        monkeypatch.setenv(f"{runtime}_NOHTTPS", "1")
        monkeypatch.delenv(f"{runtime}_TMPDIR", raising=False)


@pytest.fixture
def root(tmp_path):
    require(shutil.which("busybox"), "a static busybox")
    root = tmp_path / "a root, of: mine"
    for name in ("bin", "etc", "mnt"):
        (root / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in ("sh", "cat", "grep", "sleep", "touch"):
        (root / "bin" / name).symlink_to("busybox")
    (root / "etc" / "origin").write_text("the test's base")
    return root


@pytest.fixture
def tarball(root, tmp_path):
    with tarfile.open(tmp_path / "root.tar", "w") as archive:
        archive.add(root, ".")
    return tmp_path / "root.tar"


def build(*arguments, **options):
    return moorage("image", "build", *arguments, **options)


def origin(image):
    argv = (in_image.find_runtime(), "--silent", "exec", "--no-privs", image)
    return run(*argv, "cat", "/etc/origin")


def left(tmp_path):
    return {path.name for name in ("out", "scratch") for path in (tmp_path / name).iterdir()}


def test_folder_tarball_sif_and_oci_archive_all_serve_as_a_base(root, tarball, tmp_path):
    bases = [root, tarball, "0.sif", Oci(tarball).write(tmp_path / "oci.tar")]
    for number, base in enumerate(bases):
        done = build("base", f"--base={base}", "-o", f"{number}.sif", "--json")
        assert done.returncode == 0, done.stderr
        image = tmp_path / "out" / f"{number}.sif"
        report = json.loads(done.stdout)
        assert report["path"] == str(image)
        assert report["sha256"] == hashlib.sha256(image.read_bytes()).hexdigest()
        assert origin(image) == "the test's base"
    assert left(tmp_path) == {"0.sif", "1.sif", "2.sif", "3.sif"}


def test_base_comes_from_a_registry_and_one_that_is_not_there_names_the_way_out(tarball):
    with Oci(tarball).served() as registry:
        found = build("base", f"--base=docker://{registry}/site/base:1")
        missing = build("runtime", f"--base=docker://{registry}/site/base:2")
    assert found.returncode == 0, found.stderr
    assert origin("moorage-base.sif") == "the test's base"
    assert missing.returncode == 1
    assert "With no registry, give --base=system" in missing.stderr


def test_singularity_works_in_apptainers_place(root, tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    wrapper = f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec {in_image.find_runtime()} "$@"\n'
    alone = {**os.environ, "PATH": str(programs)}
    assert "neither apptainer nor singularity" in build("base", env=alone).stderr
    (programs / "singularity").write_text(wrapper)
    (programs / "singularity").chmod(0o755)
    assert build("base", f"--base={root}", env=alone).returncode == 0
    assert origin("moorage-base.sif") == "the test's base"


def test_failed_build_says_why_keeps_its_log_and_spares_the_old_image(root, tmp_path):
    require(os.geteuid() == 0, "root: fakeroot cannot run in a base without a C library")
    old = tmp_path / "out" / "moorage-runtime.sif"
    old.write_text("the old image")
    done = build("runtime", f"--base={root}", "--force")
    assert (done.returncode, done.stdout) == (1, "")
    assert "the base has no Python 3.11 or later" in done.stderr
    assert old.read_text() == "the old image"
    (log,) = (tmp_path / "scratch").iterdir()
    assert done.stderr.endswith(f"The whole log is in {log}\n")
    assert left(tmp_path) == {old.name, log.name}


def test_image_that_cannot_run_never_gets_its_name(root, tmp_path):
    (root / "bin" / "sh").unlink()
    done = build("base", f"--base={root}")
    assert done.returncode == 1
    assert "could not run the new image" in done.stderr
    assert not any((tmp_path / "out").iterdir())


def test_sigterm_ends_the_build_and_leaves_nothing(root, tmp_path):
    require(os.geteuid() == 0, "root: fakeroot cannot run in a base without a C library")
    (root / "bin" / "apt-get").write_text("#!/bin/sh\nexec sleep 3001\n")
    (root / "bin" / "apt-get").chmod(0o755)
    argv = [sys.executable, "-m", "moorage", "image", "build", "runtime", f"--base={root}"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "installing" in line)
            below = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    wait_for(lambda: not psutil.wait_procs(below, timeout=0)[1], "the build's processes to end")
    assert left(tmp_path) == set()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--base=absent.sif"], "--base=absent.sif: No such file or directory; give a SIF"),
        (["--base=notes.txt"], "neither a SIF nor a whole tarball"),
        (["--base=."], "not a root file system"),
        (["-o", "notes.txt"], "already exists; --force replaces it"),
        (["-o", "."], "is a folder; name a file"),
        (["-o", "absent/a.sif"], "absent: No such file or directory"),
        (["--package=vim; reboot"], "neither a package's name nor a .deb"),
        (["--pip=absent.whl"], "--pip=absent.whl: no such file"),
    ],
)
def test_bad_input_is_named_and_nothing_is_touched(arguments, reason, tmp_path):
    (tmp_path / "out" / "notes.txt").write_text("mine")
    done = build("runtime", "--base=notes.txt", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr
    assert left(tmp_path) == {"notes.txt"}
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
