import json
import os
import pty
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from moorage.cli import progress
from moorage.simulation import assumptions
from moorage.simulation.rivals import POLICIES
from moorage.simulation.scenario import Scenario
from tests.checkpoint.jobs import _MPI_ENVIRONMENT, _PRIVATE_NETWORK
from tests.support import moorage, require

HOSTILE = "</th><script>alert(1)</script><img src=x onerror=\"a('&')\">\u202e"


@pytest.fixture
def log(tmp_path):
    """Sixteen nodes that are always full, and some jobs of a high QOS."""
    rows = ["JobID|Submit|ElapsedRaw|NNodes|Timelimit|QOS|JobName"]
    for job in range(120):
        run_s, qos = (600, "high") if job % 20 == 19 else (9000 + 97 * job, "normal")
        rows.append(
            f"{job}|{1_700_000_000 + 1500 * job}|{run_s}|{1 + job % 4}|1-00:00:00|{qos}|{HOSTILE}"
        )
    (tmp_path / "log.txt").write_text("\n".join(rows))
    return tmp_path / "log.txt"


def runs(*arguments):
    done = moorage("simulate", *arguments, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["runs"]


def test_synthetic_log_ranks_the_policies_as_expected():
    (run,) = runs()

    figures = run["policies"]
    lost = {policy: each["lost_node_hours"] for policy, each in figures.items()}
    assert list(figures) == list(POLICIES)
    assert 0 == lost["none"] < lost["moorage"] < lost["moorage-kill"] < lost["slurm"]
    assert 0 < lost["slurm-ckpt"] < lost["moorage-kill"]
    assert figures["none"]["deadlines_met"] < figures["moorage"]["deadlines_met"] == 90
    assert figures["moorage"]["saved"] == pytest.approx(1 - lost["moorage"] / lost["slurm"])
    assert len({each["useful_node_hours"] for each in figures.values()}) == 1


def test_printed_assumptions_are_options_that_repeat_the_replay(log):
    given = ["--nodes=16", "--urgent-every=2h", "--checkpointing=0.5", "--saves-every=90m"]
    shown = moorage("simulate", log, *given).stdout

    printed = re.findall(r"--[a-z-]+=\S+", shown)
    assert {flag[2:].partition("=")[0] for flag in printed} == set(assumptions.FLAGS)
    assert moorage("simulate", log, *printed).stdout == shown
    assert (
        moorage("simulate", log, *printed, "--seed=1").stdout.partition("Results")[2] not in shown
    )


def test_help_gives_the_real_defaults():
    shown = " ".join(moorage("simulate", "--help").stdout.replace("-\n", "-\0").split())
    shown = shown.replace("\0 ", "")

    for flag, default in assumptions.options(Scenario()).items():
        assert re.search(rf"--{flag} [^[]*\[default: {default}", shown), flag


def test_urgent_jobs_are_picked_by_a_filter_and_wide_jobs_left_out(log):
    (run,) = runs(log, "--urgent", "qos=high", "--nodes=8", "--policy=moorage")
    (narrow,) = runs(log, "--nodes=3", "--policy=none")

    assert (run["policies"]["moorage"]["urgent_jobs"], run["left_out"]) == (6, 0)
    assert narrow["left_out"] == 30


def test_runaway_job_changes_no_figure(log):
    header, *rows = log.read_text().splitlines()
    rows = [f"State|{header}", *(f"COMPLETED|{row}" for row in rows)]
    log.write_text("\n".join(rows))
    without = runs(log, "--policy=slurm")
    log.write_text("\n".join([*rows, "RUNNING|999|1600000000|100180000|1|1-00:00:00|normal|x"]))

    assert runs(log, "--policy=slurm") == without
    assert "1 row skipped: runaway job, first at job 999" in moorage("simulate", log).stdout


SWEEP = ["--nodes=16", "--urgent-every=3h", "--deadline=1m,15m", "--seed=1-2"]


def under_mpi(ranks, *arguments, **options):
    require(shutil.which("mpirun"), "Open MPI")
    launch = ["-c", _PRIVATE_NETWORK, "mpirun", "--oversubscribe", "-n", ranks, sys.executable]
    argv = [sys.executable, *map(str, [*launch, "-m", "moorage", "simulate", *arguments])]
    env = os.environ | _MPI_ENVIRONMENT
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120, **options)


def test_sweep_over_mpi_ranks_gives_what_one_process_gives(log, tmp_path):
    alone = runs(log, *SWEEP, "--report", tmp_path / "alone.html")

    done = under_mpi(3, log, *SWEEP, "--json", "--report", tmp_path / "spread.html")

    assert json.loads(done.stdout)["ranks"] == 3
    assert json.loads(done.stdout)["runs"] == alone
    assert (tmp_path / "spread.html").read_text() == (tmp_path / "alone.html").read_text()
    assert [(run["assumptions"]["deadline"], run["assumptions"]["seed"]) for run in alone] == [
        *(("1m", "1"), ("1m", "2"), ("15m", "1"), ("15m", "2"))
    ]


def test_sweep_runs_under_srun(start_cluster, log):
    cluster = start_cluster(2, with_moorage=False)

    done = cluster.out("srun", "-N2", "--mpi=pmix", "moorage", "simulate", log, *SWEEP, "--json")

    assert (json.loads(done)["ranks"], json.loads(done)["runs"]) == (2, runs(log, *SWEEP))


def test_bad_input_under_mpi_is_said_once_and_ends_every_rank(log):
    done = under_mpi(2, "-", "--urgent=qos=top", input=log.read_text())

    assert (done.returncode, done.stderr.count("moorage: --urgent=qos=top")) == (2, 1)


def test_several_tasks_without_mpi4py_are_told_how_to_install_it():
    code = "import sys; sys.modules['mpi4py'] = None; from moorage.cli.main import main; main()"
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "4"}

    done = subprocess.run([sys.executable, "-c", code, "simulate"], env=env, capture_output=True)

    assert done.returncode == 2
    assert b"started as 4 tasks" in done.stderr and b".[mpi]" in done.stderr


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_report_stands_alone_and_keeps_users_text_as_text(log, tmp_path):
    named = log.rename(tmp_path / "<iframe src=x>.txt")

    (run,) = runs(
        named, "--nodes=8", "--urgent=qos=high|<a href=x>", "--report", tmp_path / "r.html"
    )

    page = Page(tmp_path / "r.html")
    assert not page.tags & {"script", "img", "iframe", "a", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert not re.search(r"url\(|@import|\u202e", (tmp_path / "r.html").read_text())
    for text in (HOSTILE[:-1], named.name, "<a href=x>", "Delay against loss", "One hand-over"):
        assert text in page.text
    assert f"{run['policies']['moorage']['saved']:.0%} less work than Slurm's default" in page.text
    assert "Deadlines met6 of 6Slurm's default: 6 of 6" in page.text
    assert all(policy.title in page.text for policy in POLICIES.values())


def test_report_claims_no_saving_where_nobody_is_evicted(log, tmp_path):
    runs(log, "--nodes=1000", "--policy=none", "--report", tmp_path / "r.html")

    assert "nothing for Moorage to save" in Page(tmp_path / "r.html").text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--deadline=5x", "--deadline=5x: not a time"),
        ("--nodes=1,024", "without separators"),
        ("--node-memory=1,024", "without separators"),
        ("--nodes=4 --urgent-nodes=5", "the machine has only 4 nodes"),
        ("--checkpointing=50", "a share such as 50%"),
        ("--policy=best", "choose from none, slurm"),
        ("--urgent=qos=high --urgent-every=1h", "give only one"),
        ("--seed=1-99999", "the most is 10,000"),
        ("--report=nowhere/r.html", "its folder does not exist"),
        ("--report=log.txt", "left alone"),
    ],
)
def test_bad_option_exits_2_with_the_cause(log, arguments, cause):
    before = log.read_text()

    done = moorage("simulate", log, *arguments.split(), cwd=log.parent)

    assert (done.returncode, done.stdout, log.read_text()) == (2, "", before)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "JobID|Submit|Elapsed|NNodes\n1.0|0|00:01:00|1\n",
            "no job that ran (skipped: job step: 1)",
        ),
        ("JobID|Elapsed|NNodes\n1|00:01:00|1\n", "no submit or start times"),
    ],
)
def test_log_that_cannot_be_replayed_is_refused(text, cause):
    done = moorage("simulate", "-", input=text)

    assert done.returncode == 2
    assert cause in done.stderr


def test_terminal_shows_a_bar_while_the_json_stays_clean():
    ours, theirs = pty.openpty()
    code = "import moorage.cli.main as m, moorage.cli.progress as p; p._QUIET_S = 0; m.main()"
    argv = [sys.executable, "-c", code, "simulate", "--policy=slurm", "--json"]

    done = subprocess.run(
        argv, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )

    assert re.search(r"Replaying.*━.*\d+%", os.read(ours, 1 << 16).decode(errors="replace"))
    assert json.loads(done.stdout)["runs"]
    os.close(ours)
    os.close(theirs)


def test_batch_jobs_log_gets_lines_and_no_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0)

    with progress.progress("Replaying") as tell:
        tell(0.25)

    assert capsys.readouterr().err == "moorage: replaying: 25%\n"
