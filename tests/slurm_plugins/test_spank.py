"""The SPANK plugin's flags and environment, and that jobs without the flags never notice it."""

import os
import pwd
import shutil
import signal

import pytest

from tests.cluster import Job
from tests.support import wait_for

FLAGS = ("--urgent=", "--ckpt-dir=", "--ckpt-signal=", "--ckpt-command=", "--ckpt-continue=")


def test_flags_are_in_the_help_of_sbatch_srun_and_salloc(cluster):
    for command in ("sbatch", "srun", "salloc"):
        shown = cluster.out(command, "--help")
        assert [flag for flag in FLAGS if flag not in shown] == []


def test_folder_is_expanded_and_steps_keep_it_after_a_cd(cluster):
    script = "#SBATCH --ckpt-dir='my ckpt/%j-100%%'\ncd /; srun printenv MOORAGE_CKPT_DIR"
    job = cluster.sbatch(script, "-N2").wait("COMPLETED")

    assert job.log.splitlines() == [f"{job.folder}/my ckpt/{job.id}-100%"] * 2


@pytest.mark.parametrize(("pattern", "expected"), [("/c/%A-%a", "/c/1-{}"), ("/c/%A", "/c/1/{}")])
def test_array_elements_never_share_a_folder(cluster, pattern, expected):
    array = cluster.sbatch("printenv MOORAGE_CKPT_DIR", "--array=4,7", f"--ckpt-dir={pattern}")

    for index in (4, 7):
        element = Job(cluster, f"{array.id}_{index}", array.folder).wait_log("\n")
        assert element.log.strip() == expected.format(index)


def test_step_keeps_its_folder_and_attempt_when_slurms_variables_are_cleared(cluster):
    script = """
    if [ -z "$SLURM_RESTART_COUNT" ]; then echo up; exec sleep 3000; fi
    unset $(compgen -v SLURM_ | grep -vx -e SLURM_JOB_ID -e SLURM_CONF)
    srun sh -c 'echo "step $SLURM_RESTART_COUNT $MOORAGE_CKPT_DIR $MOORAGE_NOTICE_FILE"'
    sbatch --wait -o inner --wrap='env | grep -c ^MOORAGE_CKPT_DIR; true'
    """
    job = cluster.sbatch(script, "--ckpt-dir=ckpt").wait_log("up")
    cluster.out("scontrol", "requeue", job.id)
    job.wait("PENDING")
    cluster.out("scontrol", "update", f"JobId={job.id}", "StartTime=now+3")
    job.wait("COMPLETED")
    assert f"step 1 {job.folder}/ckpt " in job.log
    assert f"/jobs/{job.id}.1/notice.json" in job.log
    assert (job.folder / "inner").read_text() == "0\n"


def test_flags_reach_a_job_that_exports_nothing(cluster):
    job = cluster.sbatch("echo $MOORAGE_CKPT_DIR", "--export=NONE", "--ckpt-dir=~/c")

    assert job.wait("COMPLETED").log == f"{pwd.getpwuid(os.getuid()).pw_dir}/c\n"


def test_job_that_starts_before_the_node_daemon_ever_has_can_be_asked_later(cluster):
    cluster.sandbox.kill("node.n1")
    shutil.rmtree(cluster.sandbox.folder / "run" / "n1")
    victim = cluster.sbatch("python count.py", "-N2", "--ckpt-dir=c").wait_log("starts at")
    cluster.sandbox.start("node.n1")

    victim.wait_askable()
    cluster.urgent().wait("COMPLETED")
    assert "lost no work" in victim.log


def test_job_submitted_from_a_job_inherits_no_flag(cluster):
    script = "sbatch --parsable --wrap 'env | grep -e ^MOORAGE_ -e OPTION_moorage; echo end'"
    outer = cluster.sbatch(script, "--urgent=1m", "--ckpt-dir=c").wait("COMPLETED")
    inner = Job(cluster, outer.log.strip(), outer.folder).wait("COMPLETED")

    assert "urgent" in outer.field("admin_comment")
    assert "moorage" not in inner.field("admin_comment")
    assert [line for line in inner.log.split() if not line.startswith("MOORAGE_CONFIG")] == ["end"]


def test_only_checkpointing_jobs_append_to_their_log(cluster):
    for flags, expected in [
        (["--ckpt-dir=c"], "old\nnew\n"),
        (["--ckpt-dir=c", "--open-mode=truncate"], "new\n"),
        ([], "new\n"),
    ]:
        log = cluster.work / "log"
        log.write_text("old\n")
        cluster.sbatch("echo new", f"--output={log}", *flags).wait("COMPLETED")
        assert log.read_text() == expected


def assert_jobs_run_as_ever(cluster):
    plain = cluster.sbatch("srun echo step; exit 7", "-N2")
    flagged = cluster.sbatch(
        'set -e; touch "$MOORAGE_SAVED_FILE" save; (until [ ! -e save ]; do sleep 0.1; done; '
        "touch stop) & python count.py",
        "--ckpt-dir=ckpt",
    )
    assert plain.wait("FAILED").log == "step\nstep\n"
    assert "ExitCode=7:0" in cluster.out("scontrol", "show", "job", plain.id)
    assert list(flagged.wait("COMPLETED").folder.glob("ckpt/checkpoint-*"))
    wait_for(lambda: cluster.node_states() == {"idle"}, "idle nodes")


def test_jobs_run_with_the_daemons_dead(cluster):
    """P9."""
    for daemon in ("planner", "node.n1", "node.n2"):
        cluster.sandbox.kill(daemon)

    assert_jobs_run_as_ever(cluster)
    cluster.urgent().wait("COMPLETED")
    status = cluster.run("moorage", "status")
    assert status.returncode == 1
    assert "no answer from the planner" in status.stderr


def test_jobs_run_with_the_daemons_hung(cluster):
    """P9."""
    for daemon in ("planner", "node.n1", "node.n2"):
        os.kill(cluster.sandbox.pid(daemon), signal.SIGSTOP)

    assert_jobs_run_as_ever(cluster)


def test_jobs_run_when_nothing_can_be_written_to_the_run_folder(cluster):
    """P9, with a full disk."""
    for node in ("n1", "n2"):
        for job in range(1, 4):
            folder = cluster.sandbox.folder / "run" / node / "jobs" / f"{job}.0"
            folder.mkdir()
            (folder / f"step.{0xFFFFFFFB}").symlink_to("/dev/full")

    assert_jobs_run_as_ever(cluster)


def test_jobs_run_with_every_file_of_ours_broken_and_urgency_fails_closed(cluster):
    """P9."""
    etc = cluster.sandbox.folder / "etc"
    (etc / "moorage.toml").write_text("[planner\n")
    (etc / "moorage_policy.lua").write_text("return {")
    for daemon in ("planner", "node.n1", "node.n2", "slurmctld"):
        cluster.sandbox.kill(daemon, signal.SIGTERM)
        cluster.sandbox.start(daemon)

    assert_jobs_run_as_ever(cluster)
    refused = cluster.run("sbatch", "--urgent=1m", "--wrap=true")
    assert refused.returncode != 0
    assert "the site's rules cannot be read" in refused.stderr
    assert "moorage.toml:1: Expected ']'" in cluster.daemon_log("planner")


def test_plain_jobs_run_when_neither_plugin_loads(cluster):
    """P9."""
    cluster.sandbox.kill("slurmctld", signal.SIGTERM)
    for name in ("lib/moorage.so", "etc/moorage_submit.lua"):
        (cluster.sandbox.folder / name).unlink()
        (cluster.sandbox.folder / name).write_text("garbage (")
    script = cluster.sandbox.folder / "etc" / "job_submit.lua"
    own = "function slurm_job_submit() return 0 end\nfunction slurm_job_modify() return 0 end\n"
    script.write_text(own + script.read_text())
    cluster.sandbox.start("slurmctld")

    assert cluster.sbatch("srun echo step", "-N2").wait("COMPLETED").log.count("step\n") == 2
    assert "moorage_submit.lua" in cluster.daemon_log("slurmctld")
    wait_for(lambda: cluster.node_states() == {"idle"}, "idle nodes")
