"""What a build borrows from the system."""

import subprocess

import pytest

from moorage.images import settings


@pytest.fixture
def pip_conf(tmp_path, monkeypatch):
    for name in ("FIND_LINKS", "INDEX_URL", "EXTRA_INDEX_URL", "RETRIES"):
        monkeypatch.delenv(f"PIP_{name}", raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return tmp_path / "pip.conf"


def test_pips_variables_win_over_its_files_and_only_sources_are_taken(pip_conf, monkeypatch):
    pip_conf.write_text("[global]\nretries = 1\nproxy = a\nuser = true\n[install]\nproxy = b\n")
    monkeypatch.setenv("PIP_RETRIES", "7")
    monkeypatch.delenv("PIP_PROXY", raising=False)
    options = settings.pip_options()
    assert (options["retries"], options["proxy"]) == ("7", "b")
    assert "user" not in options


def test_local_wheels_and_indexes_are_bound_and_renamed(pip_conf, tmp_path):
    wheels, index = tmp_path / "wheels", tmp_path / "mirror" / "simple"
    wheels.mkdir()
    index.mkdir(parents=True)
    remote = "https://me:p$a'ss@mirror.invalid/simple"
    pip_conf.write_text(
        f"[global]\nfind-links = {wheels}\nextra-index-url =\n  {index.as_uri()}\n  {remote}\n"
    )
    loan = settings.Loan(tmp_path / "loan")
    loan.write_settings({})
    show = f'. {loan.folder}/settings.sh; echo "$PIP_FIND_LINKS $PIP_EXTRA_INDEX_URL"'
    words = subprocess.run(["sh", "-c", show], capture_output=True, text=True).stdout.split()
    assert words == [str(loan.binds[wheels]), f"file://{loan.binds[index.parent]}/simple", remote]


@pytest.mark.parametrize("lists_are_read", [True, False])
def test_other_vendors_sources_are_left_out(lists_are_read, monkeypatch, tmp_path):
    (tmp_path / "mirrors").write_text("# nearest first\nhttp://near.invalid/debian\n")
    rows = [
        (f"mirror+file:{tmp_path}/mirrors/", "trixie", "main", "Debian"),
        ("http://near.invalid/debian", "trixie", "non-free", "Debian"),
        ("http://vendor.invalid/", "trixie", "stable", "Vendor"),
        ("http://vendor.invalid/", "tools-trixie", "main", "Vendor"),
    ]

    def indextargets(*argv):
        if "--no-release-info" in argv:
            return ["|".join([*row[:3], "$(ORIGIN)"]) for row in rows]
        return ["|".join(row) for row in rows] if lists_are_read else []

    monkeypatch.setattr(settings, "_lines", indextargets)
    monkeypatch.setattr(settings, "codename", lambda: "trixie")
    assert list(map(str, settings.apt_sources())) == ["deb http://near.invalid/debian trixie main"]
