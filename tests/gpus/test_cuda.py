"""What needs a real GPU. A machine with one may have no Slurm, so a shell stands for slurmstepd."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch

from moorage.daemons.node.gpus.nvml import Nvml
from tests.gpus.stand_in import MIB, MODEL, PROGRAMS, Gpus
from tests.gpus.test_leases import KINDS, STEPS, result_of
from tests.support import ROOT, wait_for

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_CUDA = {"ON_CUDA": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


@pytest.fixture
def bare_node(public_folder):
    """Gives a function that starts a job beside a real node daemon, and returns its log's path."""
    with contextlib.ExitStack() as stack:
        run, shell = public_folder / "run", public_folder / "slurmstepd"
        shutil.copy("/bin/sh", shell)
        # Bound and not listening, so that the daemon finds no planner, and nobody else's.
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        (public_folder / "moorage.toml").write_text(
            f'[cluster]\nslurm_user = "{os.getuid()}"\nslurmd_user = "{os.getuid()}"\n'
            f'[planner]\nhost = "127.0.0.1"\nport = {closed.getsockname()[1]}\n'
            f'[node]\nrun_dir = "{run}"\n[containers]\ncache_dir = "{public_folder}/images"\n'
        )

        def spawn(argv, **options):
            process = stack.enter_context(subprocess.Popen(argv, start_new_session=True, **options))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            return process

        def start(job, words, share_mib, role="train", **variables):
            environment = os.environ | {"SLURMD_NODENAME": "n1"} | variables
            if not run.exists():
                environment["MOORAGE_CONFIG"] = str(public_folder / "moorage.toml")
                spawn([sys.executable, "-m", "moorage", "daemon", "node"], env=environment)
                wait_for((run / "gpus.sock").exists, "the node daemon")
            (public_folder / str(job)).mkdir()
            environment |= {"SLURM_JOB_ID": str(job), "MOORAGE_GPU_SOCKET": str(run / "gpus.sock")}
            script = f"read go; {shlex.join(map(str, words))} >log 2>&1; read end"
            stepd = spawn(
                [shell, "-c", script],
                env=environment,
                cwd=public_folder / str(job),
                stdin=subprocess.PIPE,
            )
            record = {"uid": os.getuid(), "stepd": stepd.pid, "restarts": 0, "nodes": 1}
            record |= {"is_first_node": True, "shards": "shard:1(IDX:0)"}
            record["request"] = f"gpu={share_mib},shards=1,role={role}"
            (run / "gpus" / f"{job}.0").write_text(json.dumps(record))
            (public_folder / str(job) / "log").touch()
            os.write(stepd.stdin.fileno(), b"\n")
            return public_folder / str(job) / "log"

        yield start


def test_bare_node_lends_on_the_stand_in(bare_node, public_folder, built_stand_in):
    """So that what the tests below stand on is known to work."""
    gpus = Gpus(public_folder / "gpus", built_stand_in, [[MODEL]])
    words = [sys.executable, gpus.folder / "stepper.py", "--extra=9000"]
    log = bare_node(1, words, 1024, CUDA_VISIBLE_DEVICES="0", **gpus.environment)
    wait_for(lambda: "GPU 0 has only 7.9 GiB" in log.read_text(), "the daemon's answer")


def used_by_us():
    readings = asyncio.run(Nvml().read()).values()
    return sum(reading.used_bytes.get(os.getpid(), 0) for reading in readings)


@pytest.fixture
def seen_by_nvml():
    torch.zeros(1, device="cuda")
    if not used_by_us() and not os.path.exists("/proc/2/task/2/children"):
        pytest.skip("in this container, pids are not NVML's")


@needs_gpu
def test_nvml_shows_what_a_process_takes_and_gives_back(seen_by_nvml):
    torch.cuda.empty_cache()
    before = used_by_us()
    block = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    assert used_by_us() - before == pytest.approx(block.numel(), rel=0.05)
    del block
    torch.cuda.empty_cache()
    assert used_by_us() - before < 32 * MIB


@needs_gpu
def test_hook_holds_the_allocator_to_the_share():
    script = "import torch\nfor mib in 900, 1100:\n"
    script += " print(torch.empty(mib << 20, dtype=torch.uint8, device='cuda').numel() >> 20)"
    variables = {"PYTHONPATH": f"{ROOT}/moorage/gpu/startup", "MOORAGE_GPU_ALLOCATOR": str(1 << 30)}
    done = subprocess.run(
        [sys.executable, "-B", "-c", script], env=os.environ | variables, capture_output=True
    )
    assert done.stdout == b"900\n" and b"OutOfMemoryError" in done.stderr


@needs_gpu
@pytest.mark.parametrize("leases", [True, False])
def test_peaks_that_do_not_fit_together_need_leases(leases, seen_by_nvml, bare_node, public_folder):
    def words(kind):
        return [sys.executable, PROGRAMS / "model.py", kind, str(STEPS)] + ["--no-leases"] * (
            not leases
        )

    environment = os.environ | ON_CUDA
    alone = {
        kind: result_of(subprocess.check_output(words(kind), env=environment, text=True))
        for kind in KINDS
    }
    logs = {
        kind: bare_node(job, words(kind), 1536, role, MOORAGE_GPU_ALLOCATOR=str(1 << 30), **ON_CUDA)
        for job, (kind, role) in enumerate(KINDS.items(), 1)
    }
    wait_for(lambda: all("pid" in log.read_text() for log in logs.values()), "their contexts")
    budget = int(sum(each["peak"] for each in alone.values()) / 1.5)
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - budget, dtype=torch.uint8, device="cuda")
    (public_folder / "go").touch()
    for kind, log in logs.items():
        wait_for(lambda log=log: any(end in log.read_text() for end in ("}", "Error")), kind, 200)
    del ballast
    torch.cuda.empty_cache()
    assert any("OutOfMemoryError" in log.read_text() for log in logs.values()) != leases
    for kind, log in logs.items() if leases else ():
        assert result_of(log.read_text())["digest"] == alone[kind]["digest"]
