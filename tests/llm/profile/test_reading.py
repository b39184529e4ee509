import gzip
import random
import tracemalloc
import zlib

import numpy as np
import pytest

from moorage.errors import BadInputError
from moorage.llm.profile import digest, reading, stretch, study
from moorage.llm.profile.report import page
from moorage.llm.record import Finished, Step
from moorage.llm.record.source import Source
from tests.llm.profile.server import RUN, profile_of, read, requests, run_with, serve, text

TRAFFIC = requests(20, outputs=(10, 60))
LINES = serve(TRAFFIC, run_with(blocks=60))
STEPS = sum(isinstance(line, Step) for line in LINES)
FIRST = text(LINES)
SECOND = text([run_with(started=RUN.started + 600), *LINES[1:]])


def unclosed(data):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)


def test_totals_are_those_of_the_traffic(tmp_path):
    profile = profile_of(tmp_path, FIRST)

    totals = profile.totals
    assert totals.prompt_tokens == totals.prefill_tokens == sum(each[1] for each in TRAFFIC)
    assert totals.generated_tokens == totals.decode_tokens + 20 == sum(each[2] for each in TRAFFIC)
    assert totals.preemptions == sum(x.preemptions for x in LINES if isinstance(x, Finished)) > 0
    assert (totals.requests, totals.steps, profile.notes) == (20, STEPS, [])


@pytest.mark.parametrize(
    "data",
    [
        FIRST + SECOND,
        gzip.compress(FIRST) + gzip.compress(SECOND) + bytes(100),
        b"".join(gzip.compress((FIRST + SECOND)[at : at + 999]) for at in range(0, 99_999, 999)),
        b"\xef\xbb\xbf" + (FIRST + b"\n" + SECOND).replace(b"\n", b"\r\n").strip(),
        (FIRST + b'{"kind":"new","a":[1]}\n' + SECOND).replace(b'"took_s"', b'"new":{},"took_s"'),
    ],
    ids=["plain", "members", "blocks", "windows", "unknown"],
)
def test_two_runs_in_a_file_read_the_same_in_any_form(tmp_path, data):
    (tmp_path / "record").write_bytes(data)

    profile = read(tmp_path / "record")

    assert [each.totals.steps for each in profile.runs] == [STEPS, STEPS]
    assert (profile.totals.requests, profile.notes) == (40, [])


@pytest.mark.parametrize("pack", [bytes, unclosed])
def test_run_that_was_killed_anywhere_loses_only_its_end(tmp_path, pack):
    packed = pack(FIRST)
    for cut in random.Random(0).sample(range(400, len(packed)), 12):
        kept = packed[:cut] if pack is bytes else zlib.decompressobj(31).decompress(packed[:cut])
        whole = [line for line in kept.splitlines() if line.endswith(b"}")]
        (tmp_path / "record").write_bytes(packed[:cut] + pack(SECOND))

        profile = read(tmp_path / "record")

        killed, requeued = (each.totals for each in profile.runs)
        assert killed.steps + killed.requests == len(whole) - 1
        assert (requeued.steps, requeued.requests) == (STEPS, 20)
        assert ["breaks off" in note for note in profile.notes] == [True] or kept.endswith(b"\n")


def test_members_are_found_wherever_the_reads_fall():
    data = unclosed(FIRST)[:-30] + gzip.compress(SECOND) + unclosed(FIRST)

    def lines(size):
        source = Source(data[at : at + size] for at in range(0, len(data), size))
        return [line for some in source for line in some], source.unclosed, source.corrupt

    assert lines(len(data))[1:] == (2, 0)
    assert all(lines(size) == lines(len(data)) for size in (2, 7, 4097))


def test_zeros_that_a_crash_left_do_not_hide_the_next_run(tmp_path):
    profile = profile_of(tmp_path, FIRST[:-9] + bytes(1 << 20) + SECOND)

    assert [each.totals.requests for each in profile.runs] == [19, 20]


def test_damaged_gzip_is_named_and_the_next_member_is_read(tmp_path):
    profile = profile_of(tmp_path, unclosed(FIRST) + b"\xff" * 50 + gzip.compress(SECOND))

    assert profile.totals.steps == 2 * STEPS
    assert "its gzip data is damaged" in profile.notes[0]


def test_damaged_lines_are_counted_and_skipped(tmp_path):
    damaged = [
        b"\xff\xfenot JSON",
        b'{"kind":"step","ended_s":1,',
        b'{"kind":"step","ended_s":"soon","took_s":1}',
        b'{"kind":"step","ended_s":1,"took_s":-1}',
        b'{"kind":"step","ended_s":1,"took_s":1,"blocks":1' + b"0" * 400 + b"}",
        text([Finished(0, 1, 10**15, 1, 1, "stop", 0)]).strip(),
        b'{"kind":[]}',
        b'{"kind":"st p"}',
        b"[" * 5000,
    ]
    lines = FIRST.splitlines()

    profile = profile_of(tmp_path, b"\n".join([*lines[:3], *damaged, *lines[3:]]))

    assert (profile.totals.steps, profile.totals.requests) == (STEPS, 20)
    assert "skipped 9 damaged lines, the first at line 4" in profile.notes[0]


@pytest.mark.parametrize("blocks", [b'"blocks":0', b'"blocks":"'])
def test_run_with_a_damaged_first_line_is_not_taken_for_the_one_before(tmp_path, blocks):
    profile = profile_of(tmp_path, FIRST + SECOND.replace(b'"blocks":200', blocks, 1))

    assert [each.totals.steps for each in profile.runs] == [STEPS]
    assert profile.totals.steps == 2 * STEPS
    assert "a run's first line is missing" in profile.notes[-1]


def test_unknown_reason_for_waiting_counts_as_another(tmp_path):
    verdict = profile_of(tmp_path, FIRST.replace(b'"cache"', b'"moon"')).main.verdict

    assert verdict.bound == "other"


def test_record_that_ends_between_two_writes_says_that_requests_were_running(tmp_path):
    profile = profile_of(tmp_path, gzip.compress(text(LINES[: len(LINES) // 2])))

    assert "it ends while requests were running" in profile.notes[0]


def test_lines_that_the_server_dropped_are_told(tmp_path):
    profile = profile_of(tmp_path, FIRST + b'{"kind":"gap","lines":1200}\n')

    assert "dropped 1,200 lines while its disk stalled, so the totals are short" in profile.notes[0]


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (FIRST + b'{"kind":"run","version":2}', "a record of version 2.*use a newer Moorage"),
        (FIRST.replace(b'"version":1', b'"version":3'), "a record of version 3"),
        (text(LINES[1:]), 'no sound line of the kind "run"'),
        (FIRST.replace(b'"blocks":60,', b"", 1), "line 1: .*missing required field `blocks`"),
        (b"prompt,output\n1,2\n", "it is no record"),
        (b'{"kind":"pod"}\n', "it is no record"),
        (b"\x28\xb5\x2f\xfd", "pipe it through zstdcat"),
    ],
    ids=range(7),
)
def test_what_is_no_record_is_refused_by_name(tmp_path, data, fault):
    with pytest.raises(BadInputError, match=f"record.jsonl: .*{fault}"):
        profile_of(tmp_path, data)


@pytest.mark.parametrize("data", [b"", gzip.compress(b""), FIRST[:30], text([RUN])], ids=range(4))
def test_record_without_steps_has_no_verdict(tmp_path, data):
    profile = profile_of(tmp_path, data)

    assert (profile.main, profile.totals.steps) == (None, 0)
    assert "Nothing was served" in page(profile)


def test_folder_gives_each_engine_once_and_ignores_other_files(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(FIRST)
    (tmp_path / "a.dp1.jsonl.gz").write_bytes(gzip.compress(text([run_with(engine=1), *LINES[1:]])))
    (tmp_path / "0-earlier-copy").write_bytes(text(LINES[:50]))
    (tmp_path / "slurm-1.out").write_text("INFO started\n")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "hello"}\n')

    profile = read(tmp_path, tmp_path / "a.jsonl")

    assert [(each.run.engine, each.totals.steps) for each in profile.runs] == [
        (0, STEPS),
        (1, STEPS),
    ]
    assert "0-earlier-copy repeats a run" in profile.notes[-1]
    assert "a.dp1.jsonl.gz is another engine's record" in read(tmp_path / "a.jsonl").notes[0]


def test_naming_only_the_tagged_engines_notes_the_first(tmp_path):
    (tmp_path / "a.dp1.jsonl").write_bytes(text([run_with(engine=1), *LINES[1:]]))
    assert read(tmp_path / "a.dp1.jsonl").notes == []

    (tmp_path / "a.jsonl").write_bytes(FIRST)
    (note,) = read(tmp_path / "a.dp1.jsonl").notes
    assert "a.jsonl is another engine's record" in note


def test_only_the_longest_of_many_runs_are_kept_in_detail(tmp_path):
    runs = [[run_with(engine=at), *LINES[1 : 20 + 5 * (at * 5 % 12)]] for at in range(12)]

    profile = profile_of(tmp_path, b"".join(map(text, runs)))

    by_length = sorted(profile.runs, key=lambda each: each.totals.steps)
    assert [bool(each.advice) for each in by_length] == [False] * 4 + [True] * study.DETAILED
    assert page(profile).count("<details>") == study.DETAILED - 1


def test_bins_hold_every_token_and_spread_a_long_step(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_AT_A_TIME", 50)
    lines = [*LINES, Step(100, 50, prefill_tokens=5000, blocks=7, running=1)]

    found = profile_of(tmp_path, lines).main

    series = found.digest.series
    for name in ("prefill_tokens", "decode_tokens", "recomputed_tokens", "preemptions"):
        assert series.sums(name).sum() == pytest.approx(getattr(found.totals, name))
    late, idle = series.edges_s[:-1] > 51, np.abs(series.edges_s[:-1] - 30) < 10
    assert series.means("prefill_tokens")[late] == pytest.approx(100)
    assert series.peak_blocks[late] == pytest.approx(7)
    assert not series.means("running")[idle].any()


def test_memory_and_page_do_not_grow_with_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_AT_A_TIME", 500)
    monkeypatch.setattr(stretch, "REQUESTS", 50)
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1 << 14)

    def measure(steps):
        lines = [RUN]
        for at in range(steps):
            lines.append(Step(at + 1, 0.5 + at % 7 / 20, decode_tokens=1 + at % 4, blocks=at % 99))
            lines += [Finished(at, at + 1, 5, 5, 5, "stop", at)] * (at % 5 == 0)
        (tmp_path / "record").write_bytes(text(lines))
        tracemalloc.start()
        profile = read(tmp_path / "record")
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        study.model(profile, 1, lambda share: None)
        return peak_bytes, len(page(profile))

    short, long = measure(2000), measure(16_000)

    assert long[0] < 2 * short[0]
    assert long[1] < 1.2 * short[1]
