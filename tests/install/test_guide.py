"""The admin guide's own commands, as written, on a plain Slurm with its own Lua and prolog."""

import re
from pathlib import Path

import pytest

from tests.install.debian import SLURM_DEBS
from tests.support import ROOT, wait_for

SLURM_CONF = """\
ClusterName=plain
SlurmctldHost=head
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1
JobSubmitPlugins=lua
Prolog=/etc/slurm/prolog
NodeName=head CPUs=2 RealMemory=2000
PartitionName=batch Nodes=head Default=YES
"""
SCRIPT = """\
local function is_banned(job) return job.name == "mine-coins" end

function slurm_job_submit(job, partitions, uid)
    if is_banned(job) then
        slurm.log_user("not on this cluster")
        return slurm.ERROR
    end
    job.admin_comment = "checked-by-site"
    return slurm.SUCCESS
end

function slurm_job_modify(change, job, partitions, uid)
    return slurm.SUCCESS
end

return slurm.SUCCESS"""
USER = "beamline"
# What Slurm, the user's jobs and the stand-in for systemd write as they run.
RUNNING = ("var/lib/slurm", f"home/{USER}", "run/systemctl")


def guide():
    """The commands under each heading, in order."""
    page = (ROOT / "docs" / "administration.md").read_text()
    sections = (section.partition("\n") for section in page.split("\n## ")[1:])
    blocks = {title: re.findall(r"(?ms)^```sh\n(.*?)^```", text) for title, _, text in sections}
    return {title: commands for title, commands in blocks.items() if commands}


def start_plain_slurm(system):
    system.shell(f"apt-get install -y {SLURM_DEBS}/*.deb && useradd -m {USER}")
    system.write("/etc/slurm/slurm.conf", SLURM_CONF)
    # No cgroups are mounted, which slurmd's own choice of plugin would not accept.
    system.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    system.write("/etc/slurm/job_submit.lua", SCRIPT)
    system.write("/etc/slurm/prolog", "#!/bin/sh\necho $SLURM_JOB_ID >>/var/log/prolog\n", 0o755)
    stand_in = Path(__file__).parent / "programs" / "systemctl.py"
    system.write("/usr/local/sbin/systemctl", stand_in.read_text(), 0o755)
    system.shell("install -d -o munge /run/munge && runuser -u munge munged && slurmctld && slurmd")
    wait_for(lambda: "idle" in system.shell("sinfo -ho %t || true"), "the node")


def assert_site_works(system):
    """A plain job, which hears nothing of Moorage, passes through the site's Lua and prolog."""
    said = system.shell("srun printenv SLURM_JOB_ID", USER)
    assert "moorage" not in said and "spank" not in said
    (job,) = re.findall(r"(?m)^\d+$", said)
    assert job in system.path("/var/log/prolog").read_text().split()
    assert "AdminComment=checked-by-site" in system.shell(f"scontrol show job {job}")
    assert "not on this cluster" in system.shell("! sbatch -J mine-coins --wrap true", USER)


def submit_urgent(system, user=USER):
    return system.shell("sbatch --test-only --urgent=5m --wrap true || echo refused", user)


@pytest.mark.lasts(200)
@pytest.mark.timeout(1200)
def test_the_guide_puts_moorage_on_runs_the_main_job_and_leaves_no_difference(system):
    steps = guide()

    def follow(title, user="root"):
        return system.shell(steps[title].pop(0), user)

    start_plain_slurm(system)
    assert_site_works(system)
    before = system.files(*RUNNING)

    while steps["Install"]:
        follow("Install")
    assert_site_works(system)
    assert "may not run urgent jobs" in submit_urgent(system)

    follow("From observe to enforce")
    assert "only observes" in submit_urgent(system)
    assert "may not run urgent jobs" in submit_urgent(system, "root")
    follow("From observe to enforce")
    assert submit_urgent(system).startswith("sbatch: Job ")

    said = follow("Try it", USER)
    assert "\nhead\n" in said and "preempted" in said
    log = system.path(f"/home/{USER}/count.log")
    wait_for(lambda: len(re.findall(r"(?s)from step.*?\n\d+\n", log.read_text())) == 2, "a restart")
    first, second = map(int, re.findall(r"from step (\d+)", log.read_text()))
    assert first == 0 < second
    counted = [int(line) for line in log.read_text().split("\n")[:-1] if line.isdecimal()]
    assert counted == list(range(len(counted))) and len(counted) > second
    victim = system.shell("squeue -ho %i").strip()
    assert system.path("/var/log/prolog").read_text().split().count(victim) == 2
    follow("Try it", USER)

    follow("Switch it off")
    assert "switched off" in submit_urgent(system)
    assert_site_works(system)
    follow("Switch it off")
    assert submit_urgent(system).startswith("sbatch: Job ")

    follow("Upgrade")
    assert submit_urgent(system).startswith("sbatch: Job ")
    assert "Traceback" not in system.shell("cat /var/log/moorage-*.log")

    follow("Uninstall")
    assert "unrecognized option" in submit_urgent(system)
    assert "moorage" not in system.shell("! sbatch --reservation=moorage_1 --wrap true", USER)
    assert_site_works(system)
    assert system.files(*RUNNING) ^ before == set()
    assert not [title for title, commands in steps.items() if commands]
