"""`Checkpointer` saves and restores the state as it streams past, on one rank or on several."""

import pytest
import torch

import moorage
from moorage.offload import OffloadedAdamW
from tests.checkpoint.jobs import checkpoints, flip_byte, torchrun
from tests.offload.training import assert_same, expected, parameters, train
from tests.support import ROOT


def resume(folder, params, optimizer, steps):
    state = {"params": params, "optimizer": optimizer}
    with moorage.Checkpointer(folder, pool="1M") as ckpt:
        for step in range(ckpt.restore(state), steps):
            train(optimizer, params, [step])
            ckpt.save(step + 1, state)
    return params


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "lr": 0.1}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_job_is_bit_equal_whatever_its_cache_and_paths(folder, paths, dtype, options):
    params = parameters(dtype)
    resume(folder, params, OffloadedAdamW(params, paths=paths, host_cache="64K", **options), 2)
    params = parameters(dtype)
    resume(folder, params, OffloadedAdamW(params, paths=paths[1], host_cache="300K"), 4)
    assert_same(params, expected(dtype, 4, **options))


def test_a_live_optimizer_rolls_back_past_a_damaged_checkpoint(folder, paths):
    params = parameters(torch.bfloat16)
    optimizer = OffloadedAdamW(params, paths=paths, host_cache="128K")
    resume(folder, params, optimizer, 3)
    train(optimizer, params, [8, 9])
    flip_byte(next(checkpoints(folder)[-1].glob("*.safetensors")), -1)
    assert_same(resume(folder, params, optimizer, 3), expected(torch.bfloat16))


def test_checkpoints_go_between_torchs_adamw_and_this_one(folder, paths):
    for steps in (1, 2, 3):
        params = parameters()
        ours = OffloadedAdamW(params, paths=paths, host_cache="128K")
        resume(folder, params, ours if steps == 2 else torch.optim.AdamW(params, fused=True), steps)
    assert_same(params, expected())
    assert type(moorage.load(folder, 2)["optimizer"]["state"][0]["exp_avg"]) is torch.Tensor


def test_sixteen_bit_state_of_torchs_adamw_is_widened(folder, paths):
    params = parameters(torch.bfloat16)
    resume(folder, params, theirs := torch.optim.AdamW(params), 1)
    resume(folder, params, ours := OffloadedAdamW(params, paths=paths, host_cache="128K"), 1)
    found, wanted = ours.state[params[0]], theirs.state[params[0]] | {"master": params[0]}
    assert_same([found[name] for name in wanted], [value.float() for value in wanted.values()])


def test_a_parameter_that_was_resized_takes_a_checkpoint_of_its_new_size(folder, paths):
    larger, params = parameters(shapes=[9000]), parameters(shapes=[5000])
    resume(folder, larger, OffloadedAdamW(larger, paths=paths), 1)
    train(optimizer := OffloadedAdamW(params, paths=paths), params, 1)
    params[0].grad, params[0].data = None, torch.zeros(9000)
    optimizer.state.clear()
    assert_same(resume(folder, params, optimizer, 3), expected(shapes=[9000]))


def test_another_optimizers_checkpoint_is_refused_before_anything_changes(folder, paths):
    params = parameters()
    resume(folder, params, torch.optim.SGD(params, momentum=0.9), 1)
    params = parameters()
    with pytest.raises(moorage.CheckpointError, match="it was another kind of optimizer"):
        resume(folder, params, OffloadedAdamW(params, paths=paths), 1)
    assert_same(params, parameters())


def test_neither_a_step_a_save_nor_a_restore_holds_the_state_in_memory(folder, paths, start):
    job = start(
        """
        import re, torch
        from moorage.frameworks.training import Settings, Training
        from moorage.offload import OffloadedAdamW
        def status(key):
            return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
        def measure(what, call):
            open("/proc/self/clear_refs", "w").write("5")
            before = status("VmRSS")
            call()
            tell("peak", what, status("VmHWM") - before)
        def make(size):
            weights = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16))
            weights.grad = torch.ones_like(weights)
            return OffloadedAdamW([weights], paths=sys.argv[2:], host_cache="16M")
        make(9).step()
        first, second, third = (make(20 << 20) for _ in range(3))
        measure("step", first.step)
        def dump():
            return {"optimizer": first.state_dict(), "moorage": {"ended": False}}
        with moorage.Checkpointer(folder, pool="16M") as ckpt:
            measure("save", lambda: ckpt.save(1, {"optimizer": first}).wait("durable"))
            measure("restore", lambda: ckpt.restore({"optimizer": second}))
        # As the callbacks for Lightning and Hugging Face do, which restore before there is one.
        training = Training(Settings(folder + "2", {"pool": "16M"}), "test", 0, 1, [])
        training.resume(dump, None), training.save_last(1), training._ckpt.close()
        training = Training(Settings(folder + "2", {"pool": "16M"}), "test", 0, 1, [])
        measure("callback", lambda: third.load_state_dict(training.resume(dump, None)["optimizer"]))
        ends = [each.state_dict()["state"][0]["master"][-9:] for each in (first, second, third)]
        tell("equal", ends[0].tolist() == ends[1].tolist() == ends[2].tolist() != [0] * 9)
        """,
        folder,
        *paths,
    ).finish()
    peaks_mib = {what: int(size) for what, size in map(str.split, job.told("peak"))}
    # The state is 240 MiB.
    assert peaks_mib.pop("callback") < 100
    assert peaks_mib.keys() == {"step", "save", "restore"}
    assert max(peaks_mib.values()) < 60, peaks_mib
    assert job.told("equal") == ["True"]


def test_ddp_and_fsdp_train_as_with_adamw_and_resume_also_in_one_process(folder, paths, start):
    job = start(
        "from tests.offload import ranks; ranks.main(folder, sys.argv[2:], tell)",
        folder,
        *paths,
        wrapper=torchrun(2),
        env={"PYTHONPATH": str(ROOT)},
    ).finish(timeout_s=200)
    assert sorted(job.told("same")) == sorted(
        ["ddp", "fsdp", "fsdp-bf16", "zero", "dcp", "cpu-offload"] * 2
    )

    from tests.offload.ranks import network

    for name in ("ddp", "fsdp"):
        model = network()
        optimizer = OffloadedAdamW(model.parameters(), paths=paths, host_cache="64K")
        with moorage.Checkpointer(folder / name) as ckpt:
            assert ckpt.restore({"model": model, "optimizer": optimizer}) == 2
        wanted = torch.load(folder / f"{name}.pt")
        assert_same([optimizer.state[p]["exp_avg"] for p in model.parameters()], wanted)
    assert len(list((folder / "fsdp").glob("checkpoint-*/*.safetensors"))) == 2
