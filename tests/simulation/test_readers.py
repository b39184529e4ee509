import gzip
import json
import re
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.errors import BadInputError
from moorage.simulation.readers import Hints, read_trace
from moorage.simulation.readers.columns import SACCT_LINE
from tests.support import ROOT, public_data

# One history, as a real sacct printed it: steps, an array, a heterogeneous job, a requeue, and
# names and commands that hold delimiters and line breaks. The JSON's steps are cut out.
REAL = Path(__file__).parent / "sacct-22.05"

# id, submit, wait, run, limit, nodes
JOBS = [
    (11, datetime(2024, 1, 2, 8, 0, 5, tzinfo=UTC), 60, 3600, 7200, 4),
    (12, datetime(2024, 1, 5, 23, 59, 0, tzinfo=UTC), 0, 90_061, 172_800, 1536),
    (13, datetime(2024, 1, 20, 12, 30, 0, tzinfo=UTC), 7000, 59, 600, 1),
]
HEADER = "job_id,submit_time,start_time,run_time,time_limit,nodes"


def table(moment=datetime.isoformat, length=str, count=str, delimiter=",", header=HEADER):
    rows = [header.split(",")]
    for job, submit, wait_s, run_s, limit_s, nodes in JOBS:
        start = submit + timedelta(seconds=wait_s)
        cells = [str(job), moment(submit), moment(start), length(run_s), length(limit_s)]
        rows.append([f'"{c}"' if delimiter in c else c for c in [*cells, count(nodes)]])
    return "".join(delimiter.join(row) + "\n" for row in rows)


def clock(seconds):
    return f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


@pytest.fixture
def read(tmp_path):
    def read(content, max_bytes=1 << 30, **hints):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / "log", Hints(**hints), max_bytes=max_bytes)

    return read


def rows_of(trace):
    columns = (trace.submit, trace.wait_s, trace.run_s, trace.limit_s, trace.size)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def figures(trace):
    return len(trace), int(trace.size.max(initial=0)), trace.node_seconds


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("jobs/theta_2022.swf", (23_911, 4_048, 104_021_245_885)),
        ("jobs/lumos_theta.csv", (14_374, 4_392, 40_807_984_174)),
        ("jobs/NASA-iPSC-1993-3.1-cln.swf.gz", (18_066, 128, 474_238_015)),
        ("jobs/RICC-2010-2.swf.gz", (447_784, 8_192, 94_418_301_028)),
        ("slurm/sacct-multiple-multiline.txt", (2, 128, 128 * 79_396 + 32 * 87_356)),
        ("slurm/sacct-output-invalid-utf8.txt", (2, 1, 99 + 7_212)),
        ("slurm/sacct-output-with-invalid-lines.txt", (0, 0, 0)),
        ("slurm/sacct-output.txt", (0, 0, 0)),
        ("slurm/sacct_22_5_9.json", (1, 4, 4 * 124_403)),
        ("slurm/sacct_23_11_5.json", (1, 1, 102_228_976)),
    ],
)
def test_public_logs_give_their_known_figures(name, expected):
    assert figures(read_trace(public_data(name))) == expected


@pytest.mark.parametrize("path", sorted(REAL.iterdir()), ids=lambda path: path.name)
def test_every_form_of_one_real_history_gives_the_same_jobs(path):
    trace = read_trace(path)

    jobs = sorted(zip(trace.start - 1798209685, trace.size, trace.run_s, strict=True))
    assert jobs == [
        *((0, 1, 2), (0, 1, 2), (0, 2, 3), (3, 1, 2), (4, 1, 2)),
        *((4, 2, 2), (7, 1, 2), (7, 3, 3), (15, 1, 4)),
    ]
    assert set(trace.skipped) <= {"job step"}
    assert {"3_1", "3_2", "9"} < set(trace.ids)
    assert "a|b,c;d `e" in trace.labels["name"]
    assert set(trace.labels["partition"]) == {"main"}


def test_manual_gives_the_sacct_line_that_errors_give():
    manual = (ROOT / "docs" / "trace.md").read_text()

    assert SACCT_LINE in " ".join(manual.replace("\\\n", "").split())


def us_date(moment):
    return f"{moment.month}/{moment.day}/{moment:%y %I:%M:%S %p}"


SAVED = {
    "clean": table(),
    "crlf and bom": "\ufeff" + table().replace("\n", "\r\n"),
    "utf-16": table(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(table().encode()),
    "title and blank rows": "Jobs, by start\n\n" + table().replace("\n", "\n\n,,,,,\n"),
    "empty columns": table().replace("\n", ",,\n"),
    "unnamed last column": table().replace("\n", ",7\n").replace(",7", ",", 1),
    "unsorted": "\n".join([HEADER, *table().splitlines()[:0:-1]]),
    "other names": table(header="ID,Submitted At,STARTED,Duration (s),Walltime,Node Count"),
    "hours": table(
        length=lambda s: repr(s / 3600), header=HEADER.replace("time,time_limit", "h,limit_h")
    ),
    "blanks": table(delimiter="   "),
    "decimal comma": table(length=lambda s: f"{s},0", delimiter=";"),
    "thousands": table(length="{:,}".format, count="{:,}".format),
    "points for thousands": table(
        length=lambda s: f"{s:,}".replace(",", "."),
        count=lambda n: f"{n:,}".replace(",", "."),
        delimiter="|",
    ),
    "slurm's k": table(count=lambda n: f"{n / 1024:.2f}K" if n > 1024 else str(n)),
    "slurm's lengths": table(length=lambda s: f"{s // 86400}-{clock(s)}"),
    "pandas' lengths": table(length=lambda s: f"{s // 86400} days {clock(s)}"),
    "iso lengths": table(length=lambda s: f"PT{s // 60}M{s % 60}S"),
    "unix": table(moment=lambda t: str(t.timestamp())),
    "unix ms": table(moment=lambda t: f"{t.timestamp() * 1000:.0f}"),
    "digits alone": table(moment="{:%Y%m%d%H%M%S}".format),
    "basic iso": table(moment="{:%Y%m%dT%H%M%SZ}".format),
    "moments in hours": table(
        moment=lambda t: repr(t.timestamp() / 3600),
        header=HEADER.replace("submit_time,start_time", "submit_h,start (hours)"),
    ),
    "a name that sacct has too": table(header=HEADER.replace("nodes", "nnodes")),
    "zone": table(moment=lambda t: str(t.astimezone(timezone(timedelta(hours=-5))))),
    "us": table(moment=us_date),
    "uk": table(moment="{:%d/%m/%Y %H:%M:%S}".format),
    "german": table(moment="{:%d.%m.%Y %H:%M:%S}".format, delimiter=";"),
    "ctime": table(moment="{:%a %b %d %H:%M:%S UTC %Y}".format),
    "month names": table(moment="{:%B %d, %Y %H:%M:%S}".format),
}


@pytest.mark.parametrize("how", SAVED)
def test_table_reads_the_same_however_it_was_saved(read, how):
    trace = read(SAVED[how])

    expected = [(submit.timestamp(), *rest) for _, submit, *rest in JOBS]
    np.testing.assert_allclose(rows_of(trace), expected, rtol=0, atol=1e-6)
    assert (trace.ids, trace.skipped) == (["11", "12", "13"], {})


TEXT = st.text('ab |,;"\n#', max_size=8)


@given(
    texts=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4),
    order=st.permutations(range(7)),
    delimiter=st.sampled_from(["|", ",", ";", "\t", "|#", "~~"]),
    trailing=st.booleans(),
)
def test_no_text_of_a_users_hides_or_alters_a_job_in_sacct_output(
    tmp_path_factory, texts, order, delimiter, trailing
):
    rows = [("JobID", "JobName", "Submit", "Elapsed", "NNodes", "SubmitLine", "State")]
    for number, (name, line) in enumerate(texts, 1):
        submit, elapsed = f"2024-01-0{number}T10:00:00", f"00:00:0{number}"
        rows.append((f"10{number}", name, submit, elapsed, str(number), line, "COMPLETED"))
    path = tmp_path_factory.getbasetemp() / "sacct.txt"
    end = delimiter * trailing + "\n"
    path.write_text("".join(delimiter.join(row[at] for at in order) + end for row in rows))

    trace = read_trace(path)

    numbers = list(range(1, len(texts) + 1))
    assert trace.ids == [f"10{number}" for number in numbers]
    assert trace.size.tolist() == trace.run_s.tolist() == numbers


def test_skipped_rows_are_counted_by_reason_with_their_first_place(read):
    header = "JobID|Submit|Start|Elapsed|NNodes|State"
    at = "2024-01-02T10:00:00"
    trace = read(
        f"""{header}
1|{at}|{at}|00:01:00|2|RUNNING
1.batch|{at}|{at}|00:01:00|1|RUNNING
2_[1-9%2]|{at}|Unknown|00:00:00|1|PENDING
3|{at}|{at}|00:01:00|0|FAILED
4|{at}|{at}|soon|1|FAILED
5|{at}|{at}
6|{at}|{at}|49710-06:28:15|1|FAILED
{header}
1|{at}|{at}|00:05:00|2|COMPLETED
"""
    )

    assert figures(trace) == (1, 2, 600)
    assert set(trace.skipped.values()) == {1}
    assert trace.first_skipped == {
        "job step": "line 3",
        "no run time": "line 4",
        "no size": "line 5",
        "unreadable value": "line 6: Elapsed is `soon`",
        "wrong number of fields": "line 7: the header has 6",
        "impossibly large": "line 8",
        "repeated header": "line 9",
        "repeated job": "job 1",
    }


def test_damaged_row_is_not_taken_for_a_further_line_of_the_name_above(read):
    at = "2024-01-02T10:00:00"
    trace = read(
        f"""JobID|Submit|Elapsed|NNodes|JobName
1|{at}|00:01:00|2|two
lines | of a name
2.00E+00|{at}|00:01:00|2|saved by a spreadsheet
3|{at}|00:0"""
    )

    assert (len(trace), trace.skipped) == (2, {"wrong number of fields": 1})


def test_rows_with_oddly_spelled_values_are_not_joined(read):
    rows = (f"{job}|1e+0|name|2024-01-02T10:00:00|6e+1|x|{job}\n" for job in (1, 2, 3))
    text = "JobID|NTasks|JobName|Submit|ElapsedRaw|Comment|NNodes\n" + "".join(rows)

    assert figures(read(text)) == figures(read(text.replace("1e+0", "1"))) == (3, 3, 360)


def test_hints_settle_what_a_table_does_not_say(read):
    text = "7;01/02/2024 00:00;1.500;2;64\n"
    names = ["id", "submit", "run_time", "nodes", "cpus"]

    one = read(text, columns=names, day_first=True, decimal=",")
    other = read(text, columns=names, day_first=False, decimal=".", by_processor=True)

    assert one.submit - other.submit == 30 * 86400
    assert (one.run_s, one.size, one.unit) == (1500, 2, "node")
    assert (other.run_s, other.size, other.unit) == (1.5, 64, "processor")


def test_limit_without_a_unit_is_minutes_if_jobs_would_be_far_past_it(read):
    trace = read("submit,run_time,time_limit,nodes\n0,3000,60,1\n5,50,10,1\n")

    assert trace.limit_s.tolist() == [3600, 600]
    assert "read as minutes" in trace.notes[0]


def test_first_day_of_1970_among_dates_is_no_submit_time(read):
    rows = "1,0,,5,1\n2,0,1700000000,5,1\n3,1700000009,,5,1\n"

    trace = read(f"id,submit,start,run,nodes\n{rows}")

    assert (trace.ids, trace.skipped) == (["2", "3"], {"no submit time": 1})


def test_damaged_tres_is_no_size(read):
    trace = read("JobID|ElapsedRaw|AllocTRES\n1|60|cpu=2,node=.\n")

    assert trace.skipped == {"no size": 1}


@pytest.mark.parametrize(
    ("header", "doubtful", "sound", "remark"),
    [
        ("submit,run,nodes,cpus", "0,60,2,128\n0,60,1,1", "0,60,2,128\n0,60,1,64", "33% .*--cpus"),
        ("submit,run,nodes,limit", "0,9000,1,3", "0,9000,1,8990", "over twice their limit"),
    ],
)
def test_doubtful_reading_is_remarked_on(read, header, doubtful, sound, remark):
    assert re.search(remark, *read(f"{header}\n{doubtful}\n").remarks())
    assert read(f"{header}\n{sound}\n").remarks() == []


def test_steps_that_cannot_be_told_from_jobs_are_remarked_on(read):
    assert "--allocations" in read("Submit|ElapsedRaw|NNodes\n1700000000|60|1\n").remarks()[0]


def test_json_of_21_08_has_its_start_taken_from_its_end(read):
    time = {"submission": 100, "eligible": 100, "start": 100, "end": 900, "elapsed": 300}
    job = {"job_id": 5, "allocation_nodes": 2, "time": time | {"limit": 0xFFFFFFFF}}
    export = json.dumps({"jobs": [job, {"job_id": "?"}]}, indent=1)

    trace = read(f"sacct: warning: slow\n{export}\n{export}")

    assert (trace.wait_s, trace.run_s, np.isnan(trace.limit_s)) == (500, 300, True)
    assert trace.skipped == {"unreadable value": 2, "repeated job": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("1|2|3\n", "no line names its columns.*--columns"),
        ("JobID|State|NNodes\n1|FAILED|2\n", "no column for a run time.*sacct --allusers"),
        ("submit,run,nodes\n01/02/2024 10:00,5,1\n", "line 2, column submit: 01/02/2024.*--dates"),
        ("submit;run;nodes\n0;1.500;1\n", "line 2, column run: 1.500.*--decimal"),
        ("submit,run,nodes\n1.67253E+09,5,1\n", "a spreadsheet has rounded"),
        ("submit,run,nodes\n45293.741,5,1\n", "a spreadsheet's day numbers"),
        ("submit,run,nodes\n20240131,5,1\n", "days with no time"),
        ("start,end,duration,nodes\n0,5400,90,1\n", "line 2: duration is `90`.*unit in its name"),
        (
            "submit,run,nodes,cpus\n0,5,1,8\nsubmit,run,cpus,nodes\n",
            "line 3 is a header with other",
        ),
        ("submit,run,nodes\nYstday 10:00,5,1\n", "line 2: submit is `Ystday 10:00`.*no full date"),
        ('submit,run,nodes,name\n0,5,1,"a\n1,5,1,b\n', "line 2: a quote opens"),
        ('{"jobs": [{"job_id": 1', "cut short"),
        ('{"nodes": []}', "has no `jobs`"),
        ('{"jobs": [], "errors": [{"error": "no database"}]}', "sacct reported.*no database"),
        ('{"a":' * 100_000, "cut short or damaged"),
        ("%YAML 1.1\n", "YAML"),
        (gzip.compress(table().encode(), mtime=0)[:-20], "gzip data is cut short"),
        (b"PK\x03\x04", "spreadsheet"),
        ("x" * 5_000_000, "a line of over"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_log_that_cannot_be_read_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(BadInputError, match=cause):
        read(content)


@pytest.mark.parametrize(("pack", "cause"), [(bytes, ";"), (gzip.compress, " once decompressed")])
def test_log_past_the_limit_is_refused_before_it_is_parsed(read, pack, cause):
    with pytest.raises(BadInputError, match=f"over 100,000 bytes{cause}"):
        read(pack(b"PK\x03\x04" + b"0" * 100_000), max_bytes=100_000)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{0} {0} 0 60 2 -1 -1 2 600 -1 1 1 1 1 1 1 -1 -1\n"),
        ("JobID|Submit|Elapsed|NNodes|Comment\n", "{0}|{0}|00:01:00|2|" + "x" * 2000 + "\n"),
    ],
    ids=["swf", "sacct"],
)
def test_memory_grows_by_the_job_and_not_by_the_file(tmp_path, header, row):
    def peak_bytes(jobs):
        (tmp_path / "log").write_text(header + "".join(map(row.format, range(jobs))))
        tracemalloc.start()
        try:
            assert len(read_trace(tmp_path / "log")) == jobs
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(8000) - peak_bytes(2000) < 6000 * 500


def test_job_that_runs_across_a_change_of_clocks_has_its_true_length(read):
    log = "nodes,start,end\n1,2024-03-10 01:30:00 EST,2024-03-10 03:30:00 EDT\n"
    assert read(log).run_s.tolist() == [3600]


def test_row_of_units_under_the_header_is_not_passed_over(read):
    with pytest.raises(BadInputError, match="line 2 gives run_time in min"):
        read("submit,run_time,nodes\n(s),(min),\n0,5,1\n")
