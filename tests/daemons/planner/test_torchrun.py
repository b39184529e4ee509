"""A victim under real torchrun, on real Slurm."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.cluster import PROGRAMS
from tests.support import require

# torchrun kills its workers 30 s after a TERM, so a notice by that signal could never allow this.
SAVE_S = 90
# torchrun's store listens on every address.
OFFLINE = PROGRAMS / "offline.py"
SCRIPT = f"""export GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
srun python {OFFLINE} python -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 \\
    {PROGRAMS / "train.py"} "$PWD/rendezvous$SLURM_RESTART_COUNT" {SAVE_S}"""


@pytest.mark.one_release
@pytest.mark.lasts(115)
def test_save_of_90_s_under_torchrun_completes_and_its_data_loaders_survive(start_cluster):
    """C12."""
    require(importlib.util.find_spec("torch"), "PyTorch")
    require(not subprocess.call([sys.executable, OFFLINE, "true"]), "network namespaces")
    cluster = start_cluster(1)
    victim = cluster.sbatch(SCRIPT, "--ckpt-dir=ckpt")
    victim.wait_log("rank 1 step 3\n", timeout_s=120).wait_askable()
    urgent = cluster.urgent(within="5m")

    urgent.wait("COMPLETED", timeout_s=SAVE_S + 60)
    assert "it saved a checkpoint and lost no work" in victim.log
    for rank in range(2):
        before, after = re.findall(rf"rank {rank} \w+ a slow save with loaders (.*)", victim.log)
        assert before == after and len(before.split()) == 2
    last = victim.steps()[-1]
    victim.wait_log(f"rank 1 step {last + 2}\n", timeout_s=120).finish()
    assert [victim.starts(rank) for rank in range(2)] == [[0, last]] * 2
    assert [victim.repeated_steps(rank) for rank in range(2)] == [[]] * 2
