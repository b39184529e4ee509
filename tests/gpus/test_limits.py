"""Holding jobs to their shares, with the real nvidia-ml-py on a stand-in NVML."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.containers.conftest import image  # noqa: F401
from tests.daemons.admin import audit, edit, metric, reload, serve_metrics, wait_problem
from tests.gpus.stand_in import MIB, MODEL, tenant, wait_tenant
from tests.support import ROOT, require, wait_for

QUICK = {"grace": "2s"}


def occupant(cluster, name, mib, *flags, size="4G", script="{}", user=None):
    command = script.format(f"occupy {name} {mib}")
    return cluster.sbatch(command, f"--gpu-mem={size}", *flags, user=user).wait_log("occupying")


def test_g1_job_over_its_memory_is_warned_then_fails_alone_with_the_numbers(gpu_cluster):
    cluster = gpu_cluster([MODEL, MODEL], gpus=QUICK)
    serve_metrics(cluster)
    neighbour = occupant(cluster, "good", 3000, "--gpu-role=infer")
    offender = occupant(cluster, "bad", 1000, script="srun {}; echo next line")
    elsewhere = occupant(cluster, "far", 500, size="2G")
    greeting = "moorage: this job may use 4.0 GiB of GPU 0 (Stand-in) of n1; PyTorch is held"
    assert offender.log.startswith(greeting) and offender.log.count("may use") == 1
    wait_tenant(cluster, elsewhere, lambda job, gpu: job.used_bytes and gpu.index == 1, "on GPU 1")
    wait_tenant(cluster, offender, lambda job, gpu: job.used_bytes == 1000 * MIB, "to be seen")
    row = f"n1:0 together {neighbour.id} root infer 4.0 GiB 2.9 GiB 2.9 GiB allocator running"
    assert row in " ".join(cluster.out("moorage", "status").split())
    labels = {"node": "n1", "gpu": "0", "slurm_job": neighbour.id}
    assert metric(cluster, "gpu_tenant_bytes", kind="used", **labels) == 3000 * MIB
    assert "it uses 2.9 GiB of GPU 0 of n1, with a share of 4.0 GiB" in neighbour.why

    cluster.gpus.resize("bad", 5000)
    offender.wait("FAILED")
    numbers = "uses 4.9 GiB of GPU 0 of n1, over its limit of 4.0 GiB"
    assert offender.log.index(f"{numbers}; it is ended unless") < offender.log.index("ending this")
    assert "used 4.9 GiB at most; next time ask for --gpu-mem=6G" in offender.log
    assert "next line" not in offender.log
    (ended,) = audit(cluster, "node.n1", action="end-tenant")
    assert (ended["job"], ended["used_bytes"], ended["limit_bytes"]) == (
        *(offender.id, 5000 * MIB, 4096 * MIB),
    )
    assert "used 2.9 GiB at most; next time ask for --gpu-mem=3.5G" in neighbour.finish().log
    assert "over its limit" not in neighbour.log + elsewhere.finish().log


@pytest.mark.one_release
def test_job_that_frees_memory_in_time_lives_and_a_site_that_observes_ends_nobody(gpu_cluster):
    cluster = gpu_cluster(gpus={"grace": "1h", "means": []})
    job = occupant(cluster, "job", 1100, size="1G").wait_log("it is ended unless")
    assert "its use is watched" in job.log
    cluster.gpus.resize("job", 1000)
    wait_tenant(cluster, job, lambda job, _: job.used_bytes == 1000 * MIB, "to shrink")
    edit(cluster, gpus={"grace": "0s"})
    reload(cluster, "node.n1")

    (cluster.gpus.folder / "n1/0/lost").touch()
    wait_problem(cluster, "shared GPUs on n1 are not watched: GPU 0: GPU is lost")
    (cluster.gpus.folder / "n1/0/lost").unlink()
    edit(cluster, gpus={"mode": "observe"})
    reload(cluster, "node.n1")
    cluster.gpus.resize("job", 2000)
    wait_for(lambda: audit(cluster, "node.n1", action="end-tenant", outcome="observed"), "a line")
    edit(cluster, gpus={"mode": "enforce", "grace": "1h"})
    reload(cluster, "node.n1")
    assert "used 2.0 GiB at most" in job.wait_log("it is ended unless", 2).finish().log


def test_job_of_another_user_that_is_over_on_its_second_node_fails_whole(gpu_cluster):
    require(os.geteuid() == 0, "root, to act as other users")
    cluster = gpu_cluster([MODEL], [MODEL], gpus=QUICK)
    script = "srun bash -c 'occupy job $((500 + 2000 * SLURM_NODEID))'; echo next line"
    job = cluster.sbatch(script, "--gpu-mem=2G", "-N2", user="nobody").wait("FAILED")
    assert "it uses 2.4 GiB of GPU 0 of n2" in job.log and "next line" not in job.log


@pytest.mark.one_release
def test_urgent_share_leaves_a_protected_whole_gpu_alone(gpu_cluster):
    site = {"gpus": {"shares_only": False}, "victims": {"may_cancel": False}}
    cluster = gpu_cluster([MODEL, MODEL], **site)
    cluster.sleeper("--gres=gpu:1", "--no-requeue")
    share = occupant(cluster, "job", 100, size="5G")
    wait_tenant(cluster, share, lambda *_: True, "to be reported")
    held = cluster.sbatch("true", "--hold", "--gpu-mem=6G")
    quote = cluster.json("plan", "--job", held.id, "--within=1m")
    assert [victim["id"] for victim in quote["victims"]] == [share.id]


def test_urgent_share_evicts_one_tenant_where_free_shards_are_on_two_gpus(gpu_cluster):
    cluster = gpu_cluster([MODEL, MODEL])
    jobs = [occupant(cluster, f"job{number}", 100, size="5G") for number in range(2)]
    wait_tenant(cluster, jobs[1], lambda _, gpu: gpu.index == 1, "to be on the second GPU")
    urgent = cluster.urgent("--gpu-mem=6G", "-o", "urgent.out").wait("COMPLETED")
    (victim,) = (job for job in jobs if job.restarts)
    assert "undone" not in urgent.why
    victim.wait("RUNNING")
    wait_tenant(cluster, victim, lambda job, _: job.used_bytes, "to be a tenant again")


def test_job_starts_without_a_daemon_and_is_held_to_its_share_once_there_is_one(gpu_cluster):
    cluster = gpu_cluster(gpus=QUICK)
    cluster.sandbox.kill("node.n1")
    # It ignores TERM, and its step has shed the flag.
    script = "trap '' TERM; env -u SLURM_SPANK__SLURM_SPANK_OPTION_moorage_gpu_mem srun {}"
    job = occupant(cluster, "job", 2000, size="1G", script=script)
    job.wait_log("may use 1024 MiB of its GPU; nothing enforces that until")
    cluster.sandbox.start("node.n1")
    assert "ending this job: it uses 2.0 GiB" in job.wait("FAILED").log


@pytest.mark.one_release
def test_processes_in_containers_count_for_their_own_job(gpu_cluster, image):  # noqa: F811
    cluster = gpu_cluster(gpus=QUICK)
    program = f"{cluster.gpus.folder}/{{}}"
    ours = occupant(cluster, "ours", 600, script=f"srun --sif={image} {program}", size="1G")
    own_pids = f"apptainer -s exec --userns --pid {image} {program}"
    theirs = occupant(cluster, "theirs", 700, script=own_pids, size="1G")
    stranger = subprocess.Popen(
        ["occupy", "stranger", "900"],
        env=cluster.env | {"SLURMD_NODENAME": "n1", "CUDA_VISIBLE_DEVICES": "0"},
        cwd=ours.folder,
    )
    try:
        wait_tenant(cluster, theirs, lambda job, gpu: gpu.other_bytes == 900 * MIB, "a stranger")
        assert [tenant(cluster, job)[0].used_bytes // MIB for job in (ours, theirs)] == [600, 700]
        cluster.gpus.resize("theirs", 1500)
        theirs.wait("FAILED")
        assert stranger.poll() is None
        ours.finish()
    finally:
        stranger.kill()
        stranger.wait()


@pytest.mark.one_release
def test_under_the_sites_mps_a_job_gets_its_limit_and_is_taken_off_the_server_first(
    gpu_cluster, public_folder
):
    pipes = public_folder / "mps"
    pipes.mkdir()
    cluster = gpu_cluster(total_mib=9216, gpus=QUICK | {"mps_dir": str(pipes)})
    show = "echo $MOORAGE_GPU_ENFORCEMENT $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT."
    assert "allocator ." in cluster.sbatch(show, "--gpu-mem=2G").wait("COMPLETED").log
    control = cluster.gpus.folder / "nvidia-cuda-mps-control"
    control.write_text(
        "#!/bin/sh\nread a b c; echo 77\n"
        'test -d /proc/$c && echo "$a $b $c" >> $CUDA_MPS_PIPE_DIRECTORY/heard\n'
    )
    control.chmod(0o755)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
        daemon.bind(str(pipes / "control"))
        daemon.listen()
        job = occupant(cluster, "job", 2500, size="2G", script=f"{show}; echo pid $$; exec {{}}")
        job.wait("FAILED")
    assert "mps 0=3072M." in job.log and "MPS bounds each process" in job.log
    pid = job.log.partition("pid ")[2].split()[0]
    assert f"terminate_client 77 {pid}\n" in (pipes / "heard").read_text()


def test_hook_bounds_the_real_torch_once_cuda_starts_and_hides_no_other_hook(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own hook')")
    script = """
        import sys, types
        assert "torch" not in sys.modules
        import torch
        cuda = torch.cuda
        cuda.device_count = lambda: 1
        cuda.get_device_properties = lambda device: types.SimpleNamespace(total_memory=8 << 30)
        cuda.set_per_process_memory_fraction = print
        for call, _ in cuda._queued_calls:
            if call.__name__ == "_bound":
                call()
    """
    environment = {
        "PYTHONPATH": f"{ROOT}/moorage/gpu/startup:{tmp_path}",
        "MOORAGE_GPU_ALLOCATOR": str(2 << 30),
    }
    argv = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    assert subprocess.check_output(argv, env=environment, text=True) == "own hook\n0.25 0\n"
