"""`moorage llm replay`, on the makers' scheduler."""

import json

import pytest
from typer.testing import CliRunner

from moorage.cli.main import application
from moorage.errors import BadInputError, MoorageError

pytestmark = pytest.mark.xdist_group("vllm")


def llm(*words):
    done = CliRunner().invoke(
        application(["llm"]), ["llm", *map(str, words)], catch_exceptions=False
    )
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if "--json" in words else done.stdout


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("timestamp,prompt_tokens,output_tokens\n0,100,10\n5,200,20\n20,40,1\n")
    return path


def test_time_is_the_steps_and_the_tokens(vllm, trace):
    found = llm("replay", trace, "--step-ms", 10, "--token-ms", 1, "--json")

    assert [each["policy"] for each in found["policies"]][::3] == ["stock", "predictive"]
    for each in found["policies"]:
        assert (each["steps"], each["computed_tokens"], each["recomputed_tokens"]) == (20, 368, 0)
        assert each["seconds"] == pytest.approx(0.2 + 0.368)
        assert each["first_token_mean_s"] == pytest.approx(0.01 + 0.34)


@pytest.mark.parametrize(("arrivals", "last_s"), [("trace", 20), ("0.05", 40)])
def test_requests_come_at_their_times_or_at_a_rate(vllm, trace, arrivals, last_s):
    found = llm("replay", trace, "--arrivals", arrivals, "--policy", "stock", "--json")

    assert found["policies"][0]["seconds"] == pytest.approx(last_s + 0.007 + 40 * 25e-6)


def test_a_scheduler_that_has_stepped_aside_gives_no_figures(vllm, trace, monkeypatch):
    monkeypatch.setattr("moorage.llm.scheduler.gate.Gate.admit", lambda *_: 1 / 0)
    with pytest.raises(MoorageError, match="predictive: the scheduler failed"):
        llm("replay", trace, "--policy", "predictive")


def test_what_does_not_fit_is_said(vllm, trace):
    said = llm("replay", trace, "--cache-tokens", 104, "--policy", "stock")

    assert "Left out 2 prompts too long, at the cache's 96 tokens" in said
    assert "modelled" in said


def test_the_profile_of_a_replay_has_its_totals_and_is_a_trace(vllm, tmp_path):
    record = tmp_path / "r.jsonl.gz"
    server = "--cache-tokens", "6,000", "--no-enable-prefix-caching", "--policy", "stock", "--json"
    (first,) = llm("replay", "chat", "--requests", 24, "--record", record, *server)["policies"]
    totals = llm("profile", record, "--report", tmp_path / "r.html", "--json")["totals"]

    for name in "steps", "preemptions", "recomputed_tokens":
        assert totals[name] == first[name] > 0
    (again,) = llm("replay", record, *server)["policies"]
    assert again["computed_tokens"] - again["recomputed_tokens"] == (
        first["computed_tokens"] - first["recomputed_tokens"]
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--policy", "watermark=10"], "watermark=10: write stock, predictive, or watermark=SHARE"),
        (["--policy", "best"], "--policy=best"),
        (["--step-ms", "nan"], "--step-ms=nan: give a time from"),
        (["--cache-tokens", "1,6"], "--cache-tokens=1,6: give a number from 32"),
        (["--arrivals", "soon"], "--arrivals=soon: write all, trace"),
        (["--arrivals", "trace"], "chat has no times"),
        (["--max-num-batched-tokens", 8], "vLLM needs at least --max-num-seqs"),
        (["--record", "new"], "choose it with one --policy"),
        (["--record", ".", "--policy", "stock"], "it exists"),
        (["--cache-tokens", 32, "--requests", 2], "does not fit a cache of 32"),
    ],
)
def test_bad_input_is_named(words, message):
    with pytest.raises(BadInputError, match=message):
        llm("replay", "chat", *words)
