import re
import sys

import pytest

from tests.llm.search.server import stored
from tests.support import ROOT


def test_it_solves_grades_and_plots_each_strategy_at_each_budget(search, adder, tmp_path):
    done = search("--strategy=adaptive,dpts,self-consistency", "--json", budget="120,11")

    assert (done.status, done.json["left"]) == (0, 0)
    cells = {(cell["strategy"], cell["budget"]): cell for cell in done.json["cells"]}
    assert len(cells) == 6
    for name in "adaptive", "dpts", "self-consistency":
        # A solution takes 12 tokens.
        assert (cells[name, 11]["accuracy"], cells[name, 11]["unanswered"]) == (0, 6)
    assert cells["adaptive", 120]["accuracy"] == cells["dpts", 120]["accuracy"] == 1
    assert cells["dpts", 120]["interval"] == pytest.approx([0.6097, 1], abs=1e-4)
    results = stored(tmp_path / "out")
    assert sum(each["tokens"] for each in results) == adder.generated.total()
    for each in results:
        assert each["correct"] == (each["answer"] == str(each["problem"] + 100))
        assert each["answer"] is None or each["solution"].endswith(f"{{{each['answer']}}}")
    page = (tmp_path / "out" / "report.html").read_text()
    heights = dict(re.findall(r'cy="([\d.]+)" r="4"><title>(dpts, \d+ tokens: [\d.]+%)', page))
    assert heights == {"350.0": "dpts, 11 tokens: 0.0%", "15.0": "dpts, 120 tokens: 100.0%"}


def test_without_problems_it_only_reports(search, command, adder, tmp_path):
    assert "out has no results" in command().err
    search("--limit=2")
    search("--limit=1", budget="24")
    asked = len(adder.heard)
    done = command("--report=plot.html")

    assert (done.status, len(adder.heard)) == (0, asked)
    assert re.search(r"adaptive +48 +2 ", done.out) and "not yet cover the same" in done.out
    assert "not yet cover the same" in (tmp_path / "plot.html").read_text()


def test_problems_with_no_known_answer_are_solved_and_not_graded(search, tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"id": "mine", "question": "Add 7 and 100."}')
    (cell,) = search("--json").json["cells"]

    assert (cell["problems"], cell["graded"], cell["accuracy"]) == (1, 0, None)
    (result,) = stored(tmp_path / "out")
    assert (result["id"], result["answer"], result["correct"]) == ("mine", "107", None)


def test_the_solution_that_is_stored_is_the_one_that_is_graded(search, adder, tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"question": "Add 7 and 100.", "answer": 0.25}')
    forms = iter([(r"\boxed{25\%}", -3)])

    def meddle(_, reply):
        text, logprob = next(forms, (r"\boxed{25}", -0.1))
        logprobs = {"token_logprobs": [logprob]}
        reply["choices"] = [{"text": text, "finish_reason": "stop", "logprobs": logprobs}]

    adder.meddle = meddle
    search()

    (result,) = stored(tmp_path / "out")
    assert (result["solution"], result["answer"], result["correct"]) == (r"\boxed{25}", "25", False)


def test_own_prompt_is_sent_and_is_text_on_the_page(search, adder, tmp_path):
    (tmp_path / "prompt.txt").write_text("Q {x}: {question}\nA:\n")
    search("--prompt=prompt.txt", "--limit=1", "--model=<script>")

    assert adder.heard[0]["prompt"] == "Q {x}: Add 1 and 100.\nA:"
    assert "&lt;script&gt;" in (tmp_path / "out" / "report.html").read_text()


def test_own_scorer_steers_the_search(search, tmp_path):
    code = "def score(question, solutions): return [min(1, s.count('slip')) for s in solutions]"
    (tmp_path / "contrary.py").write_text(code)
    (cell,) = search("--scorer=contrary.py:score", "--json", budget="160").json["cells"]

    assert cell["accuracy"] < 0.5
    (tmp_path / "contrary.py").write_text(code.replace("slip", "sound"))
    assert "another version of the scorer's file" in search("--scorer=contrary.py:score").err


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("def score(q, s): return [2] * len(s)", "it gave [2.0], not a number from 0 to 1"),
        ("def score(q, s): return [float('nan')]", "it gave [nan]"),
        ("def score(q, s): return []", "for each of 1 solutions"),
        ("def score(q, s):\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("def score(:", "SyntaxError"),
        ("score = 1", "the file has no function score"),
    ],
)
def test_faulty_scorer_is_named(search, tmp_path, code, said):
    (tmp_path / "own.py").write_text(code)
    done = search("--scorer=own.py:score")

    assert done.status == 2 and said in done.err


def test_agreement_needs_no_log_probabilities(search, adder):
    assert search("--scorer=agreement").status == 0
    assert not any("logprobs" in body for body in adder.heard)


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--budget=3,000", "write counts of tokens"),
        ("--budget=16,384", "one count or two? Write 16384"),
        ("--budget=0k", "write counts of tokens"),
        ("--strategy=mcts", "write adaptive, dpts, ssdp, self-consistency or all"),
        ("--shard=4/4", "I from 0 to N-1"),
        ("--temperature=0", "samples must differ"),
        ("--top-p=nan", "a share above 0"),
        ("--timeout=soon", "--timeout=soon: not a time"),
        ("--scorer=prm", "write logprob, agreement"),
        ("--scorer=absent.py:f", "No such file"),
        ("--prompt=sums.jsonl", "it has no {question}"),
        ("--server=localhost:8000", "write http://HOST:PORT/v1"),
        ("--server=http://localhost:port", "write http://HOST:PORT/v1"),
        ("--out=sums.jsonl", "Not a directory"),
        ("--report=sums.jsonl", "is no web page"),
        ("--model=", "name a model"),
    ],
)
def test_bad_flag_is_named_and_nothing_is_asked(search, adder, flag, said):
    done = search(flag)

    assert (done.status, adder.heard) == (2, [])
    assert said in done.err


def test_missing_extra_is_named(search, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)

    assert 'pip install "moorage[search]"' in search().err


def test_the_examples_files_are_read(search, command, adder):
    example = ROOT / "examples" / "search"
    assert search(f"--scorer={example}/arithmetic.py:score").status == 0
    done = command(example / "problems.jsonl", "--model=m", "--out=other", "--shard=8/9")
    assert (done.status, done.err) == (0, "moorage: 0 of 0 searches are done already\n")
