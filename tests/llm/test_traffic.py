import gzip
import json
import math
from functools import partial

import numpy as np
import pytest

from moorage.errors import BadInputError
from moorage.llm import record, traffic
from tests.llm.profile.server import run_with, text
from tests.support import public_data


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return traffic.load(str(path), **options)

    return load


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def rows(requests):
    times = [None] * len(requests) if requests.arrived_s is None else requests.arrived_s.round(3)
    return list(zip(requests.prompt_tokens, requests.output_tokens, times, strict=True))


AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:15:46.6805900,1374,44\n2023-11-16 18:15:48.1805900,396,1000\n"
)
TIMED = {
    "azure": AZURE,
    "gzip": gzip.compress(AZURE.encode()),
    "utf-16": AZURE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,1374,44,1418,API log\n6.5,GPT-4,396,1000,1396,API log\n",
    "vidur, unsorted": "arrived_at,num_prefill_tokens,num_decode_tokens\n"
    "1.5,396.0,1000.0\n0.0,1374.0,44.0\n",
    "a German sheet": "Anfragen\n\ntime (s);Prompt Tokens;Output Tokens;\n"
    "0,25;1.374;44;\n;;;\n1,75;396;1.000;\n",
    "one day of either order": "time,input_len,output_len\n"
    "01/02/2024 10:00:00,1374,44\n01/02/2024 10:00:01.5,396,1000\n",
    "prompts with line breaks": 'arrival_ms,text,isl,osl\n0,"a,\nb",1374,44\n1500,c,396,1000\n',
    "prompts with JSON": 'ts,text,isl,osl\n0,"Fix:\n{""a"": 1}",1374,44\n1.5,c,396,1000\n',
    "lines with NaN": lines(
        {"ts": 0, "isl": 1374, "osl": 44, "tpot": math.nan}, {"ts": 1.5, "isl": 396, "osl": 1000}
    ),
    "mooncake": lines(
        {"timestamp": 0, "input_length": 1374, "output_length": 44, "hash_ids": [0]},
        {"timestamp": 1500, "input_length": 396, "output_length": 1000, "hash_ids": [1]},
    ),
    "openai": lines(
        {"created": 1700000000, "usage": {"prompt_tokens": 1374, "completion_tokens": 44}},
        {"response": {"body": {"created_at": 1700000001.5,
                               "usage": {"input_tokens": 396, "output_tokens": 1000}}}},
    ),
    "vllm bench": json.dumps(
        {"burstiness": math.inf, "input_lens": [1374, 396], "output_lens": [44, 1000],
         "start_times": [7, 8.5]}
    ),
    "a list": json.dumps(
        [{"ts": 0, "isl": 1374, "osl": 44}, {"ts": "1.5", "isl": "396", "osl": 1000}], indent=1
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", TIMED)
def test_each_format_gives_the_same_requests(load, form):
    requests = load(TIMED[form])
    assert rows(requests) == [(1374, 44, 0), (396, 1000, 1.5)]
    assert not requests.skipped


def recorded(started, *requests, **settings):
    """Each request has its arrival and its prompt."""
    step = record.Step(1, 1, prefill_tokens=7, decode_tokens=3)
    finished = [record.Finished(at_s, 9, prompt, 5, 99, "stop") for at_s, prompt in requests]
    return text([run_with(started=started, **settings), step, *finished])


def test_a_record_gives_its_requests_in_the_order_of_arrival_across_runs(load):
    requests = load(recorded(1000, (3, 20), (1, 10)) + recorded(1100, (2, 30)))
    assert rows(requests) == [(10, 5, 0), (20, 5, 2), (30, 5, 101)]
    assert not requests.skipped


@pytest.mark.parametrize("pack", [bytes, partial(gzip.compress, compresslevel=0)])
@pytest.mark.parametrize("is_requeued", [False, True])
def test_a_killed_servers_record_gives_what_is_whole(load, pack, is_requeued):
    killed = pack(recorded(1000, (1, 10), (3, 20)))[:-30]
    requests = load(killed + pack(recorded(1100, (2, 30))) * is_requeued)

    assert rows(requests) == [(10, 5, 0), (30, 5, 101)][: 1 + is_requeued]
    assert requests.remarks() == ["Skipped 1 row of trace: it breaks off, first at line 4."]


def test_the_tail_of_a_record_leaves_no_gap_before_its_next_run(load):
    *_, tail = recorded(1e9, (1, 10), (3, 10**400)).split(b"\n", 2)
    requests = load(tail + b"?\n" + recorded(1e9 + 100, (2, 30)))

    assert rows(requests) == [(10, 5, 0), (30, 5, 10)]
    assert requests.skipped == {"a length is negative or absurd": 1, "damaged": 1}


def test_the_steps_of_a_record_that_was_saved_anew_are_no_requests(load):
    assert rows(load(recorded(1000, (1, 10)).decode().encode("utf-16"))) == [(10, 5, 0)]


@pytest.mark.parametrize("times", [("10:00:01", "10:00:02"), ("1.2s", "350ms"), ("7", "")])
def test_lengths_are_read_beside_a_column_that_has_no_times(load, times):
    table = "time,isl,osl\n{},3,4\n{},1,2\n".format(*times)
    objects = lines({"time": times[0], "isl": 3, "osl": 4}, {"time": times[1], "isl": 1, "osl": 2})

    assert rows(load(table)) == rows(load(objects)) == [(3, 4, None), (1, 2, None)]


def test_a_row_without_a_time_among_rows_with_one_is_skipped(load):
    requests = load("time,isl,osl\n1,3,4\n2,1,2\nSumme,4,6\n")
    assert (rows(requests), requests.skipped) == ([(3, 4, 0), (1, 2, 1)], {"no time": 1})


def test_bad_rows_are_counted_by_reason_and_count_takes_the_first_good_ones(load):
    table = "prompt_tokens,output_tokens\n5,0\n1,2\nx,3\n4,\n-1,4\n2.5,1\n9\n3,4\n5,6\n7,0\n"
    requests = load(table, count=2)
    assert rows(requests) == [(1, 2, None), (3, 4, None)]
    assert sum(requests.skipped.values()) == 7
    assert requests.remarks()[0] == "Skipped 2 rows of trace: no output, first at line 2."


def test_a_sheets_total_is_no_request(load):
    assert rows(load("id,isl,osl\na,5,6\nTotal,5,6\n")) == [(5, 6, None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("a,b\n1,2\n", "no line names columns of both lengths"),
        ("isl,osl\n", "it has no requests"),
        ('isl,osl\n1,"2\n3,4\n', "line 2: a quote opens"),
        ("time,isl,osl\n01/02/2024 9:00,1,1\n01/03/2024 9:00,1,1\n", "its day or its month first"),
        (lines({"question": "?"}, {"question": "!"}), "no lengths at line 1"),
        ('{"total_input_tokens": 5}', "--save-detailed"),
        ('{"input_lens": [1, 2], "output_lens": [1]}', "differ in length"),
        ('[{"isl": 1,', "it is not JSON"),
        (recorded(1000, (1, 10), version=2), "a record of version 2"),
        (gzip.compress(AZURE.encode(), mtime=0)[:-9], "cut short"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(load, content, cause):
    with pytest.raises(BadInputError, match=cause):
        load(content)


def test_a_misspelt_preset_lists_the_presets():
    with pytest.raises(BadInputError, match="chat, long-prompt, reasoning"):
        traffic.load("chatt")


def test_a_preset_is_seeded_and_a_larger_count_only_adds_requests():
    few, many = traffic.load("chat", count=10), traffic.load("chat", count=20)
    assert rows(few) == rows(many)[:10] != rows(traffic.load("chat", count=10, seed=1))
    assert few.synthetic


def test_the_reasoning_preset_has_the_published_shares():
    requests = traffic.load("reasoning", count=20_000)
    assert np.mean(requests.output_tokens > 5000) == pytest.approx(0.45, abs=0.01)
    assert np.mean((requests.prompt_tokens >= 50) & (requests.prompt_tokens <= 150)) > 0.7


@pytest.mark.parametrize(
    ("preset", "file", "count"),
    [("chat", "azure2023_conv.csv", 19_366), ("long-prompt", "arxiv_summarization.csv", 28_257)],
)
def test_a_preset_has_the_mean_lengths_of_its_public_trace(preset, file, count):
    real, drawn = traffic.load(str(public_data(f"llm/{file}"))), traffic.load(preset, count=count)
    assert (len(real), real.skipped) == (count, {})
    assert drawn.prompt_tokens.mean() == pytest.approx(real.prompt_tokens.mean(), rel=0.1)
    assert drawn.output_tokens.mean() == pytest.approx(real.output_tokens.mean(), rel=0.1)
