import errno
import gzip
import os
import threading

import msgspec
import pytest

from moorage.errors import BadInputError
from moorage.llm.record import Gap, Line, Run, Step
from moorage.llm.scheduler import writer
from moorage.llm.scheduler.writer import Writer
from tests.support import wait_for

RUN = Run(
    **dict.fromkeys(["started", "engine", "blocks", "block_bytes", "max_model_len"], 0),
    **dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "watermark"], 0),
    **dict.fromkeys(["model", "vllm", "policy"], ""),
    modelled=False,
    prefix_caching=False,
    groups=(),
)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(writer, "_FLUSH_S", 0.01)


def read(path):
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return msgspec.json.Decoder(Line).decode_lines(text)


@pytest.mark.parametrize("name", ["r.jsonl", "r.jsonl.gz"])
def test_a_running_server_can_be_read_and_a_requeued_one_appends(tmp_path, name):
    for count in 2, 4:
        record = Writer(tmp_path / name, RUN)
        record.write(Step(1, 1))
        wait_for(lambda: len(read(tmp_path / name)) == count, "the step")  # noqa: B023
        record.close()

    assert read(tmp_path / name) == [RUN, Step(1, 1)] * 2


def test_half_a_line_does_not_spoil_the_next_run(tmp_path):
    (tmp_path / "r").write_text('{"kind":"st')
    Writer(tmp_path / "r", RUN).close()

    assert msgspec.json.decode((tmp_path / "r").read_text().splitlines()[1], type=Line) == RUN


def test_engines_and_servers_never_share_a_file(tmp_path):
    runs = RUN, msgspec.structs.replace(RUN, engine=1), RUN
    records = [Writer(tmp_path / "r.jsonl.gz", run) for run in runs]
    for record in records:
        record.close()

    assert [record.path.name for record in records[:2]] == ["r.jsonl.gz", "r.dp1.jsonl.gz"]
    assert [read(record.path) for record in records] == [[run] for run in runs]


def test_a_place_that_cannot_be_written_is_named_at_the_start(tmp_path):
    with pytest.raises(BadInputError, match="cannot write the record: Is a directory"):
        Writer(tmp_path, RUN)


def test_a_full_disk_leaves_a_counted_gap_and_no_torn_line(tmp_path, monkeypatch):
    record, write = Writer(tmp_path / "r.gz", RUN), os.write

    def fill(fd, data):
        if fd != record._fd:
            return write(fd, data)
        write(fd, data[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "write", fill)
        record.write(Step(1, 1))
        record.write(Step(2, 1))
        wait_for(lambda: record._lost == 2, "the loss")
    record.write(Step(3, 1))
    record.close()

    assert read(record.path) == [RUN, Gap(2), Step(3, 1)]


def test_a_stalled_disk_takes_bounded_memory_and_holds_up_no_step(tmp_path, monkeypatch):
    record, stalled, freed = Writer(tmp_path / "r", RUN), threading.Event(), threading.Event()
    append = record._append
    monkeypatch.setattr(writer, "_MOST_LINES", 2)
    record._append = lambda text: (stalled.set(), freed.wait(), append(text))
    stalled.wait()
    for second in range(5):
        record.write(Step(second, 1))
    freed.set()
    record.close()

    assert read(record.path) == [RUN, Step(0, 1), Step(1, 1), Gap(3)]
