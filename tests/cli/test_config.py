import json
import os

from tests.support import moorage


def check(tmp_path, text, *options):
    (tmp_path / "site.toml").write_text(text)
    # No Slurm is on this PATH.
    env = os.environ | {"PATH": str(tmp_path), "MOORAGE_CONFIG": "site.toml"}
    return moorage(*options, cwd=tmp_path, env=env)


BROKEN = '[preemption]\nmode = "enfroce"\n\n[victims]\nmin_runtime = "5 min"\n'


def test_check_names_every_fault_as_a_daemon_does(tmp_path):
    checked = check(tmp_path, BROKEN, "config", "check", "site.toml")
    daemon = check(tmp_path, BROKEN, "daemon", "planner")

    assert (checked.returncode, checked.stdout, daemon.returncode) == (2, "", 2)
    assert checked.stderr.splitlines() == [
        'site.toml:2: preemption.mode: must be off, observe or enforce, not "enfroce"; '
        'did you mean "enforce"?',
        "site.toml:5: victims.min_runtime: unknown key; did you mean min_run_time?",
    ]
    assert checked.stderr in daemon.stderr


def test_json_gives_line_key_and_nearest_key(tmp_path):
    done = check(tmp_path, BROKEN, "config", "check", "--json")

    report = json.loads(done.stdout)
    assert (done.returncode, report["file"], report["valid"]) == (2, "site.toml", False)
    assert [(fault["line"], fault["key"], fault["nearest"]) for fault in report["faults"]] == [
        (2, "preemption.mode", '"enforce"'),
        (5, "victims.min_runtime", "victims.min_run_time"),
    ]


def test_missing_file_is_a_fault_in_json_too(tmp_path):
    done = check(tmp_path, "", "config", "check", "other.toml", "--json")

    assert done.returncode == 2
    assert "no such file" in json.loads(done.stdout)["faults"][0]["message"]


def test_settings_that_cannot_work_together_are_valid_with_warnings(tmp_path):
    text = '[[urgent]]\nusers = []\nmax_nodes = 1\n[node]\npool = "20G"\n[saves]\nmax_time = "9s"'
    done = check(tmp_path, text, "config", "check")

    assert done.returncode == 0
    assert [line.split(": ")[1:3] for line in done.stdout.splitlines()[:-1]] == [
        ["site.toml", "victims.partitions"],
        ["site.toml:2", "urgent[0].users"],
        ["site.toml:4", "node.pool_per_user"],
        ["site.toml:6", "saves.default_time"],
    ]
    assert done.stdout.endswith("site.toml is valid, with 4 warnings.\n")


def test_gpu_settings_that_cannot_work_together_are_warned_of(tmp_path):
    text = (
        '[gpus]\npartitions = ["share"]\nmeans = ["driver"]\nmps_dir = "/run/mps"\nmode = "off"\n'
        '[[gpu_model]]\ntype = "t4"\nshards = 14\nmemory = "14G"\npartitions = ["shaer"]\n'
        '[pairing]\nmode = "enforce"\n'
    )
    warnings = json.loads(check(tmp_path, text, "config", "check", "--json").stdout)["warnings"]

    assert [(warning["line"], warning["key"]) for warning in warnings] == [
        (10, "gpu_model[0].partitions"),
        (2, "gpus.partitions"),
        (4, "gpus.mps_dir"),
        (12, "pairing.mode"),
    ]
