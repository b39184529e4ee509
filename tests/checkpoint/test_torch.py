"""Models, optimizers and tensors of every awkward kind."""

import re

import pytest
import torch
from torch import nn

import moorage
from moorage import CheckpointError
from tests.checkpoint.jobs import checkpoints
from tests.checkpoint.states import bits, restore, save


def training(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "rng": torch.default_generator,
    }


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["scaler"].scale(state["model"](torch.randn(16, 4)).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["schedule"].step()
    return bits([state[name].state_dict() for name in ("model", "optimizer", "scaler")])


def test_fresh_model_and_optimizer_go_on_bit_equal_to_an_unbroken_run(folder):
    state = training(seed=1)
    train(state, 3)
    save(folder, 3, state)
    unbroken = train(state, 4)
    fresh = training(seed=2)
    assert restore(folder, fresh) == 3
    assert train(fresh, 4) == unbroken


def test_tensors_of_any_dtype_and_layout_come_back_bit_for_bit(folder):
    complex_values = torch.randn(3, 2, dtype=torch.complex64)
    state = {
        "bf16": torch.randn(5).bfloat16(),
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
        "bool": torch.tensor([True, False]),
        "transposed": torch.randn(3, 4).T,
        "one of a column": torch.randn(4, 4)[:1, 1],
        "offset": torch.arange(10)[3:7],
        "expanded": torch.arange(3).expand(2, 3),
        "complex": complex_values,
        "conjugate": complex_values.conj(),
        "negated": complex_values.conj().imag,
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
        "parameter": nn.Parameter(torch.randn(2)),
    }
    save(folder, 1, state)
    assert bits(moorage.load(folder)) == bits(state)
    target = {name: torch.zeros(value.shape, dtype=value.dtype) for name, value in state.items()}
    target["parameter"] = parameter = nn.Parameter(torch.zeros(2))
    target["conjugate"] = target["conjugate"].conj()
    restore(folder, target)
    assert bits(target) == bits(state)
    assert target["parameter"] is parameter


def test_tied_weights_are_stored_once_and_stay_tied(folder):
    def tied():
        model = nn.Sequential(nn.Embedding(500, 100), nn.Linear(100, 500, bias=False))
        model[1].weight = model[0].weight
        return model

    model, fresh = tied(), tied()
    save(folder, 1, model)
    assert (checkpoints(folder)[0] / "rank-00000.safetensors").stat().st_size < 1.1 * 500 * 100 * 4
    restore(folder, fresh)
    assert torch.equal(fresh[1].weight, model[0].weight)
    loaded = moorage.load(folder)
    assert loaded["0.weight"] is loaded["1.weight"]


def test_safetensors_library_reads_the_tensors(folder):
    from safetensors.torch import load_file

    model = nn.Linear(3, 2).bfloat16()
    others = {"flag": torch.tensor([True]), "wide": torch.arange(3), "none": torch.empty(0)}
    save(folder, 1, {"model": model, "complex": torch.ones(1, dtype=torch.complex128), **others})
    found = load_file(checkpoints(folder)[0] / "rank-00000.safetensors")
    expected = {"model/weight": model.weight, "model/bias": model.bias, **others}
    assert bits(sorted(found.items())) == bits(sorted(expected.items()))


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (lambda: nn.Linear(2, 4), "['1.weight']: its shape is (4, 2), but (3, 2) was saved"),
        (lambda: nn.Linear(2, 3).double(), "['1.weight']: its dtype is F64, but F32 was saved"),
        (lambda: nn.Linear(2, 3, bias=False), "['1.bias']: it was saved, but the module has no"),
    ],
)
def test_other_model_is_named_and_left_unchanged(folder, layer, fault):
    save(folder, 1, {"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))})
    model = nn.Sequential(nn.Linear(2, 2), layer())
    before = bits(model.state_dict())
    with pytest.raises(CheckpointError, match=re.escape(f"state['model']{fault}")):
        restore(folder, {"model": model})
    assert bits(model.state_dict()) == before


def test_optimizer_over_other_parameters_is_named_before_the_model_changes(folder):
    save(folder, 1, training(seed=1))
    state = training(seed=2)
    state["optimizer"] = torch.optim.AdamW(state["model"][0].parameters())
    before = bits(state["model"].state_dict())
    with pytest.raises(CheckpointError, match=r"state\['optimizer'\]: its groups have \[2\]"):
        restore(folder, state)
    assert bits(state["model"].state_dict()) == before


def test_lazy_module_takes_its_shape_from_the_checkpoint(folder):
    model, lazy = nn.Linear(3, 2), nn.LazyLinear(2)
    save(folder, 1, {"model": model})
    restore(folder, {"model": lazy})
    assert torch.equal(lazy.weight, model.weight)


def test_tensor_without_dense_data_is_refused(folder):
    with moorage.Checkpointer(folder) as ckpt:
        for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
            with pytest.raises(CheckpointError, match=r"cannot save state\['t'\]"):
                ckpt.save(1, {"t": tensor})


def test_best_weights_that_begin_as_the_models_own_do_not_overwrite_it(folder):
    save(folder, 1, {"model": nn.Linear(2, 2), "best": nn.Linear(2, 2).state_dict()})
    model = nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match=r"same object as state\['model'\]\['weight'\]"):
        restore(folder, {"model": model, "best": model.state_dict()})


def test_model_on_the_meta_device_is_refused(folder):
    save(folder, 1, {"model": nn.Linear(2, 3)})
    with pytest.raises(CheckpointError, match=r"\['weight'\]: it is on the meta device"):
        restore(folder, {"model": nn.Linear(2, 3, device="meta")})


def test_buffer_of_another_dtype_is_refused(folder):
    save(folder, 1, {"model": nn.BatchNorm1d(3, affine=False).double()})
    with pytest.raises(CheckpointError, match="running_mean"):
        restore(folder, {"model": nn.BatchNorm1d(3, affine=False)})


@pytest.mark.parametrize(
    ("kind", "order", "words"),
    [(torch.optim.SGD, 1, "another kind of optimizer"), (torch.optim.AdamW, -1, "the same order")],
)
def test_optimizer_of_another_kind_or_order_is_refused(folder, kind, order, words):
    train(state := training(seed=1), 1)
    save(folder, 1, state)
    state["optimizer"] = kind([*state["model"].parameters()][::order])
    with pytest.raises(CheckpointError, match=words):
        restore(folder, state)
