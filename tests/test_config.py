import contextlib
import typing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage import config
from moorage.errors import BadInputError
from tests.support import ROOT


def load(tmp_path, content):
    path = tmp_path / "moorage.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load(path)


def test_empty_file_evicts_nobody(tmp_path):
    site = load(tmp_path, "")

    assert (site.preemption.mode, site.urgent, site.victims.partitions) == ("observe", (), ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_times_and_sizes_are_read_as_people_type_them(tmp_path, encoding):
    text = '[victims]\r\nmin_run_time = "1:30:00"\r\n[node]\r\npool = "1.5 GiB"\r\n'
    site = load(tmp_path, text.encode(encoding))

    assert (site.victims.min_run_time, site.node.pool) == (5400, 3 << 29)


def test_rate_and_an_unquoted_clock_are_read_too(tmp_path):
    site = load(tmp_path, '[flush_behind]\nrate = "500 MB/s"\n[saves]\nmax_time = 00:20:00')

    assert (site.flush_behind.rate, site.saves.max_time) == (500 << 20, 1200)


URGENT = '[[urgent]]\nusers = ["ana"]\nmax_nodes = 1\n'
# The file, and its one fault.
FAULTS = {
    "[victims]\nmin_runtime = 0": "2: victims.min_runtime: unknown key; did you mean min_run_time?",
    "[victims]\nMinRunTime = 0": "did you mean min_run_time?",
    "[victims]\ncolour = 0": "unknown key; choose from partitions, qos,",
    '[victims]\nlease = "9s"': "2: victims.lease: unknown key here; lease belongs in [preemption]",
    '[victims]\nlaunchtime = "9s"': "launch_time belongs in [preemption]",
    'mode = "off"': "1: mode: unknown key here; mode belongs in [preemption] or [flush_behind]",
    '\n[premption]\nmode = "off"': "2: premption: unknown section; did you mean preemption?",
    '[images]\nruntime = "/bin/x"': "unknown section; did you mean [containers]?",
    '[urgent]\nusers = ["ana"]\nmax_nodes = 1': "1: urgent: write [[urgent]]",
    "[[victims]]": "1: victims: write [victims]",
    "victims = 3": "victims: must be a section",
    "[victims]\nmin_run_time = 300": 'victims.min_run_time: 300: give a unit, as in "300s"',
    '[time_limit]\nlead = "60"': "time_limit.lead: 60: give a unit",
    "[node]\npool = 4096": 'node.pool: 4096: give a unit, as in "4096M"',
    '[victims]\npartitions = "a, b"': 'did you mean ["a", "b"]?',
    '[victims]\npartitions = ["a,b"]': '2: victims.partitions: has "a,b", which is no name',
    '[victims]\nqos = ["low*"]': "which is no name",
    '[victims]\nmay_cancel = "no"': 'must be true or false, not "no"; did you mean false?',
    '[preemption]\nmode = "on"': 'or enforce, not "on"; did you mean "enforce"',
    '[preemption]\nmode = "Obsreve"': 'did you mean "observe"?',
    '[preemption]\n\nlease = "5m"': "3: preemption.lease: must be from 5s to 60s",
    "[planner]\nport = 70000": "must be a whole number from 1 to 65,535, not 70000",
    '[planner]\nhost = "\uff43tl"': "planner.host: must be in ASCII",
    '[cluster]\nslurm_user = ""': "cluster.slurm_user: must be one user's name or uid",
    "```toml\n[planner]": "```toml: Markdown, not TOML; take the line out",
    '[planner]\nhost =\xa0"ctl"': 'not TOML; write host = "ctl"',
    '[planner]\nhost = "ctl:6830"': "planner.host: must be one name or address",
    "[saves]\nmargin = nan": "saves.margin: must be a number from 1 to 100",
    '[node]\nrun_dir = "/run/my dir"': "node.run_dir: must be an absolute path without spaces",
    '[offload]\npaths = ["scratch"]': '2: offload.paths: has "scratch"; write an absolute path',
    '[offload]\npaths = ["/local/%j"]': "in which %u is the user and %n the node",
    '[node]\npool = "lots"': "node.pool: lots: not a size",
    '[flush_behind]\nrate = "0"': "flush_behind.rate: must be above zero",
    '[flush_behind]\nmode = "enforce"\nmemory = "1G"': "3: flush_behind.memory: must hold",
    URGENT + "[[urgent]]\nmax_nodes = 4": "4: urgent[1]: name users, accounts or qos",
    '[[urgent]]\nusers = ["ana"]': "urgent[0]: missing key max_nodes",
    '[[urgent]]\nuser = ["ana"]\nmax_nodes = 1': "urgent[0].user: unknown key; did you mean users?",
    '[[urgent]]\nusers = [\n"a", # ]\n"b",\n]\nmaxnodes = 1': "6: urgent[0].maxnodes: unknown key",
    'node.pool = "1G"\nsaves = {margin = 0}': "2: saves.margin: must be",
    "[node]\npool = 8 GB # plenty": 'not TOML; write pool = "8 GB"',
    "[node]\npool: \u201c8G\u201d": 'write pool = "8G"',
    "[victims]\npartitions = [a, b]": 'write partitions = ["a", "b"]',
    "[victims]\nmay_cancel = True": "write may_cancel = true",
    "[victims]\nmax_evictions = 1\nmax_evictions = 2": "3: max_evictions is set twice",
    "[victims]\n[victims]": "2: [victims] is there already",
    '[victims]\nqos = ["a",\n\n': "2: ",
    "[planner": "1: Expected ']'",
    "[planner]".encode("utf-16"): "not UTF-8",
}


@pytest.mark.parametrize("content", FAULTS)
def test_fault_is_named_once_with_its_file_line_and_key(tmp_path, content):
    with pytest.raises(BadInputError) as raised:
        load(tmp_path, content)

    (message,) = str(raised.value).splitlines()
    assert message.startswith(f"{tmp_path}/moorage.toml:") and FAULTS[content] in message


def test_one_fault_hides_no_other(tmp_path):
    text = """\
[planner]
poll = "5m"
metrics_port = 6830
[nod]
pool = 8G
pool_per_user = "much"
[urgent]
users = "ana"
"""
    with pytest.raises(BadInputError) as raised:
        load(tmp_path, text)

    assert [fault.line for fault in raised.value.faults] == [2, 3, 4, 5, 6, 7, 7, 8]


WORDS = "[node] [[urgent]] [urgent] [planner] [ ] { } = . , ' \" pool users poll port urgent node"
VALUES = ["\n", "\n", " = ", '"8G"', "1e999", "9" * 400, "true", "[1]", "{a=1}", "1979-05-27", '""']


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split() + VALUES), max_size=12).map("".join))
def test_any_text_is_read_or_refused_in_words(tmp_path_factory, text):
    with contextlib.suppress(BadInputError):
        assert isinstance(load(tmp_path_factory.getbasetemp(), text), config.Config)


def test_manual_lists_every_key():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    for section in msgspec.structs.fields(config.Config):
        kind, *_ = typing.get_args(section.type) or [section.type]
        for key in kind.__struct_fields__:
            assert f"`{section.name}.{key}`" in manual
