import json
import signal
import sys
from types import SimpleNamespace

import pytest

from moorage.cli.main import main
from moorage.llm.search import server as client
from tests.llm.search.server import FLAGS, Adder, write_problems


@pytest.fixture
def adder():
    with Adder() as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The client's back-offs, which take no time."""
    waited = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=waited.append))
    return waited


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `moorage llm search --out=out` in this process, where the imports are paid for once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)

    def run(*words):
        monkeypatch.setattr(
            sys, "argv", ["moorage", "llm", "search", "--out=out", *map(str, words)]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        shown = json.loads(out) if out.startswith("{") else None
        return SimpleNamespace(status=ended.value.code, out=out, err=err, json=shown)

    handler = signal.getsignal(signal.SIGUSR1)
    yield run
    signal.signal(signal.SIGUSR1, handler)


@pytest.fixture
def search(command, adder, waits, tmp_path):
    """The command on six problems and the stand-in server."""
    write_problems(tmp_path / "sums.jsonl", 6)

    def run(*flags, budget="48"):
        return command("sums.jsonl", f"--server={adder.url}", *FLAGS, f"--budget={budget}", *flags)

    return run
