"""Memory, the node's disk, a partner's disk and the shared folder: the nearest whole copy wins."""

import contextlib
import itertools
import json
import os
import shutil
import signal

import numpy as np
import pytest

import moorage
from moorage import CheckpointError
from tests.checkpoint.daemon import wait_until_stopped
from tests.checkpoint.jobs import checkpoints, debris, flip_byte
from tests.checkpoint.states import filled, save
from tests.support import wait_for

SIZE = 300_000


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


def resume(folder, **options):
    """The step, and the levels that it was read from."""
    state = filled(0, SIZE)
    with moorage.Checkpointer(folder, **options) as ckpt:
        step = ckpt.restore(state)
        assert (state["x"] == step).all()
        return step, set(ckpt.restored_from)


def local_shards(local):
    return sorted(local.glob("moorage-*/checkpoint-*/rank-*.safetensors"))


def test_rollback_in_a_running_job_reads_memory(folder):
    with moorage.Checkpointer(folder) as ckpt:
        # A first save, into a cold pool, may use a slot twice.
        ckpt.save(0, filled(0, SIZE)).wait()
        ckpt.save(1, filled(1, SIZE))
        state = filled(0, SIZE)
        assert ckpt.restore(state) == 1
        assert (state["x"] == 1).all()
        assert set(ckpt.restored_from) == {"memory"}


def test_process_that_takes_over_after_a_crash_reads_memory(folder, start, daemon):
    source = f"""
        ckpt = moorage.Checkpointer(folder)
        ckpt.save(0, {{"x": np.zeros({SIZE})}}).wait()
        ckpt.save(1, {{"x": np.ones({SIZE})}}).wait("captured")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    start(source, folder).finish(-signal.SIGKILL)
    assert resume(folder) == (1, {"memory"})


def test_what_the_pool_no_longer_holds_comes_from_the_next_level(folder, capfd):
    state = {"x": np.arange(SIZE, dtype=float)}
    with moorage.Checkpointer(folder, pool="1M") as ckpt:
        ckpt.save(1, state)
        fresh = filled(0, SIZE)
        ckpt.restore(fresh)
        assert (fresh["x"] == state["x"]).all()
        assert set(ckpt.restored_from) == {"memory", "shared"}
    assert not capfd.readouterr().err


def test_local_disk_is_read_before_the_shared_folder_and_holds_one_checkpoint(folder, local):
    with moorage.Checkpointer(folder, local=local) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, filled(step, SIZE))
    assert resume(folder, local=local) == (5, {"local"})
    assert resume(folder) == (5, {"shared"})
    assert len(local_shards(local)) == 1
    (home,) = local.iterdir()
    assert home.stat().st_mode & 0o777 == 0o700


def test_damaged_local_copy_is_named_and_the_shared_one_read(folder, local, capfd):
    save(folder, 1, filled(1, SIZE), local=local)
    flip_byte(local_shards(local)[0], 9000)
    assert resume(folder, local=local) == (1, {"shared"})
    assert "the local copy of checkpoint-000001-000001 is damaged" in capfd.readouterr().err


def test_lost_manifest_is_mended_from_the_local_disk(folder, local, capfd):
    save(folder, 1, filled(1, SIZE), local=local)
    for path in checkpoints(folder)[0].iterdir():
        path.unlink()
    assert resume(folder, local=local)[0] == 1
    assert "replaced from the nodes' disks" in capfd.readouterr().err
    assert resume(folder) == (1, {"shared"})
    assert not debris(folder)


@pytest.mark.parametrize("removed", ["checkpoint", "folder"])
def test_what_the_user_removed_does_not_come_back(folder, local, removed):
    save(folder, 1, filled(1, SIZE), local=local)
    save(folder, 2, filled(2, SIZE), local=local)
    shutil.rmtree(checkpoints(folder)[-1] if removed == "checkpoint" else folder)
    assert resume(folder, local=local)[0] == (removed == "checkpoint")


def test_copy_of_a_folder_shares_no_local_copies_with_it(folder, tmp_path, local):
    save(folder, 1, filled(1, SIZE), local=local)
    shutil.copytree(folder, other := tmp_path / "other")
    save(folder, 2, filled(2, SIZE), local=local)
    save(other, 3, filled(3, SIZE), local=local)
    assert resume(folder, local=local) == (2, {"local"})
    assert resume(other, local=local) == (3, {"local"})


def test_unusable_local_folder_costs_only_its_copy(folder, local, capfd):
    local.touch()
    save(folder, 1, filled(1, SIZE), local=local)
    assert f"cannot use {local}" in capfd.readouterr().err
    assert resume(folder) == (1, {"shared"})


def test_local_disk_that_fails_later_costs_only_its_copy(folder, local, capfd):
    with moorage.Checkpointer(folder, local=local, pool="256K") as ckpt:
        ckpt.restore({})
        shutil.rmtree(local)
        for step in (1, 2):
            ckpt.save(step, filled(step, SIZE))
    assert "step 1 has no copy on this node's disk" in capfd.readouterr().err
    assert resume(folder) == (2, {"shared"})


def test_local_disk_that_loses_what_it_took_costs_one_save(folder, local, new_daemon, monkeypatch):
    daemon = new_daemon(trap=("stall", "mkdir:/000001"))
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
    with moorage.Checkpointer(folder, local=local) as ckpt:
        first = ckpt.save(1, filled(1, SIZE))
        first.staged.wait()
        flip_byte(local_shards(local)[0], 9000)
        daemon.end_stall()
        with pytest.raises(CheckpointError, match="the local disk gave back other bytes"):
            first.wait()
        ckpt.save(2, filled(2, SIZE))
    assert not list(local.glob("*/checkpoint-000001-000002/rank-*"))
    assert resume(folder)[0] == 2


def test_local_folder_that_another_user_made_first_is_not_used(folder, local, capfd, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    save(folder, 1, filled(1), local=local)
    assert "belongs to another user" in capfd.readouterr().err
    assert not local_shards(local)


def test_flusher_killed_at_each_change_it_makes_to_either_disk(
    folder, local, new_daemon, monkeypatch
):
    save(folder, 0, filled(0), local=local)
    newest, rescued = 0, 0
    for call in itertools.count(1):
        daemon = new_daemon(trap=("die", call))
        monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
        with monkeypatch.context() as patch, moorage.Checkpointer(folder, keep=1, local=local) as c:
            patch.setattr("moorage.checkpoint.commit.abandon", lambda *_: None)
            state = filled(-1)
            step = c.restore(state)
            assert step in (newest, call - 1)
            assert (state["x"] == step).all()
            assert (moorage.load(folder)["x"] == step).all()
            assert not debris(folder)
            rescued += step != newest
            newest = step
            with contextlib.suppress(CheckpointError):
                c.save(call, filled(call)).wait("durable")
                newest = call
        daemon.stop()
        if daemon.flusher.wait(30) == 0:
            break
    assert newest == call
    assert rescued >= 3
    assert len(local_shards(local)) == 1


# Each letter of argv[3] names a rank's node, which has a disk of its own under argv[2].
ON_NODES = f"""
    import json
    os.environ["SLURMD_NODENAME"] = node = sys.argv[3][rank]
    ckpt = moorage.Checkpointer(folder, comm=comm, local=f"{{sys.argv[2]}}/{{node}}", partner=True)
    state = {{"own": np.zeros({SIZE} + 1000 * rank), "same": np.zeros({SIZE})}}
    step = ckpt.restore(state)
    assert (state["own"] == step * (rank + 1)).all() and (state["same"] == step).all()
    tell("resumed", json.dumps([rank, step, sorted(ckpt.restored_from)]))
    for step in map(int, sys.argv[4:]):
        state["own"][:], state["same"][:] = step * (rank + 1), step
        ckpt.save(step, state)
    ckpt.close()
"""


@pytest.fixture
def on_nodes(folder, local, start):
    def run(nodes, *steps, **options):
        return start(ON_NODES, folder, local, nodes, *steps, ranks=len(nodes), **options)

    return run


def resumed(job):
    """Each rank's step and levels."""
    return [tuple(rest) for _, *rest in sorted(map(json.loads, job.finish().told("resumed")))]


def test_node_replaced_by_an_empty_one_restores_from_its_partner(folder, local, on_nodes):
    job = on_nodes("aab", 1, 2, 3).finish()
    assert not job.errors
    assert [len(local_shards(local / node)) for node in "ab"] == [3, 3]
    shutil.rmtree(local / "b")
    for shard in checkpoints(folder)[-1].glob("rank-00002.*"):
        shard.unlink()
    assert resumed(on_nodes("aac")) == [(3, ["local"]), (3, ["local"]), (3, ["partner", "shared"])]


def test_save_that_never_reached_the_shared_folder_survives_the_loss_of_a_node(
    folder, local, on_nodes, new_daemon
):
    on_nodes("abc", 1).finish()
    daemons = [new_daemon(trap=("stall", "mkdir:/000001")) for _ in range(3)]
    job = on_nodes("abc", 2, env={"SOCKETS": ",".join(daemon.path for daemon in daemons)})
    records = "*/moorage-*/checkpoint-000002-000001/records/*.json"
    wait_for(lambda: len(list(local.glob(records))) == 6, "each shard to be on two nodes")
    job.end()
    for daemon in daemons:
        daemon.end_flusher()
    assert len(checkpoints(folder)) == 1
    shutil.rmtree(local / "b")
    # Of the two copies of rank 0's shard one is gone. Of rank 2's, the nearer is damaged.
    flip_byte(next(local.glob("c/*/checkpoint-000002-000001/rank-00002.safetensors")), 9000)
    job = on_nodes("adc")
    assert [step for step, _ in resumed(job)] == [2, 2, 2]
    assert "was whole only on the nodes' disks" in job.errors
    assert "rank-00002.safetensors fails its checksum" in job.errors
    assert [state["own"][0] for state in moorage.load(folder).values()] == [2, 4, 6]
    assert not debris(folder)


def test_save_that_one_rank_never_staged_is_not_rescued(folder, local, on_nodes, new_daemon):
    on_nodes("ab", 1).finish()
    good, stuck = new_daemon(), new_daemon(trap=("stop", "pwrite:"))
    job = on_nodes("ab", 2, env={"SOCKETS": f"{good.path},{stuck.path}"})
    wait_until_stopped(stuck)
    wait_for(lambda: list(local.glob("a/*/checkpoint-000002-*/records/0.json")), "rank 0's shard")
    job.end()
    for daemon in (good, stuck):
        daemon.end_flusher()
    assert [step for step, _ in resumed(on_nodes("ab"))] == [1, 1]


def test_shard_that_only_another_node_holds_whole_mends_the_shared_one(folder, local, on_nodes):
    on_nodes("abc", 1).finish()
    # Rank 0's node holds shards 0 and 2, and it needs a third of "same" from shard 1.
    (checkpoints(folder)[0] / "rank-00001.safetensors").unlink()
    job = on_nodes("abc")
    assert [step for step, _ in resumed(job)] == [1, 1, 1]
    assert "replaced from the nodes' disks" in job.errors
    assert moorage.load(folder)[1]["own"][0] == 2


def test_partner_on_one_node_says_that_there_is_none(on_nodes):
    assert on_nodes("aa", 1).finish().errors.count("all ranks are on one node") == 1


def test_nodes_that_were_given_one_folder_do_not_harm_each_other(folder, local, on_nodes):
    (local / "a").mkdir(parents=True)
    (local / "b").symlink_to("a")
    assert not on_nodes("ab", *range(1, 9)).finish().errors
    assert resumed(on_nodes("ab")) == [(8, ["local"])] * 2


def test_torch_ranks_keep_partner_copies(folder, local, tmp_path, start):
    source = """
        import shutil, torch, torch.distributed as dist
        rank = int(sys.argv[4])
        os.environ["SLURMD_NODENAME"] = f"n{rank}"
        dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=2)
        options = {"local": f"{sys.argv[2]}/{rank}", "partner": True}
        with moorage.Checkpointer(folder, **options) as ckpt:
            ckpt.save(1, {"x": torch.full([2_000_000 + rank], rank + 1.0)})
        if rank:
            shutil.rmtree(options["local"])
        state = {"x": torch.zeros(2_000_000 + rank)}
        with moorage.Checkpointer(folder, **options) as ckpt:
            tell("resumed", ckpt.restore(state), *state["x"].unique().tolist(), *ckpt.restored_from)
    """
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    jobs = [start(source, folder, local, tmp_path / "store", rank, env=env) for rank in range(2)]
    assert [job.finish().told("resumed") for job in jobs] == [["1 1.0 local"], ["1 2.0 partner"]]
