"""Two users' jobs, without any flag, on one real node daemon."""

import contextlib
import random
import shlex
import shutil

import pytest

from moorage.protocol import offload as wire
from moorage.protocol import packets
from moorage.protocol.job import Refused
from tests.cluster import PROGRAMS
from tests.containers.conftest import image  # noqa: F401
from tests.containers.test_sif import with_host_python
from tests.daemons import admin
from tests.offload.transfers import Transfers
from tests.support import wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.one_release]

ALICE, BOB = "daemon", "bin"
PATHS = "-c 'from moorage.offload.site import default_paths; print(*default_paths())'"


def call(cluster, device):
    sock = packets.connect(str(cluster.sandbox.layout.path("run", "n1", wire.SOCKET_NAME)), 30)
    packets.send(sock, wire.Hello(wire.VERSION + 1, device))
    return sock


def hear(sock):
    return packets.receive(sock, wire.TO_JOB)[0]


@pytest.mark.lasts(10)
def test_jobs_get_the_sites_paths_and_take_turns_while_the_daemon_says_so(
    start_cluster,
    public_python,
    public_folder,
    image,  # noqa: F811
):
    scratch = public_folder / "scratch"
    scratch.mkdir()
    scratch.chmod(0o1777)
    shutil.copy(PROGRAMS / "take_turns.py", scratch)
    transfers, device = Transfers(scratch), random.SystemRandom().randrange(1 << 40, 1 << 60)
    cluster = start_cluster(
        1,
        python=public_python,
        site={"offload": {"mode": "enforce", "paths": [f"{scratch}/%n-%u"]}},
        slurm_conf={
            "PartitionName=main": "Nodes=ALL Default=YES",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
        },
    )
    script = (
        f"{public_python} {PATHS}\n"
        f"{public_python} {scratch}/take_turns.py {device} {transfers.path}"
    )
    plain = cluster.sbatch(f"env | grep ^MOORAGE_ | grep -v CONFIG\n{script}", user=ALICE)
    # As in an image at any site, there is no moorage.toml to read.
    flags = [*with_host_python(image, public_python), f"--sif-bind={scratch}"]
    inside = f"unset MOORAGE_CONFIG\n{script}"
    boxed = cluster.sbatch(f"srun {' '.join(flags)} sh -c {shlex.quote(inside)}", user=BOB)

    assert plain.wait_log("\n").log == f"{scratch}/n1-{ALICE}\n"
    assert boxed.wait_log("\n").log == f"{scratch}/n1-{BOB}\n"
    transfers.wait_turns(2)
    assert admin.audit(cluster, "node.n1", action="share-path", outcome="done", users=2)

    cluster.sandbox.kill("node.n1")
    transfers.wait_overlap()
    cluster.sandbox.start("node.n1")
    transfers.wait_turns(2)

    with call(cluster, device) as silent:
        assert hear(silent).version == wire.VERSION
        packets.send(silent, wire.Say("want"))
        wait_for(lambda: admin.audit(cluster, "node.n1", action="revoke-turn", uid=0), "the lease")
        transfers.wait_turns(2)

    admin.edit(cluster, offload={"mode": "observe"})
    admin.reload(cluster, "node.n1")
    transfers.wait_overlap()
    wait_for(
        lambda: admin.audit(cluster, "node.n1", action="share-path", outcome="observed"),
        "the daemon to see both users",
    )

    with contextlib.ExitStack() as stack:
        socks = (stack.enter_context(call(cluster, device + n)) for n in range(1, 66))
        assert [isinstance(hear(sock), Refused) for sock in socks] == [False] * 64 + [True]

    transfers.stop()
    assert plain.wait("COMPLETED").log.count("\n") == boxed.wait("COMPLETED").log.count("\n") == 1
