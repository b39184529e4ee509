import copy
import json
import subprocess
import sys

import pytest

from moorage.cli import plan as command
from moorage.cli.problems import read_problems
from moorage.errors import BadInputError
from moorage.policies.preemption import Candidate, Option
from tests.support import moorage, public_data

PROBLEM = {
    "name": "storm",
    "need": 4,
    "deadline": 30,
    "jobs": [
        {
            "id": "11",
            "nodes": 2,
            "kill_loss": 900,
            "options": [{"name": "app", "seconds": 30, "loss": 10}],
        },
        {"id": "12", "nodes": 2, "kill_loss": 500, "options": []},
    ],
}
TEXT = json.dumps(PROBLEM, indent=1)
INFEASIBLE = {**PROBLEM, "need": 5}


def plan(document, *flags):
    return moorage("plan", "--from", "-", *flags, input=json.dumps(document))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "p.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(str(path))

    return read


def test_equals_the_optimum_on_every_public_case():
    path = public_data("jobs/planner_cases.json")
    result = moorage("plan", "--from", path, "--json")
    assert result.returncode == 0, result.stderr
    for case, answer in zip(json.loads(path.read_text()), json.loads(result.stdout), strict=True):
        assert answer["loss"] == case["optimum"], case["name"]
        assert answer["feasible"] == (case["optimum"] is not None)
        if not answer["feasible"]:
            continue
        jobs = {job["id"]: job for job in case["jobs"]}
        nodes = seconds = loss = 0
        for victim in answer["victims"]:
            job = jobs.pop(victim["id"])
            offered = [{"name": "kill", "seconds": 0, "loss": job["kill_loss"]}, *job["options"]]
            [action] = [each for each in offered if each["name"] == victim["action"]]
            nodes += job["nodes"]
            seconds += action["seconds"]
            loss += action["loss"]
        assert nodes >= case["need"]
        assert seconds == answer["seconds"] <= case["deadline"]
        assert loss == answer["loss"]
        assert answer["curve"][-1] == {"deadline": seconds, "loss": loss}


def test_json_has_the_plan_and_the_curve():
    result = plan(PROBLEM, "--json")
    answer = json.loads(result.stdout, parse_float=str)
    assert float(answer.pop("solve_seconds")) >= 0
    assert answer == {
        "feasible": True,
        "loss": 510,
        "seconds": 30,
        "victims": [{"id": "11", "action": "app"}, {"id": "12", "action": "kill"}],
        "curve": [{"deadline": 0, "loss": 1400}, {"deadline": 30, "loss": 510}],
        "gap": "0.0",
        "exact": True,
    }
    assert result.returncode == 0


def test_people_see_the_victims_and_what_waiting_saves():
    lines = [" ".join(line.split()) for line in plan(PROBLEM).stdout.splitlines()]
    assert lines[0] == "Freeing 4 nodes within 30 s loses 510 node-seconds and takes 30 s."
    assert "11 2 app 30 s 10 node-seconds" in lines
    assert "12 2 kill 0 s 500 node-seconds" in lines
    assert "30 s 510 node-seconds 64% 1 1" in lines


def test_problem_too_large_to_prove_gets_a_plan_and_its_gap(monkeypatch, capsys):
    monkeypatch.setattr(command, "_CURVE_S", 0)
    jobs = [Candidate(str(n), 2, 2**n, (Option("save", 2**n, 0),)) for n in range(1, 30)]
    answer = command.solve(jobs, 57, 2**29 + 5)
    shown = command.answer_json(answer)
    command.print_answer(answer)

    assert (shown["exact"], len(shown["victims"])) == (False, 29)
    assert shown["loss"] * (1 - shown["gap"]) <= 2**29 - 6 <= shown["loss"]
    assert "has a gap of at most" in capsys.readouterr().out


def test_a_job_id_is_shown_as_text():
    problem = copy.deepcopy(PROBLEM)
    problem["jobs"][0]["id"] = "[/b]\x1b[2J"
    assert "[/b]\\x1b[2J" in plan(problem).stdout


def test_one_infeasible_problem_exits_1():
    result = plan(INFEASIBLE)
    assert result.returncode == 1
    assert "No plan frees 5 nodes: the jobs that may be preempted hold 4." in result.stdout


def test_a_list_exits_0_even_if_it_is_infeasible():
    result = plan([INFEASIBLE], "--json")
    [answer] = json.loads(result.stdout)
    assert result.returncode == 0
    assert (answer["feasible"], answer["loss"], answer["victims"]) == (False, None, [])


def test_bad_input_exits_2_and_says_where_it_is(tmp_path):
    path = tmp_path / "p.json"
    path.write_text(f"[{TEXT}, {TEXT.replace('500', '-5')}]")
    result = moorage("plan", "--from", path, "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"moorage: {path}: problem 2 (storm): job 12: kill_loss=-5: ")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("900", "NaN", "job 11: kill_loss=NaN: out of range"),
        ("900", "1e999", "job 11: kill_loss=Infinity: out of range"),
        ("900", "9" * 400, "job 11: kill_loss=999"),
        ("900", "9" * 5000, "too many digits"),
        ("900", "true", "kill_loss=true: not a number"),
        ("900", '"1,900"', 'kill_loss="1,900": not a number'),
        ('"seconds": 30', '"seconds": -1', "job 11: option number 1: seconds=-1: out of range"),
        ('"need": 4', '"need": 3.5', "need=3.5: not a whole number"),
        ('"need": 4', '"need": 4, "need": 2', '"need" is given twice'),
        ('"need": 4,', "", '"need" is missing'),
        ('"options"', '"Options"', 'job 11: "options" is missing; rename "Options"'),
        ('"12"', "11", 'id="11": used by 2 jobs'),
        ('"12"', "null", "job number 2: id=null: not a name"),
        ('"12"', '"\\ud800"', "not valid Unicode"),
        ('"app"', '"kill"', 'job 11: option number 1: name="kill"'),
        ('"loss": 10', '"loss": 1}, {"name": "app", "seconds": 1, "loss": 1', "used by 2 options"),
        ("[]", "{}", "job 12: options={...}: not a list"),
        ("[]", "[3]", "option number 1: 3: not an object"),
        ('"storm",', '"storm"', "line 3, column 2: not JSON"),
        (TEXT, " ", "empty"),
        (TEXT, "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:24],
)
def test_a_fault_is_named(read, old, new, message):
    with pytest.raises(BadInputError) as raised:
        read(TEXT.replace(old, new))
    assert message in str(raised.value)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(BadInputError, match="gone: No such file"):
        read_problems(str(tmp_path / "gone"))


def test_an_endless_file_is_refused():
    with pytest.raises(BadInputError, match="larger than 64 MiB"):
        read_problems("/dev/zero")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace('"11"', "11"),
        TEXT.replace('"nodes": 2', '"nodes": 2.0').replace("900", "9e2"),
        TEXT.replace("900", '"900"'),
        TEXT.replace("[]", "null"),
        TEXT.replace('"options": []', '"user": "ann"'),
        TEXT.replace('"deadline": 30', '"deadline": 30.9').replace('s": 30', 's": 29.1'),
    ],
    ids=["bom", "utf-16", "bare-id", "floats", "quoted", "null", "other-key", "fractions"],
)
def test_other_spellings_read_as_the_clean_file(read, content):
    assert repr(read(content)) == repr(read(TEXT))


def test_the_command_line_starts_without_numpy():
    code = "import sys, moorage.cli.main as m; m.application(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
