import json
import os
import sys

import pytest

from moorage.daemons import audit


@pytest.fixture
def lines(tmp_path, monkeypatch):
    with open(tmp_path / "out", "a") as out:
        monkeypatch.setattr(sys, "__stdout__", out)
        yield lambda: (tmp_path / "out").read_text(encoding="ascii").splitlines()


def test_any_text_or_number_leaves_one_line_of_json(lines):
    text = 'a\n{"audit": 1}\r\x1b[2J\x7f\x9b\u2028\udcff"\\'
    audit.Trail().record("tell", text, text="x" * 99999, gap=float("nan"), uid=0, error=None)

    (line,) = lines()
    read = json.loads(line)
    assert line.isprintable() and len(line) < 4096
    assert (read["why"], read["uid"], read["gap"]) == (text, 0, None) and "error" not in read


def test_renewals_take_two_lines_in_five_minutes_and_all_are_counted(lines, monkeypatch):
    trail, now = audit.Trail(), [0]
    monkeypatch.setattr(audit.time, "monotonic", lambda: now[0])
    for now[0] in range(0, 300, 15):
        trail.record("renew", "it goes on", fold=True, job="1")
    trail.record("renew", "it goes on", fold=True, job="2")
    trail.record("renew", "it goes on", fold=True, job="1", outcome="failed", error="gone")
    now[0] = 1000
    trail.tend()

    told = [
        (each["job"], each["outcome"], each.get("repeats")) for each in map(json.loads, lines())
    ]
    assert told == [
        ("1", "done", None),
        ("2", "done", None),
        ("1", "failed", None),
        ("1", "done", 19),
    ]
    assert trail.counts() == {("renew", "done"): 21, ("renew", "failed"): 1}


def test_full_disk_stops_nothing_and_the_next_line_says_how_many_are_lost(lines, monkeypatch):
    trail, write = audit.Trail(), os.write
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:

        def fill_up(fd, data):
            patch.setattr(sys, "__stdout__", full)
            return write(fd, data[:10])

        patch.setattr(audit.os, "write", fill_up)
        trail.record("requeue", "torn")
        trail.record("requeue", "lost")
    assert "No space left on device" in trail.fault
    trail.record("requeue", "whole")

    _, whole = lines()
    assert (json.loads(whole)["lines_lost"], trail.fault) == (2, None)
