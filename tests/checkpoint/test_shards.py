"""Arrays that mpi4py ranks share or split: who writes what, other world sizes, and damage."""

import json
import shutil

import numpy as np
import pytest
import torch

import moorage
from moorage import CheckpointError
from tests.checkpoint.damage import DAMAGE
from tests.checkpoint.jobs import checkpoints
from tests.checkpoint.states import bits, restore
from tests.support import moorage as command

GRID = np.arange(601 * 403.0).reshape(601, 403)

# The second argument is the axis along which the grid is cut.
SOLVER = """
    grid, axis = np.arange(601 * 403.0).reshape(601, 403), int(sys.argv[2])
    def piece(whole, axis, ghosts=0):
        first, end = (whole.shape[axis] * r // comm.size for r in (rank, rank + 1))
        first, end = max(first - ghosts, 0), min(end + ghosts, whole.shape[axis])
        offsets = [first * (each == axis) for each in range(whole.ndim)]
        return moorage.Shard(whole.take(range(first, end), axis), whole.shape, offsets)
    def state_at(step):
        return {
            "grid": piece(grid * step, axis, ghosts=1),
            "pair": piece(np.array([1j, 2j]) * step, 0),
            "table": grid * -step,
        }
    with moorage.Checkpointer(folder, comm=comm, pool="256K", keep=9) as ckpt:
        step = ckpt.restore(state := state_at(0))
        arrays = lambda state: [getattr(each, "array", each) for each in state.values()]
        tell("resumed", step, all(map(np.array_equal, arrays(state), arrays(state_at(step)))))
        ckpt.save(step + 1, state_at(step + 1))
"""


def arrays_by_rank(checkpoint):
    shards = json.loads((checkpoint / "manifest.json").read_text())["shards"]
    return [shard["contents"]["arrays"] for shard in shards]


def test_uneven_empty_and_overlapping_shards_restore_cut_in_any_other_way(folder, start):
    for step, (ranks, axis) in enumerate([(3, 0), (4, 1), (2, 0), (2, 1)]):
        job = start(SOLVER, folder, axis, ranks=ranks).finish()
        assert job.told("resumed") == [f"{step} True"] * ranks
    whole = {"grid": GRID * 2, "pair": np.array([2j, 4j]), "table": GRID * -2}
    assert bits(moorage.load(folder, step=2)) == bits(dict.fromkeys(range(4), whole))
    assert restore(folder, state := {"grid": np.zeros_like(GRID)}) == 4
    assert bits(state["grid"]) == bits(GRID * 4)
    assert command("ckpt", "export", folder, folder / "a.pt", "--step", 2).returncode == 0
    assert bits({k: v.numpy() for k, v in torch.load(folder / "a.pt").items()}) == bits(whole)


def test_only_what_is_equal_on_all_ranks_is_written_once_and_all_share_in_it(folder, start):
    source = """
        same, nearly = np.arange(900_000.0), np.arange(1000.0)
        nearly[-1] = rank == 2
        state = {"same": same, "alias": same, "nearly": nearly, "scalar": np.array(5)}
        state |= {"strided": np.arange(20)[::2], "none": np.empty((0, 2))}
        state[f"own {rank}"] = np.ones(1)
        with moorage.Checkpointer(folder, comm=comm) as ckpt:
            ckpt.save(1, state)
            same[-1] = rank
            ckpt.save(2, state)
    """
    start(source, folder, ranks=3).finish()
    together, apart = map(arrays_by_rank, checkpoints(folder))
    assert [arrays["same"]["shape"][0] for arrays in together] == pytest.approx([300_000] * 3, 0.01)
    for name, copies in {"scalar": 1, "strided": 1, "none": 1, "alias": 0, "nearly": 3}.items():
        assert sum(name in arrays for arrays in together) == copies, name
    assert [arrays["same"]["shape"] for arrays in apart] == [[900_000]] * 3
    for rank, state in moorage.load(folder, step=1).items():
        assert bits(state["alias"]) == bits(np.arange(900_000.0))
        assert (state["nearly"][-1], state[f"own {rank}"][0]) == (rank == 2, 1)
    assert [state["same"][-1] for state in moorage.load(folder).values()] == [0, 1, 2]

    with pytest.raises(CheckpointError, match=r"state\['nearly'\]: it differed between ranks"):
        restore(folder, {"nearly": np.zeros(1000)})
    for chosen, last in [((), 0), (("--rank", 2), 2)]:
        done = command("ckpt", "export", folder, folder / "a.pt", "--force", *chosen)
        assert ("lowest rank" in done.stdout) == (not chosen)
        state = torch.load(folder / "a.pt")
        assert (state["same"][-1], state["own 2"][0]) == (last, 1)


def test_part_that_no_rank_saved_is_named_and_not_made_up(folder):
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, {"x": moorage.Shard(np.ones(3), [5], [1])})
        assert ckpt.restore({"x": moorage.Shard(inner := np.zeros(2), [5], [2])}) == 1
        assert inner.all()
        with pytest.raises(CheckpointError, match=r"\['x'\]: no rank saved the part of shape"):
            ckpt.restore({"x": np.zeros(5)})


SAVE_TWICE = """
    with moorage.Checkpointer(folder, comm=comm) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"x": moorage.Shard(np.full(1000, step), [3000], [1000 * rank])})
"""
RESTORE_EACH = """
    for each in sys.argv[1:]:
        size = 3000 // comm.size
        with moorage.Checkpointer(each, comm=comm) as ckpt:
            step = ckpt.restore({"x": moorage.Shard(x := np.full(size, 0), [3000], [size * rank])})
        tell("resumed", step, *set(x.tolist()))
"""


def test_damage_to_one_ranks_shard_sends_all_ranks_back_at_any_world_size(tmp_path, start):
    start(SAVE_TWICE, tmp_path / "whole", ranks=3).finish()
    folders = [shutil.copytree(tmp_path / "whole", tmp_path / f"{n}") for n in range(len(DAMAGE))]
    for folder, damage in zip(folders, DAMAGE.values(), strict=True):
        damage(checkpoints(folder)[-1], rank=2)
    for ranks in (3, 2):
        job = start(RESTORE_EACH, *folders, ranks=ranks).finish()
        assert job.told("resumed") == ["1 1"] * ranks * len(DAMAGE)
        warnings = [line for line in job.errors.splitlines() if "falling back to step 1" in line]
        for fault, warning in zip(DAMAGE, warnings, strict=True):
            assert fault.replace("00000", "00002") in warning


@pytest.mark.parametrize("file", ["manifest.json", "rank-00001.safetensors"])
def test_fault_that_only_one_node_sees_sends_all_ranks_back(folder, start, file):
    start(SAVE_TWICE, folder, ranks=3).finish()
    stale_mount = f"""
    import shutil  # It looks at os.open when it is imported.
    real_open = os.open
    def open_badly(path, *rest, **options):
        if rank == 1 and str(path).endswith("-000002/{file}"):
            raise OSError(116, "Stale file handle")
        return real_open(path, *rest, **options)
    os.open = open_badly
    """
    job = start(stale_mount + RESTORE_EACH, folder, ranks=3).finish()
    assert job.told("resumed") == ["1 1"] * 3
    assert job.errors.count(f"{file}: Stale file handle") == 1
