import random
import socket
import threading

import pytest

from moorage.llm.search.server import KEY_VARIABLE
from tests.llm.search.server import problem_of, stored

KEY = "sk-not-to-be-seen"


def test_requests_of_several_searches_are_sent_at_once(search, adder):
    together = threading.Barrier(3)

    def meddle(body, _):
        if "sound" not in body["prompt"]:
            together.wait(60)

    adder.meddle = meddle

    assert search("--batch=3", budget="4").status == 0
    assert not together.broken and len(adder.heard) == 6


@pytest.mark.parametrize("strategy", ["adaptive", "dpts", "self-consistency"])
def test_budget_holds_by_the_servers_own_count_whatever_goes_wrong(
    search, adder, tmp_path, strategy
):
    busy = set()

    def meddle(body, reply):
        fault = random.Random(body["seed"] + 1).randrange(25)
        if fault == 0 and body["seed"] not in busy:
            busy.add(body["seed"])
            return 429, b"later"
        if fault in (1, 2, 3):
            reply["usage"]["completion_tokens"] = fault - 2
        if fault in (4, 5):
            del reply["usage"]
        return {6: (500, b"oops"), 7: (0, b""), 8: (200, b'{"choi')}.get(fault)

    adder.meddle = meddle
    search(f"--strategy={strategy}", budget="130")

    results = stored(tmp_path / "out")
    assert busy and any(each["lost_tokens"] for each in results)
    assert max(adder.generated.values()) <= 130
    assert all(adder.generated[each["problem"]] <= each["tokens"] <= 130 for each in results)


def test_server_that_overruns_stops_the_run_and_nothing_over_budget_is_kept(
    search, adder, tmp_path
):
    adder.meddle = lambda body, reply: reply["usage"].update(completion_tokens=99)
    done = search()

    assert done.status == 1 and "does not keep to max_tokens" in done.err
    assert stored(tmp_path / "out") == []


def test_busy_server_is_asked_again_later_at_no_cost(search, adder, waits, tmp_path):
    answers = iter([(503, b""), (503, b""), (503, b""), (429, b"", ("Retry-After", "30"))])
    adder.meddle = lambda *_: next(answers, None)

    assert search("--limit=1").status == 0
    assert 0.5 <= waits[0] < 1 <= waits[1] < 2 <= waits[2] < 4 and waits[3:] == [30]
    assert stored(tmp_path / "out")[0]["lost_tokens"] == 0


def test_server_that_is_not_there_is_given_up(search, waits):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = search(f"--server=http://127.0.0.1:{deaf.getsockname()[1]}", "--limit=1")

    assert (done.status, len(waits)) == (1, 6)
    assert "/v1/completions: Connection refused, after 7 attempts" in done.err


def test_server_that_hangs_is_given_up(search, adder):
    adder.hold(1)
    done = search("--limit=1", "--timeout=0.3s", "--retries=0")

    assert done.status == 1 and "no reply in 0.3 s (--timeout)" in done.err


@pytest.mark.parametrize(("status", "said"), [(400, "status 400: long"), (500, "over half of its")])
def test_problem_that_fails_costs_the_others_nothing_and_is_tried_again(
    search, adder, tmp_path, status, said
):
    adder.meddle = lambda body, _: (status, b"long") if problem_of(body) == 2 else None
    done = search()

    assert done.status == 1 and "problem 2: " in done.err and said in done.err
    assert {each["problem"] for each in stored(tmp_path / "out")} == {1, 3, 4, 5, 6}
    adder.meddle = lambda *_: None
    assert search().status == 0 and len(stored(tmp_path / "out")) == 6


def test_server_without_log_probabilities_is_named(search, adder):
    adder.meddle = lambda _, reply: reply["choices"][0].update(logprobs=None)

    assert "gives no log-probabilities; choose another --scorer" in search().err


def test_key_is_sent_and_never_shown_or_stored(search, adder, monkeypatch, tmp_path):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    runs = [search("--json", "--limit=1")]
    assert {body["key"] for body in adder.heard} == {f"Bearer {KEY}"}
    adder.meddle = lambda *_: (401, f"wrong key {KEY}".encode())
    runs.append(search())
    assert f"status 401: wrong key [key]; set {KEY_VARIABLE}" in runs[-1].err
    runs.append(search(f"--server={adder.url.replace('//', f'//me:{KEY}@')}"))
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\nmore")
    runs.append(search())

    assert [run.status for run in runs] == [0, 2, 2, 2]
    assert not any(KEY in run.out + run.err for run in runs)
    assert not any(KEY in path.read_text() for path in (tmp_path / "out").iterdir())


def test_redirect_is_not_followed(search, adder):
    adder.meddle = lambda *_: (302, b"", ("Location", f"{adder.url}/elsewhere"))
    done = search("--limit=1")

    assert done.status == 2 and "status 302" in done.err


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_address_may_be_written_in_any_usual_way(search, adder, path):
    search(f"--server={adder.url.removesuffix('/v1')}{path}", "--limit=1", budget="4")

    assert [body["path"] for body in adder.heard] == ["/v1/completions"]


def test_llama_cpps_log_probabilities_give_the_same_results(search, adder, tmp_path):
    def meddle(_, reply):
        (choice,) = reply["choices"]
        logprobs = choice["logprobs"]["token_logprobs"]
        choice["logprobs"] = {"content": [{"token": "", "logprob": each} for each in logprobs]}

    search("--out=usual")
    adder.meddle = meddle

    assert search().status == 0
    assert stored(tmp_path / "out") == stored(tmp_path / "usual")


def test_top_p_of_one_is_left_out_only_for_a_server_that_refuses_it(search, adder, tmp_path):
    search("--out=usual")
    assert {body["top_p"] for body in adder.heard} == {1}
    refusal = 422, {"error": "Input validation error: `top_p` must be > 0.0 and < 1.0"}
    adder.meddle = lambda body, _: refusal if "top_p" in body else None

    assert search().status == 0
    assert stored(tmp_path / "out") == stored(tmp_path / "usual")
    assert search("--out=narrow", "--top-p=0.5").status == 1


def test_generation_that_failed_in_tgi_is_paid_for_and_sent_again(search, adder, tmp_path):
    answers = iter([(424, {"error": "Request failed during generation"})])
    adder.meddle = lambda *_: next(answers, None)

    assert search("--limit=1").status == 0
    assert stored(tmp_path / "out")[0]["lost_tokens"] == 4


def test_ollamas_own_template_is_warned_of_once(search, adder):
    assert "Ollama" not in search("--limit=1").err
    adder.meddle = lambda _, reply: reply.update(system_fingerprint="fp_ollama")
    done = search()

    assert done.status == 0 and done.err.count("TEMPLATE {{ .Prompt }}") == 1
