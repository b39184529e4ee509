import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from moorage.llm.search.results import read_results
from tests.llm.search.server import FLAGS, problem_of, stored, write_problems
from tests.support import wait_for

SAMPLE = Path(__file__).with_name("version-1")


def asked(adder):
    problems = {problem_of(body) for body in adder.heard}
    adder.heard.clear()
    return problems


def by_problem(folder):
    return sorted(stored(folder), key=lambda each: each["problem"])


def test_killed_run_resumes_to_the_same_results_without_redoing_any(search, adder, tmp_path):
    adder.hold(4)
    flags = "--out=out", f"--server={adder.url}", *FLAGS, "--budget=48", "--batch=1"
    argv = sys.executable, "-m", "moorage", "llm", "search", "sums.jsonl", *flags
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as run:
        try:
            wait_for(lambda: adder.held, "the fourth problem", 200)
        finally:
            run.kill()
    adder.release.set()
    asked(adder)

    assert "3 of 6 searches are done already" in search().err
    assert asked(adder) == {4, 5, 6}
    assert search().status == 0 and not asked(adder)
    search("--out=unbroken")
    assert by_problem(tmp_path / "out") == by_problem(tmp_path / "unbroken")


def test_file_cut_at_any_byte_gives_its_whole_results(tmp_path):
    (path,) = SAMPLE.glob("results-*")
    data = path.read_bytes()
    for length in range(len(data) + 1):
        (tmp_path / path.name).write_bytes(data[:length])
        found = read_results(tmp_path)
        assert (len(found.results), found.notes) == (max(0, data[:length].count(b"\n") - 1), [])


def test_damaged_result_is_reported_and_done_again(search, adder, tmp_path):
    search("--batch=1")
    (path,) = (tmp_path / "out").glob("results-*")
    path.write_bytes(path.read_bytes().replace(b'{"problem":2', b"\0\0\0\0")[:-5])
    asked(adder)

    assert "line 3 is damaged" in search().out
    assert asked(adder) == {2, 6}


def test_notice_ends_the_searches_under_way_and_begins_no_more(search, adder, tmp_path):
    adder.meddle = lambda body, _: problem_of(body) == 2 and os.kill(os.getpid(), signal.SIGUSR1)
    done = search("--batch=1")

    assert done.status == 0 and "4 of 6 searches are left for a rerun" in done.out
    assert asked(adder) == {each["problem"] for each in stored(tmp_path / "out")} == {1, 2}


def test_shares_cover_the_problems_once_and_may_be_cut_anew(search, adder):
    search("--shard=1/3")
    assert asked(adder) == {2, 5}
    search("--shard=0/2")
    assert asked(adder) == {1, 3}
    (cell,) = search("--shard=1/2", "--json").json["cells"]
    assert (asked(adder), cell["problems"]) == ({4, 6}, 6)


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--model=other", "--model=adder"),
        ("--temperature=1", "--temperature=0.7"),
        ("--seed=1", "--seed=0"),
        ("--step-tokens=5", "--step-tokens=4"),
        ("--scorer=agreement", "--scorer=logprob"),
    ],
)
def test_other_settings_are_refused(search, adder, flag, said):
    search("--limit=1")
    asked(adder)
    done = search(flag)

    assert (done.status, asked(adder)) == (2, set())
    assert f"were made with {said}; other settings need another --out" in done.err


def test_run_that_is_overtaken_by_other_settings_leaves_the_folder_usable(search, adder, tmp_path):
    (other,) = SAMPLE.glob("results-*")

    def meddle(*_):
        shutil.copy(other, tmp_path / "out")

    adder.meddle = meddle
    done = search("--limit=1", "--batch=1", "--seed=1")

    assert done.status == 2 and "other settings need another --out" in done.err
    assert len(read_results(tmp_path / "out").results) == 2


def test_other_problems_are_refused(search, tmp_path):
    search("--limit=1")
    write_problems(tmp_path / "sums.jsonl", 7)

    assert "another file of problems" in search().err


def test_run_that_stored_nothing_binds_the_folder_to_nothing(search, adder):
    adder.meddle = lambda body, _: (404, b"no such model") if body["model"] == "typo" else None

    assert "no such model; check --server and --model" in search("--model=typo").err
    assert search().status == 0


def test_version_1_is_read_and_a_newer_one_is_refused(command, tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "out")
    (cell,) = command("--json").json["cells"]
    assert (cell["strategy"], cell["budget"], cell["correct"]) == ("adaptive", 48, 2)

    (tmp_path / "out" / "results-new.jsonl").write_text('{"format":"moorage-search","version":2}\n')
    done = command()
    assert done.status == 2 and "version 2 of the format; upgrade Moorage" in done.err
