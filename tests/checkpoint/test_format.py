"""The files: what they hold, and what happens when they are damaged or from another release."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

import moorage
from moorage import CheckpointError
from tests.checkpoint.damage import DAMAGE, make_newer
from tests.checkpoint.jobs import checkpoints, flip_byte
from tests.checkpoint.states import bits, filled, restore, restored_step, save

SAMPLE = Path(__file__).parent / "format-1"


def sample_state():
    """What the committed sample holds. Neither may ever change."""
    grid = np.arange(6, dtype="f4").reshape(2, 3)
    return {
        "grid": grid,
        "alias": grid,
        "waves": np.array([1 + 2j]),
        "plain": {1: (None, True, 2**70, float("inf"), b"\0\xff"), "list": [0.5, "é"]},
        "scalar": np.int16(-3),
    }


def test_checkpoint_in_format_version_1_still_loads():
    assert bits(moorage.load(SAMPLE, step=7)) == bits(sample_state())


def ranks_sample_state(rank):
    """What each of two ranks saved in the other sample."""
    grid = np.arange(15, dtype="i2").reshape(3, 5)
    columns = grid[:, 3:] if rank else grid[:, :3]
    return {
        "grid": moorage.Shard(columns, grid.shape, (0, 3 * rank)),
        "table": (table := np.arange(4.0)),
        "alias": table,
        "other": np.arange(8, dtype="f4"),
        "own": np.array([rank]),
    }


def test_checkpoint_of_two_ranks_in_format_version_1_still_loads_and_resizes(folder):
    shutil.copytree(SAMPLE.with_name("format-1-ranks"), folder)
    grid = np.arange(15, dtype="i2").reshape(3, 5)
    expected = {rank: ranks_sample_state(rank) | {"grid": grid} for rank in range(2)}
    assert bits(moorage.load(folder)) == bits(expected)
    state = {"grid": moorage.Shard(row := np.zeros((1, 5), "i2"), (3, 5), (1, 0))}
    assert restore(folder, state) == 3
    assert (row.tolist(), state["other"].tolist()) == ([[5, 6, 7, 8, 9]], [*range(8)])
    assert "own" not in state


def test_checkpoint_is_readable_and_checkable_without_moorage(folder):
    save(folder, 7, sample_state() | {"long": np.arange(5000.0)}, pool="64K")
    (checkpoint,) = checkpoints(folder)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert (manifest["version"], manifest["step"], manifest["ranks"]) == (1, 7, 1)
    (shard,) = manifest["shards"]
    assert {file["name"] for file in shard["files"]} | {"manifest.json"} == set(
        os.listdir(checkpoint)
    )
    for file in shard["files"]:
        data, size = (checkpoint / file["name"]).read_bytes(), file["chunk_bytes"]
        chunks = [data[start : start + size] for start in range(0, len(data), size)]
        assert file["xxh3"] == [xxhash.xxh3_64_hexdigest(chunk) for chunk in chunks]
    arrays = shard["contents"]["arrays"]
    assert shard["contents"]["aliases"] == {"alias": "grid"}
    assert (arrays["grid"]["global_shape"], arrays["grid"]["offsets"]) == ([2, 3], [0, 0])
    assert (arrays["waves"]["provider"], arrays["waves"]["file"]) == ("ndarray", "rank-00000.side")
    assert arrays["long"]["start"] == 4096
    assert bits(load_file(checkpoint / "rank-00000.safetensors")["grid"]) == bits(
        sample_state()["grid"]
    )


def test_a_change_to_any_byte_is_noticed(folder):
    shutil.copytree(SAMPLE, folder)
    files = list(checkpoints(folder)[0].iterdir())
    assert len(files) == 3
    for path in files:
        size = path.stat().st_size
        stride = 37 if path.suffix == ".safetensors" else 1
        for offset in {*range(0, size, stride), size - 1}:
            flip_byte(path, offset)
            with pytest.raises(CheckpointError, match="is usable"):
                moorage.load(folder)
            flip_byte(path, offset)


def save_steps(folder, *steps, **options):
    with moorage.Checkpointer(folder, **options) as ckpt:
        for step in steps:
            ckpt.save(step, filled(step))


def steps_kept(folder):
    return [json.loads((c / "manifest.json").read_text())["step"] for c in checkpoints(folder)]


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_is_named_and_fallen_back_from_but_never_started_over_from(folder, capfd, fault):
    save_steps(folder, 1, 2)
    older, newer = checkpoints(folder)
    DAMAGE[fault](newer)
    assert restored_step(folder) == 1
    assert moorage.load(folder)["x"][0] == 1
    warnings = capfd.readouterr().err.splitlines()
    assert len(warnings) == 2
    assert all(newer.name in line and fault in line for line in warnings)

    DAMAGE[fault](older)
    state = filled(0)
    with pytest.raises(CheckpointError, match=fault):
        restore(folder, state)
    assert not state["x"].any()
    with pytest.raises(CheckpointError, match=fault):
        moorage.load(folder)


def test_damaged_checkpoint_does_not_push_a_good_one_out(folder):
    save_steps(folder, 1, 2)
    DAMAGE["fails its checksum"](checkpoints(folder)[1])
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.restore(filled(0))
        ckpt.save(3, filled(3)).wait("durable")
        assert steps_kept(folder) == [1, 2, 3]
        ckpt.save(4, filled(4))
    assert steps_kept(folder) == [3, 4]


def test_checkpoint_of_a_newer_release_is_never_pruned(folder):
    save_steps(folder, 1)
    make_newer(checkpoints(folder)[0])
    save_steps(folder, 2, 3, keep=1)
    assert steps_kept(folder) == ["other", 3]


def test_newest_is_the_last_saved_and_not_the_highest_step(folder):
    save_steps(folder, 50, 60)
    save_steps(folder, 60, 10)
    assert restored_step(folder) == 10
    assert steps_kept(folder) == [60, 10]


def test_order_holds_in_a_copy_of_the_checkpoints_alone(folder):
    save_steps(folder, 1)
    save_steps(folder, 2)
    shutil.rmtree(folder / ".moorage")
    save_steps(folder, 3)
    assert restored_step(folder) == 3


def test_files_that_are_not_ours_are_never_deleted(folder, tmp_path):
    save_steps(folder, 1)
    (first,) = checkpoints(folder)
    elsewhere = shutil.copytree(first, tmp_path / "elsewhere")
    (folder / "checkpoint-000000-000001").symlink_to(elsewhere)
    (folder / "checkpoint-500").mkdir()
    theirs = [folder / "notes.txt", folder / "checkpoint-500" / "manifest.json"]
    for path in [*theirs, first / "scores.txt"]:
        path.write_text("mine")
    save_steps(folder, 2, 3, keep=1)
    assert steps_kept(folder) == [3]
    assert all(path.read_text() == "mine" for path in theirs)
    assert os.listdir(folder / f"left-from-{first.name}") == ["scores.txt"]
    assert len(os.listdir(elsewhere)) == 2
