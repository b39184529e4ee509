import gzip
import json
import subprocess
import sys

from tests.support import moorage

LOG = """JobID|Submit|Elapsed|NNodes|NCPUS
1|2024-01-02T10:00:00|01:00:00|2|16
1.0|2024-01-02T10:00:00|01:00:00|2|16
2|2024-01-09T10:00:00|\x1b[31m|1|1
"""


def test_json_has_the_figures_and_the_skipped_rows():
    figures = json.loads(moorage("trace", "-", "--json", input=LOG).stdout)

    assert {"jobs": 1, "skipped": 2, "max_size": 2, "node_seconds": 7200}.items() <= figures.items()
    assert figures["skipped_by_reason"] == {"job step": 1, "unreadable value": 1}


def test_people_are_shown_where_rows_were_skipped_and_no_control_code():
    shown = moorage("trace", "-", "--cpus-per-node", 8, input=LOG).stdout

    assert "16 processors" in shown
    assert r"line 4: Elapsed is `\x1b[31m`" in shown


def test_gzipped_pipe_without_a_header_is_read_by_the_columns_given():
    argv = [sys.executable, "-m", "moorage", "trace", "-", "--json"]
    argv.append("--columns=JobID%20,Submit,Elapsed,NNodes,NCPUS")
    rows = gzip.compress(LOG.partition("\n")[2].encode())

    assert json.loads(subprocess.check_output(argv, input=rows))["node_seconds"] == 7200


def test_bad_input_exits_2_with_the_cause(tmp_path):
    missing = moorage("trace", tmp_path / "none")
    large = moorage("trace", "-", "--max-input=10", input=LOG)

    assert (missing.returncode, large.returncode) == (2, 2)
    assert "none: No such file" in missing.stderr
    assert "over 10 bytes" in large.stderr
