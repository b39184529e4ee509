import os
import re
import shutil
import subprocess
import typing

import msgspec
import pytest

from moorage import config
from moorage.cli import manual
from moorage.cli.main import application
from moorage.cli.manual.outline import outline
from tests.support import ROOT, moorage, require, wait_for


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    for name, text in (manual.man_pages() | manual.completions()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def man(share, *page):
    require(shutil.which("man"), "man")
    env = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "MANWIDTH": "80"}
    argv = ["man", "--warnings=w", "-M", share / "man", *page]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return " ".join(done.stdout.split())


def test_command_page_has_every_command_and_option(share):
    page = man(share, "moorage")

    assert "moorage ckpt export [OPTIONS] DIR FILE" in page
    assert "--nodes N How many nodes. [default: 4]" in page
    assert "--role controller|node|login" in page
    for command in outline(application()).walk():
        assert command.name in page
        assert all(flag in page for option in command.options for flag in option.flags)


def test_configuration_page_has_every_key(share):
    page = man(share, "5", "moorage.toml")

    assert 'preemption.lease Default: "45s" How long' in page
    assert "](" not in page and "`" not in page
    for section in msgspec.structs.fields(config.Config):
        kind, *_ = typing.get_args(section.type) or [section.type]
        assert all(f"{section.name}.{key}" in page for key in kind.__struct_fields__)


def test_flags_page_has_each_flag_that_the_plugin_registers(share):
    options = man(share, "moorage-flags").partition("DESCRIPTION")[0]
    source = (ROOT / "slurm_plugins" / "spank" / "flags.c").read_text()

    assert "--urgent=TIME Start within TIME" in options
    assert len(re.findall(r" --[\w-]+=", options)) == source.count(", remember}")


SHELLS = {
    "bash": (["--norc", "--noprofile"], "source {}/bash-completion/completions/moorage"),
    "zsh": (["-f"], "fpath=({}/zsh/site-functions $fpath); autoload compinit; compinit -uD"),
    "fish": (["--no-config"], "set -p fish_complete_path {}/fish/vendor_completions.d"),
}
# What is typed, and the arguments that the command then gets.
TABS = {
    "reh\t": "rehearse",
    "ckpt ve\t": "ckpt verify",
    "ckpt verify --st\t3": "ckpt verify --step 3",
    "install --role con\t": "install --role controller",
    "install --role=lo\t": "install --role login",
    "install --role node --dr\t": "install --role node --dry-run",
    "status --config sit\t": "status --config site file.toml",
    "ckpt list --json s\t": "ckpt list --json saves",
    "ckpt export --step 3 saves sit\t": "ckpt export --step 3 saves site file.toml",
    "completion z\t": "completion zsh",
    "why sit\t": "why sit",
}


def typed(shell, home, setup, lines):
    """Types each line at a real prompt, and gives the arguments that `moorage` was run with."""
    require(shutil.which(shell), shell)
    (home / "saves").mkdir()
    (home / "site file.toml").touch()
    (home / "bin").mkdir()
    heard = home / "heard"
    heard.touch()
    (home / "bin" / "moorage").write_text(f'#!/bin/sh\necho "$*" >>{heard}\n')
    (home / "bin" / "moorage").chmod(0o755)
    keyboard, terminal = os.openpty()
    os.set_blocking(keyboard, False)
    process = subprocess.Popen(
        ["setsid", "--ctty", shell, *SHELLS[shell][0], "-i"],
        env={"PATH": f"{home}/bin:/usr/bin:/bin", "HOME": home, "TERM": "xterm"},
        cwd=home,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )

    def count():
        try:
            while os.read(keyboard, 1 << 16):
                continue
        except BlockingIOError:
            pass
        return heard.read_text().count("\n")

    try:
        for number, line in enumerate([f"{setup}; moorage", *(f"moorage {x}" for x in lines)]):
            os.write(keyboard, line.encode() + b"\n")
            wait_for(lambda number=number: count() > number, f"{shell} to run {line!r}")
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    return [line.replace("=", " ").rstrip("/") for line in heard.read_text().splitlines()[1:]]


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_options_choices_and_paths(share, tmp_path, shell):
    assert typed(shell, tmp_path, SHELLS[shell][1].format(share), TABS) == list(TABS.values())


def test_printed_script_works_without_installing(tmp_path):
    (tmp_path / "printed").write_text(moorage("completion", "zsh").stdout)

    assert typed("zsh", tmp_path, 'eval "$(<printed)"', ["ckpt ve\t"]) == ["ckpt verify"]
