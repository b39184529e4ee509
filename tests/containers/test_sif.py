"""--sif on real Slurm and Apptainer: what works inside, and that nothing runs outside."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from moorage.slurm import plugins
from tests.cluster import Job
from tests.support import require, wait_for

RUNTIME = ("squashfuse", "starter", plugins.LAUNCHER)
INTERACTIVE_STEP = 0xFFFFFFFA
SINGULARITY = "/opt/singularityce/bin/singularity"
PYXIS = """
#include <slurm/spank.h>
SPANK_PLUGIN(pyxis, 1)
static int take(int value, const char *text, int remote) { return 0; }
static struct spank_option option = {"container-image", "IMAGE", "", 1, 0, take};
int slurm_spank_init(spank_t spank, int n, char **a)
{ return spank_option_register(spank, &option); }
"""
# Prints each signal that it gets, and then something that only a living image can tell it.
LISTENER = """
for name in USR1 USR2 HUP INT; do trap "echo got $name" $name; done
trap 'echo "got TERM $(cat /marker)"; exit 7' TERM
echo ready; while :; do sleep 0.05; done
"""


def submit(cluster, script, *flags, user=None):
    """`script` is the whole file."""
    folder = cluster.new_folder(user)
    (folder / "job.sh").write_text(script)
    return Job(
        cluster,
        cluster.out("sbatch", "--parsable", *flags, "job.sh", user=user, cwd=folder),
        folder,
    )


def with_host_python(image, python):
    prefixes = {
        "/usr",
        "/etc/alternatives",
        "/etc/openmpi",
        sys.base_prefix,
        Path(python).parents[1],
    }
    return [f"--sif={image}", "--sif-bind=" + ",".join(map(str, prefixes))]


def processes_of(cluster, job):
    """All that a cgroup would hold. Without one, Slurm misses those whose parent has ended."""
    wanted = {"SLURM_JOB_ID": job.id, "SLURM_CONF": cluster.env["SLURM_CONF"]}
    everyone = {p.pid: p for p in psutil.process_iter(["environ", "name", "ppid"])}
    found = {
        pid for pid, p in everyone.items() if wanted.items() <= (p.info["environ"] or {}).items()
    }
    while more := {pid for pid, p in everyone.items() if p.info["ppid"] in found} - found:
        found |= more
    return [everyone[pid] for pid in found]


def test_script_and_tasks_run_in_the_image_as_they_were_given(start_cluster, image, tmp_path):
    prolog = tmp_path / "prolog"
    prolog.write_text("#!/bin/sh\necho export FROM_PROLOG=yes\n")
    prolog.chmod(0o755)
    cluster = start_cluster(slurm_conf={"TaskProlog": str(prolog)})
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "only-on-host").symlink_to("/bin/true")
    cluster.env["PATH"] += f":{tmp_path}/bin"
    script = (
        "#!/bin/sh\n#SBATCH --sif=../link.sif\ncat /marker $0\n"
        'echo "$FROM_IMAGE $FROM_PROLOG $(pwd)"; only-on-host; exit 3\n'
    )
    (cluster.work / "link.sif").symlink_to(image)
    job = submit(cluster, script).wait("FAILED")
    assert job.log.startswith(f"inside\n{script}yes yes {job.folder}\n")
    assert "only-on-host: not found" in job.log
    assert job.exit_status == 3

    bare = submit(cluster, "#!/bin/awk BEGIN{print 6*7}\n", "--export=NONE", f"--sif={image}")
    assert bare.wait("COMPLETED").log == "42\n"

    say = 'echo "$SLURM_PROCID $SLURMD_NODENAME $(cat /marker) $1"'
    lines = cluster.out("srun", "-N2", "-n4", f"--sif={image}", "sh", "-c", say, "-", "a  $b")
    ranks, nodes, rest = zip(*sorted(x.split(" ", 2) for x in lines.split("\n")), strict=True)
    assert (ranks, set(rest)) == (("0", "1", "2", "3"), {"inside a  $b"})
    assert nodes == ("n1", "n1", "n2", "n2")

    steps = cluster.sbatch(
        f"srun --sif={image} cat /marker; srun sh -c 'ls -d /m*er 2>&- || echo outside'"
    )
    assert steps.wait("COMPLETED").log == "inside\noutside\n"
    assert cluster.out("salloc", "-Q", f"--sif={image}", "srun", "cat", "/marker") == "inside"
    parts = cluster.out("srun", f"--sif={image}", "cat", "/marker", ":", "cat", "/marker")
    assert parts == "inside\ninside"
    assert cluster.out("srun", f"--sif={image.parent / 'root'}", "cat", "/marker") == "inside"


def test_sites_and_users_habits_hold_with_an_image(start_cluster, image):
    cluster = start_cluster(slurm_conf={"LaunchParameters": "use_interactive_step"})
    sif = f"--sif={image}"
    shell = cluster.work / "shell"
    shell.write_text("#!/bin/sh\necho step $SLURM_STEP_ID >out; srun cat /marker >>out\n")
    shell.chmod(0o755)
    cluster.out("salloc", sif, env={"SHELL": str(shell)})
    assert (cluster.work / "out").read_text() == f"step {INTERACTIVE_STEP}\ninside\n"

    rank = ["sh", "-c", "echo $SLURM_PROCID$OTHER"]
    clean = {"APPTAINER_CLEANENV": "1", "OTHER": "x"}
    assert sorted(cluster.out("srun", "-N1", "-n2", sif, *rank, env=clean).split()) == ["0", "1"]

    parts = submit(cluster, f"#!/bin/sh\n#SBATCH {sif}\n#SBATCH hetjob\n#SBATCH {sif}\ncat /marker")
    parts.wait_log("inside")

    # Where a burst buffer plugin looks: before the first command.
    held = submit(cluster, "#!/bin/sh\n\n#BB_LUA size=1\ntrue\n#BB_LUA late", "--hold", sif)
    script = cluster.out("scontrol", "write", "batch_script", held.id, "-")
    assert script.partition("\necho")[0].splitlines()[2:] == ["#BB_LUA size=1"]


def test_tasks_on_a_node_share_one_container_that_ends_with_them(cluster, image):
    say = "readlink /proc/self/ns/user; until [ -e stop ]; do sleep 0.05; done"
    job = cluster.sbatch(f"srun -n3 --sif={image} sh -c '{say}'", "-n3").wait_log("user:", 3)

    assert [p.info["name"] for p in processes_of(cluster, job)].count(plugins.LAUNCHER) == 1
    assert len(set(job.log.split())) == 1
    assert job.log.split()[0] != os.readlink("/proc/self/ns/user")
    job.finish()
    wait_for(lambda: not processes_of(cluster, job), "the container to end")


def test_image_that_had_to_be_unpacked_is_deleted_when_its_job_ends_or_is_cancelled(
    start_cluster, image, public_python
):
    cluster = start_cluster(python=public_python)
    scratch = cluster.new_folder("daemon")
    flags = [f"--sif={image}", f"--export=APPTAINER_UNSQUASH=true,APPTAINER_TMPDIR={scratch}"]
    wait = "#!/bin/sh\ncat /marker; until [ -e stop ]; do sleep 0.05; done"
    ending, cancelled = (
        submit(cluster, wait, *flags, user="daemon").wait_log("inside") for _ in range(2)
    )
    assert len(list(scratch.glob("rootfs-*"))) == 2

    ending.finish()
    cluster.out("scancel", cancelled.id)
    wait_for(lambda: not list(scratch.glob("rootfs-*")), "both to be deleted")


def test_working_directory_and_binds_are_there(cluster, image):
    require(os.geteuid() == 0, "root, for a folder that the runtime does not bind by itself")
    folder = Path(
        subprocess.check_output(["mktemp", "-d", "/var/lib/moorage-test-XXXXXX"], text=True).strip()
    )
    try:
        work = folder / 'a b,c:"d'
        work.mkdir()
        (folder / "data").write_text("data\n")
        flags = [f"--sif={image}", f"--sif-bind={folder}/data:/one:ro", f"--sif-bind={folder}:/two"]
        done = cluster.run(
            "srun", *flags, "sh", "-c", "cat /one /two/data >out; echo >/one", cwd=work
        )
        assert (work / "out").read_text() == "data\ndata\n"
        assert "Read-only" in done.stderr
        cluster.out(
            "sbatch", "-W", "--export=NONE", *flags, "--wrap=cat /one /two/data", "-oout2", cwd=work
        )
        assert (work / "out2").read_text() == "data\ndata\n"
    finally:
        shutil.rmtree(folder)


def test_a3_signals_and_exit_codes_pass_through_bash_srun_and_the_container(cluster, image):
    script = submit(cluster, f"#!/bin/sh{LISTENER}", f"--sif={image}").wait_log("ready")
    (cluster.work / "listen.sh").write_text(LISTENER)
    step = cluster.sbatch(f"srun --sif={image} sh ../listen.sh").wait_log("ready")

    for job, target in ((script, ["--batch"]), (step, [])):
        for name in ("USR1", "HUP", "INT"):
            cluster.out("scancel", f"--signal={name}", *target, job.id)
            job.wait_log(f"got {name}")
        others = [p for p in processes_of(cluster, job) if p.info["name"].startswith(RUNTIME)]
        assert any(process.info["name"].startswith("squash") for process in others)
        for process in others:
            for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
                process.send_signal(number)
        cluster.out("scancel", "--signal=TERM", *target, job.id)
        job.wait("FAILED")
        heard = [line for line in job.log.splitlines() if line.startswith("got")]
        assert heard == ["got USR1", "got HUP", "got INT", "got TERM inside"]
        assert job.exit_status == 7

    killed = cluster.run("srun", f"--sif={image}", "sh", "-c", "kill -SEGV $$")
    assert (killed.returncode, "Segmentation fault" in killed.stderr) == (139, True)


@pytest.mark.lasts(25)
def test_mpi_victim_of_another_user_saves_and_resumes_in_the_image(
    start_cluster, image, public_python
):
    cluster = start_cluster(python=public_python)
    flags = " ".join(with_host_python(image, public_python))
    program = f"sh -c 'cat /marker; exec {public_python} count.py --mpi'"
    victim = cluster.counter(
        "-N2", "-n3", script=f"srun --mpi=pmix {flags} {program}", user="daemon"
    )
    assert cluster.flushers("n1")

    cluster.urgent("-N2").wait("COMPLETED")
    victim.wait_log("starts at", 6).finish()
    assert victim.log.count("inside\n") == 6
    assert victim.starts(2)[1] > 0
    assert victim.repeated_steps(2) == []


def test_ckpt_command_runs_in_the_image(cluster, image):
    command = "--ckpt-command=cat /marker $MOORAGE_NOTICE_FILE"
    victim = submit(cluster, "#!/bin/sh\necho up; sleep 3000\n", "-N2", f"--sif={image}", command)
    victim.wait_log("up").wait_askable()

    cluster.urgent("-N2").wait("COMPLETED")
    assert 'inside\n{"' in victim.log
    assert "it saved a checkpoint" in victim.why
    victim.wait_log("up\n", 2)


def test_missing_or_bad_image_fails_the_job_with_the_reason(start_cluster, image, public_python):
    cluster = start_cluster(python=public_python)
    whole = image.read_bytes()
    for name, content in {
        "text.sif": b"Bootstrap: docker\n" * 20,
        "short.sif": whole[:-5000],
        "rotten.sif": whole[:4096] + bytes(len(whole) - 4096),
        "private.sif": whole,
    }.items():
        (cluster.work / name).write_bytes(content)
        (cluster.work / name).chmod(0o600 if name == "private.sif" else 0o644)
    os.mkfifo(cluster.work / "pipe")
    for flags, reason in [
        (["--sif=../absent.sif"], "absent.sif on node n"),
        (["--sif=../private.sif"], "Permission denied"),
        (["--sif=../text.sif"], "not a SIF or SquashFS image"),
        (["--sif=../short.sif"], "the image is cut short"),
        (["--sif=../rotten.sif"], "the runtime could not start it: FATAL"),
        (["--sif=.."], "neither an image nor a folder"),
        (["--sif=../pipe"], "neither an image nor a folder"),
        ([f"--sif={image}", "--sif-bind=/absent"], "/absent doesn't exist"),
    ]:
        job = submit(cluster, "#!/bin/sh\necho ran\n", *flags, user="daemon").wait("FAILED")
        assert (reason in job.log, "ran\n" in job.log) == (True, False), job.log
    job = submit(cluster, "#!/bin/bash\necho ran\n", f"--sif={image}").wait("FAILED")
    assert "the image has no /bin/bash" in job.log
    done = cluster.run("srun", f"--sif={image}", "sbatch")
    assert (done.returncode, "cannot run sbatch in the image" in done.stderr) == (127, True)
    assert cluster.node_states() <= {"idle", "completing"}


@pytest.mark.parametrize("lost", ["moorage.so", plugins.LAUNCHER])
def test_nothing_runs_outside_the_image_on_a_node_without_the_plugin(cluster, image, lost):
    script = submit(cluster, "#!/bin/sh\ntouch ../ran\n", "--hold", f"--sif={image}")
    # The submitting side keeps a working plugin, in a configuration of its own.
    etc, lib = cluster.sandbox.layout.path("etc"), cluster.sandbox.layout.path("lib")
    login = cluster.work / "login"
    shutil.copytree(lib, login)
    for name in ("slurm.conf", "plugstack.conf"):
        text = (etc / name).read_text().replace(f"{lib}/moorage.so", f"{login}/moorage.so")
        (login / name).write_text(text.replace(f"{etc}/plugstack", f"{login}/plugstack"))
    (lib / lost).unlink()

    cluster.out("scontrol", "release", script.id)
    step = cluster.run(
        "srun", f"--sif={image}", "touch", "ran", env={"SLURM_CONF": f"{login}/slurm.conf"}
    )
    reason = "has not loaded" if lost == "moorage.so" else "missing on this node"
    assert reason in script.wait("FAILED").log
    assert (step.returncode != 0, reason in step.stderr) == (True, True)
    assert not (cluster.work / "ran").exists()
    assert cluster.out("srun", "echo", "plain") == "plain"


def test_what_cannot_go_with_an_image_is_refused_at_submit(cluster, image):
    (cluster.work / "pyxis.c").write_text(PYXIS)
    plugins.compile_library([cluster.work / "pyxis.c"], cluster.work / "pyxis.so")
    with cluster.sandbox.layout.path("etc", "plugstack.conf").open("a") as stack:
        stack.write(f"optional {cluster.work}/pyxis.so\n")
    (cluster.work / "programs.conf").write_text("0 touch ran\n")
    sif = f"--sif={image}"
    for argv, reason in [
        (["sbatch", sif, "--container-image=x", "--wrap=true"], "either this or pyxis"),
        (["srun", sif, "--container-image=x", "true"], "either this or pyxis"),
        (["salloc", "srun", sif, "--container-image=x", "true"], "either this or pyxis"),
        (["salloc", "srun", sif, "--multi-prog", "programs.conf"], "cannot go with --multi-prog"),
        (
            ["srun", "--multi-prog", "programs.conf", ":", sif, "programs.conf"],
            "cannot go with --multi-prog",
        ),
        (["srun", sif, "true", ":", "--sif=other.sif", "true"], "one srun has one image"),
        (["sbatch", "--wrap=touch ran", ":", sif], "the script runs in the first component"),
        (["sbatch", sif, "--wrap=touch ran", ":", "--sif=other.sif"], "in the first component"),
        (["sbatch", sif, "--sif-bind=/a::ro", "--wrap=true"], "write SRC, SRC:DEST or"),
        (["sbatch", "--sif=", "--wrap=true"], "name an image"),
        (["sbatch", "--sif=docker://debian", "--wrap=true"], "with `apptainer pull`"),
        (["sbatch", "--sif-bind=/data", "--wrap=true"], "name the image"),
        (["sbatch", sif, "--sif-bind=/a:/b:wo", "--wrap=true"], "write SRC, SRC:DEST or"),
    ]:
        done = cluster.run(*argv)
        assert (done.returncode != 0, reason in done.stderr) == (True, True), (argv, done.stderr)
    assert not (cluster.work / "ran").exists()

    warned = cluster.run("sbatch", "--hold", sif, "--wrap=cd x && srun ./solver")
    assert (warned.returncode, "put --sif on each srun" in warned.stderr) == (0, True)
    assert cluster.run("sbatch", "--hold", sif, "--wrap=# no srun here").stderr == ""


def test_job_with_a_gpu_gets_the_hosts_driver(start_cluster, image, public_folder):
    """The driver is a stand-in: one of the programs that the real `--nv` looks for."""
    runtime = public_folder / "runtime" / "apptainer"
    runtime.parent.mkdir()
    runtime.symlink_to(shutil.which("apptainer") or shutil.which("singularity"))
    (runtime.parent / "nvidia-smi").write_text("#!/bin/sh\necho GPU $CUDA_VISIBLE_DEVICES\n")
    (runtime.parent / "nvidia-smi").chmod(0o755)
    (public_folder / "gpu0").symlink_to("/dev/null")
    cluster = start_cluster(
        1,
        site={"containers": {"runtime": str(runtime)}},
        slurm_conf={
            "GresTypes": "gpu",
            "NodeName=n1": "Gres=gpu:1",
            "PartitionName=main": "Nodes=ALL Default=YES",
        },
        etc={"gres.conf": f"Name=gpu File={public_folder}/gpu0\n"},
    )

    assert cluster.out("srun", "--gres=gpu:1", f"--sif={image}", "nvidia-smi") == "GPU 0"
    assert cluster.run("srun", f"--sif={image}", "nvidia-smi").returncode == 127


def test_site_without_user_namespaces_leaves_the_mount_to_the_runtime(start_cluster, image):
    require(os.geteuid() == 0, "root, in place of a setuid runtime")
    cluster = start_cluster(1, site={"containers": {"setuid": True}})
    # The runtime would give root every capability, which fails where root lacks one.
    cluster.env["APPTAINER_NO_PRIVS"] = cluster.env["SINGULARITY_NO_PRIVS"] = "true"
    job = submit(
        cluster, "#!/bin/sh\ncat /marker; readlink /proc/self/ns/user; exit 4\n", f"--sif={image}"
    )

    assert job.wait("FAILED").log.endswith(f"inside\n{os.readlink('/proc/self/ns/user')}\n")
    assert job.exit_status == 4


@pytest.mark.one_release
def test_singularity_works_in_apptainers_place_and_clears_up(start_cluster, image, public_python):
    require(os.path.exists(SINGULARITY), "SingularityCE")
    cluster = start_cluster(1, python=public_python, site={"containers": {"runtime": SINGULARITY}})
    say = "echo $SLURM_PROCID $(cat /marker) $APPTAINER_NAME $(ls | grep -c rootfs-); exit 3"
    script = f"TMPDIR=$PWD srun -n2 --sif={image} --sif-bind=/usr:/host sh -c '{say}'"
    job = cluster.sbatch(script, "-n2", user="daemon").wait("FAILED")

    assert {"0 inside 1", "1 inside 1"} <= set(job.log.splitlines())
    assert job.exit_status == 3
    assert not list(job.folder.glob("rootfs-*"))
