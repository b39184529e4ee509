"""Which of a site's scripts would kill a flusher. They are only read, never run."""

import pytest

from moorage.doctor.epilogs import SPARING_LINE
from tests.doctor.reports import alarms, assert_says, lines, made_up, write


def host_with(root, script, site=None, **others):
    write(root, {"epilog": f"#!/bin/bash\n{script}\n"} | others)
    return made_up(root, site, Epilog=str(root / "epilog"))


@pytest.mark.parametrize(
    "line",
    [
        # As in the slurm.epilog.clean that Slurm used to ship.
        "pkill -KILL -U $SLURM_UID",
        '/usr/bin/pkill -9 -u "${SLURM_JOB_USER}" >/dev/null 2>&1 || true',
        'if killall -9 --user "$SLURM_JOB_USER" ; then :; fi',
        "pkill -u $SLURM_JOB_USER python",
        "pgrep -u $SLURM_JOB_UID | xargs -r kill -9",
        "kill -9 $(ps -o pid= -u $SLURM_JOB_USER)",
        'su "$SLURM_JOB_USER" -c "kill -9 -1"',
        'subprocess.run(["pkill", "-9", "-u", user])',
        "pkill -9 \\\n  -U $SLURM_JOB_UID",
        "for p in $(pgrep -u $SLURM_JOB_UID); do\n  kill -9 $p\ndone",
    ],
)
def test_a_kill_of_the_users_processes_is_found(tmp_path, line):
    found = alarms(host_with(tmp_path, line), "epilogs")
    assert_says(found, f"warning: {tmp_path}/epilog:2: ...a flusher...{SPARING_LINE}")


@pytest.mark.parametrize(
    "line",
    [
        "# pkill -9 -u $SLURM_JOB_USER",
        'logger "would pkill -u $SLURM_JOB_USER"',
        "pkill -u $SLURM_JOB_USER nvidia-cuda-mps",
        "pkill -0 -u $SLURM_JOB_USER && logger strays",
        "pkill -9 -s $SESSION -u $SLURM_JOB_USER",
        "killall -q dcgmi",
        "kill -1 $(cat /run/rsyslogd.pid)",
        "pgrep -u $SLURM_JOB_USER >>/var/log/strays",
        "rm -rf /tmp/job.$SLURM_JOB_ID",
        "rm -rf /dev/shm/*",
        "rm -rf /run/user/$SLURM_JOB_UID",
        "n=$(pgrep -c -u $SLURM_JOB_UID)\nkill -HUP $(cat /run/dcgm.pid)",
        'find /run -maxdepth 1 -name "gpu-$SLURM_JOB_ID.lock" -delete',
        "[ -d /run ] && rm -f /run/x.pid",
        f"for pid in $(pgrep -u $SLURM_JOB_UID); do\n  {SPARING_LINE}\n  kill -9 $pid\ndone",
    ],
)
def test_what_spares_a_flusher_gives_no_alarm(tmp_path, line):
    assert alarms(host_with(tmp_path, line), "epilogs") == []


def test_it_is_an_error_where_victims_flush_behind(tmp_path):
    host = host_with(tmp_path, "pkill -U $SLURM_UID", {"flush_behind": {"mode": "enforce"}})
    assert_says(alarms(host, "epilogs"), "error...each evicted job's newest checkpoint")


@pytest.mark.parametrize(
    "call",
    [
        "run-parts {}/epilog.d",
        'D={}\nfor part in "$D"/epilog.d/*; do "$part"; done',
        '. "$(dirname "$0")/epilog.d/50-clean"',
    ],
)
def test_scripts_that_it_calls_are_followed_even_in_a_circle(tmp_path, call):
    part = {"epilog.d/50-clean": f"#!/bin/sh\n{tmp_path}/epilog\nkillall -u $SLURM_JOB_USER\n"}
    found = alarms(host_with(tmp_path, call.format(tmp_path), **part), "epilogs")
    assert_says(found, "warning...epilog.d/50-clean:3")


def test_node_health_check_is_judged_by_its_configuration(tmp_path):
    rules = "* || check_ps_unauth_users log syslog\n* || check_ps_userproc_lineage log kill\n"
    write(tmp_path, {"nhc": "#!/bin/sh\npkill -U $x\n", "etc/nhc/nhc.conf": rules})
    host = made_up(tmp_path, HealthCheckProgram=str(tmp_path / "nhc"))
    assert_says(alarms(host, "epilogs"), "warning...nhc.conf:2...would kill a flusher")
    write(tmp_path, {"etc/nhc/nhc.conf": "* || check_ps_unauth_users die\n"})
    assert_says(alarms(host, "epilogs"), "error...nhc.conf:1...would drain the node")


def test_wipes_and_what_cannot_be_read_are_told_of(tmp_path):
    host = host_with(tmp_path, "rm -rf /run/*")
    assert_says(lines(host, "epilogs"), "error...empties /run/moorage")
    host_with(tmp_path, "find /scratch -user $SLURM_JOB_USER -delete")
    assert_says(lines(host, "epilogs"), "note...wipes /scratch...`local=`", "ok")
    host_with(tmp_path, "\0")
    assert_says(lines(host, "epilogs"), "note...is not text", "ok")
    (tmp_path / "epilog").unlink()
    assert_says(lines(host, "epilogs"), "note...matches nothing", "ok")
