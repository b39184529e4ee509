import gzip
import json
import os
import re
import stat
from html.parser import HTMLParser
from pathlib import Path

import pytest
from typer.testing import CliRunner

from moorage.cli.main import application
from moorage.errors import BadInputError
from tests.llm.profile.server import requests, run_with, serve, text
from tests.support import ROOT, moorage

HOSTILE = "</style><script>alert(1)</script>\x1b[2J\u202e"
RECORD = text(serve(requests(40), run_with(model=HOSTILE, policy=HOSTILE, vllm=HOSTILE)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chat.jsonl.gz").write_bytes(gzip.compress(RECORD))


def profile(*arguments, **options):
    words = ["llm", "profile", *arguments]
    done = CliRunner().invoke(application(["llm"]), words, catch_exceptions=False, **options)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_prints_totals_verdict_and_flags_and_writes_a_page_by_default():
    done = moorage("llm", "profile", "chat.jsonl.gz")

    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"requests +40 +vllm:request_success_total", done.stdout)
    assert "Verdict: this server is capacity-bound." in done.stdout
    assert "What would help (modelled)" in done.stdout
    assert f"Twice the cache: --kv-cache-memory-bytes {402 << 20}" in done.stdout
    assert "\x1b" not in done.stdout
    assert sorted(os.listdir()) == ["chat.jsonl.gz", "chat.profile.html"]


def test_page_has_every_plot_and_keeps_users_text_as_text():
    profile("chat.jsonl.gz", "--report", "out.html")
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(html := Path("out.html").read_text())

    plots = " ".join(attributes["aria-label"] for name, attributes in tags if name == "svg")
    for subject in ("recomputed", "blocks", "Preemptions", "running", "waiting", "batch", "fit"):
        assert subject in plots
    assert not any(name == "script" or {"src", "href"} & {*attributes} for name, attributes in tags)
    assert "&lt;script&gt;" in html
    assert not re.search(r"\bnan\b|\binf\b|\u202e", html)


def test_json_has_the_documented_keys_and_no_others():
    def keys(value):
        if isinstance(value, dict):
            return {*value, *keys([*value.values()])}
        return {key for each in value for key in keys(each)} if isinstance(value, list) else set()

    found = json.loads(profile("-", "--json", input=RECORD))

    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "llm-profile.md").read_text()))
    assert keys(found) <= documented
    assert {each["name"] for each in found["advice"]["what_ifs"]} <= documented
    assert found["verdict"]["capacity_bound"] is found["advice"]["modelled"] is True
    assert found["totals"] == found["runs"][0]["totals"]
    assert Path(found["report"]).read_text().endswith("</html>\n")


def test_swap_rate_is_the_links():
    def swapping(*flags):
        what_ifs = json.loads(profile("chat.jsonl.gz", "--json", *flags))["advice"]["what_ifs"]
        return what_ifs[-1]["throughput_ratio"]

    assert swapping("--swap-rate", "100 MB/s") < 1 < swapping()


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["absent.jsonl"], "absent.jsonl: No such file"),
        (["empty"], "empty: no file in that folder is a record"),
        (["record.html", "--report", "record.html"], "that is the record"),
        ([".", "--report", "record.html"], "that is the record"),
        (["record.html", "--report", "chat.jsonl.gz"], "is no web page, so it is left alone"),
        (["record.html", "--report", "absent/a.html"], "its folder does not exist"),
        (["record.html", "--swap-rate", "fast"], "--swap-rate=fast: not a size"),
        (["record.html", "--swap-rate", "25"], "--swap-rate=25: too slow"),
    ],
)
def test_bad_input_is_named_and_changes_no_file(arguments, fault):
    Path("record.html").write_bytes(RECORD)
    Path("empty").mkdir()

    with pytest.raises(BadInputError, match=fault):
        profile(*arguments)

    assert sorted(os.listdir()) == ["chat.jsonl.gz", "empty", "record.html"]
    assert Path("record.html").read_bytes() == RECORD


def test_page_that_cannot_be_finished_leaves_the_old_one():
    Path("chat.profile.html").write_text("old")

    def small_files():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    done = moorage("llm", "profile", "chat.jsonl.gz", preexec_fn=small_files)

    assert (done.returncode, done.stderr) == (
        2,
        "moorage: --report=chat.profile.html: File too large\n",
    )
    assert Path("chat.profile.html").read_text() == "old"
    assert sorted(os.listdir()) == ["chat.jsonl.gz", "chat.profile.html"]


def test_link_or_pipe_that_is_named_as_the_page_stays_one():
    Path("empty.jsonl").touch()
    Path("link.html").symlink_to("target.html")
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)

    profile("empty.jsonl", "--report", "link.html")
    profile("empty.jsonl", "--report", "pipe")

    assert Path("link.html").is_symlink() and stat.S_ISFIFO(os.stat("pipe").st_mode)
    assert os.read(pipe, 1 << 16) == Path("target.html").read_bytes()
    os.close(pipe)
