import gzip
import json

import pytest

from moorage.errors import BadInputError
from moorage.llm.search.problems import Problem, read_problems
from tests.support import public_data


def read(tmp_path, data):
    (tmp_path / "p.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_problems(str(tmp_path / "p.jsonl"))


@pytest.mark.parametrize(
    ("entry", "name", "answer"),
    [
        ({"question": "Q", "answer": "2 * 600 = <<2*600=1200>>1200\n#### 1,200"}, None, "1,200"),
        ({"problem": "Q", "solution": "...", "answer": r"\pi", "unique_id": "a/1"}, "a/1", r"\pi"),
        ({"problem": "Q", "solution": r"So $\boxed{3}$."}, None, r"So $\boxed{3}$."),
        ({"Prompt": "Q", "Answer": 0, "id": 7}, "7", "0"),
        ({"question": "Q", "answer": None}, None, None),
    ],
    ids=["GSM8K", "MATH-500", "MATH", "plain", "unanswered"],
)
def test_each_layout_is_read(tmp_path, entry, name, answer):
    assert read(tmp_path, json.dumps(entry)) == [Problem(1, name, "Q", answer)]


def test_other_ways_to_save_it_give_the_same(tmp_path):
    entries = [{"question": "Zoë\u2028has", "answer": "1"}, {"question": "Q", "answer": 2.50}]
    text = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in entries)
    forms = text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())
    for data in *forms, json.dumps(entries, indent=2):
        assert read(tmp_path, data) == [(1, None, "Zoë\u2028has", "1"), (2, None, "Q", "2.5")]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "it has no problems"),
        (b'{"question": "Q"}\n{"question": "R', "line 2: not JSON"),
        (b"question,answer\n", "line 1: not JSON"),
        (b'\n{"text": "Q"}', "line 2: it has no text under question.*its keys are text"),
        (b'"Q"', "line 1: not an object"),
        (b'{"question": "Q", "answer": [1]}', "its answer is neither text nor a number"),
        (b'{"question": "Zo\xeb"}', "line 1: it has bytes that are not UTF-8"),
        (b'{"question": "\\ud83d"}', "half of a Unicode character"),
    ],
)
def test_fault_is_named_with_its_line(tmp_path, data, said):
    with pytest.raises(BadInputError, match=said):
        read(tmp_path, data)


def test_gsm8k_is_read_whole():
    problems = read_problems(str(public_data("llm/gsm8k_test.jsonl")))

    assert len(problems) == 1319
    assert all(each.answer.replace(",", "").lstrip("-").isdigit() for each in problems)
