"""A server's record as a trace. Like the profile, it takes what is whole of one that was cut."""

from functools import partial
from typing import IO

from moorage.llm.record import Finished, Run
from moorage.llm.record.lines import Lines
from moorage.llm.record.source import CHUNK_BYTES, Source
from moorage.llm.traffic.requests import Collector, Traffic

_HEAD_BYTES = 4096


def is_record(file: IO[bytes]) -> bool:
    file.seek(0)
    return any(Lines(Source([file.read(_HEAD_BYTES)])))


def read(file: IO[bytes], name: str) -> Traffic:
    file.seek(0)
    source = Source(iter(partial(file.read, CHUNK_BYTES), b""))
    lines, requests = Lines(source), Collector()
    # Times count from a run's start. A run that has lost its first line follows what came before.
    started_s = last_s = 0.0
    epoch_s: float | None = None
    broken_at = 0

    def is_broken() -> bool:
        return bool(lines.cut or source.unclosed or source.corrupt)

    for line in lines:
        if not broken_at and is_broken():
            broken_at = lines.number
        if isinstance(line, Finished):
            prompt, output = line.prompt_tokens, line.output_tokens
            requests.add(lines.number, prompt, output, started_s + line.arrived_s)
            last_s = max(last_s, started_s + line.ended_s)
        elif isinstance(line, Run):
            epoch_s = line.started - last_s if epoch_s is None else epoch_s
            started_s = line.started - epoch_s
        elif line is None:
            started_s = last_s
    if is_broken():
        requests.skip("it breaks off", broken_at or lines.number, rows=max(1, lines.cut))
    if lines.damaged:
        requests.skip("damaged", lines.first_damaged, rows=lines.damaged)
    return requests.finish(name)
