"""DDP, FSDP2, hybrid sharding and tensor parallelism, under real torchrun."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.jobs import checkpoints, torchrun
from tests.checkpoint.parallel import LAYOUTS, STEPS_A_LEG, Net, Training
from tests.checkpoint.states import bits, restore
from tests.support import ROOT, moorage

# Each rank's own generator and buffer.
OWN_BYTES = 5200


def under_torchrun(start, ranks, call, folder):
    source = f"from tests.checkpoint import parallel; tell('gave', parallel.{call}(folder))"
    job = start(source, folder, wrapper=torchrun(ranks), env={"PYTHONPATH": str(ROOT)})
    return job.finish(timeout_s=200)


def bytes_by_rank(checkpoint):
    shards = json.loads((checkpoint / "manifest.json").read_text())["shards"]
    return [sum(a["size_bytes"] for a in shard["contents"]["arrays"].values()) for shard in shards]


@pytest.mark.lasts(80)
@pytest.mark.thorough
def test_training_goes_on_at_a_smaller_and_a_larger_world_size(tmp_path, start):
    """One test for all layouts, since starting the ranks is most of its time."""
    alone, saved = Training(None, seed=0), {}
    for leg, ranks in enumerate((4, 2, 3)):
        job = under_torchrun(start, ranks, "run_leg", tmp_path)
        assert ("random generators are left as the job seeded them" in job.errors) == bool(leg)
        alone.train(leg * STEPS_A_LEG)
        step, expected = (leg + 1) * STEPS_A_LEG, alone.whole()
        once_bytes = sum(tensor.nbytes for tensor in expected.values())
        for layout in LAYOUTS:
            stages = torch.load(tmp_path / layout / f"{step}.pt")
            if leg:
                assert bits(stages["restored"]) == bits(saved[layout]), (layout, ranks)
            saved[layout] = stages["saved"]
            torch.testing.assert_close(stages["saved"], expected)
            assert bits(stages["resumed"]) == bits(stages["unbroken"]), (layout, ranks)
            shares = bytes_by_rank(checkpoints(tmp_path / layout)[-1])
            # What FSDP alone shards is written once for each tensor rank.
            most_bytes = once_bytes * (1.02 if layout == "fsdp+tensor" else 1) + ranks * OWN_BYTES
            assert once_bytes < sum(shares) < most_bytes, (layout, shares)
            assert max(shares) < 1.3 * once_bytes / ranks, (layout, shares)

    for layout in LAYOUTS:
        single = Training(None, seed=1)
        assert restore(tmp_path / layout, single.state) == step
        assert bits(single.whole()) == bits(saved[layout]), layout
        out = tmp_path / f"{layout}.safetensors"
        done = moorage("ckpt", "export", tmp_path / layout, out, "--key", "model", "--json")
        # Under tensor parallelism alone, all ranks saw the same data.
        assert json.loads(done.stdout)["differed"] == ["model/seen"] * ("tensor" not in layout)
        exported = Net().double()
        exported.load_state_dict(load_file(out))
        assert bits(exported.state_dict()) == bits(single.model.state_dict()), layout


def test_commit_needs_no_collective_on_the_training_group(folder, start):
    job = under_torchrun(start, 2, "save_while_the_training_group_is_busy", folder)
    assert job.told("gave") == ["1", "1"]


@pytest.mark.thorough
def test_dtensor_whose_piece_is_no_box_is_refused_and_not_saved_in_the_wrong_place(folder, start):
    told = under_torchrun(start, 2, "save_interleaved", folder).told("gave")
    assert ["is interleaved" in line for line in told] == [True, True], told
