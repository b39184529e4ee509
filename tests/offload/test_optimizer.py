"""It behaves as torch's AdamW does, to the bit."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.offload import OffloadedAdamW, OffloadError
from tests.offload.training import (
    InMemory,
    assert_same,
    expected,
    give_gradients,
    parameters,
    train,
)
from tests.support import wait_for

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPTIONS = [{}, {"amsgrad": True, "maximize": True, "betas": (0.3, 0.9), "weight_decay": 0}]


@pytest.fixture
def offloaded(paths):
    return lambda params, **options: OffloadedAdamW(
        params, **{"paths": paths, "host_cache": "128K"} | options
    )


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache", ["16K", "200K", "64M"])
def test_weights_are_those_of_in_memory_adamw(offloaded, cache, dtype, options):
    params = parameters(dtype)
    optimizer = offloaded(params, host_cache=cache, lr=0.1, **options)
    assert_same(train(optimizer, params, 3), expected(dtype, lr=0.1, **options))
    on_paths = sum(optimizer.placement.values()) - optimizer.placement["host_cache"]
    assert bool(on_paths) == (cache != "64M")


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 5000), st.sampled_from(DTYPES)), min_size=1, max_size=6),
    st.integers(4, 14),
    st.lists(st.tuples(st.integers(0, 63), st.integers(0, 5)), min_size=2, max_size=5),
)
def test_any_parameters_may_skip_any_step_and_be_read_between(
    tmp_path_factory, sizes, slots, steps
):
    ours, theirs = ([parameters(dtype, [n])[0] for n, dtype in sizes] for _ in range(2))
    optimizer = OffloadedAdamW(ours, paths=tmp_path_factory.getbasetemp(), host_cache=slots << 12)
    reference = InMemory(theirs)
    for step, (mask, read) in enumerate(steps):
        for params, each in ((ours, optimizer), (theirs, reference)):
            give_gradients(params, step)
            for at, parameter in enumerate(params):
                parameter.grad = parameter.grad if mask >> at & 1 else None
            each.step()
        if found := optimizer.state.get(ours[read % len(ours)]):
            wanted = reference.optimizer.state[reference.masters[read % len(ours)]]
            assert_same([found[name] for name in wanted], wanted.values())
    assert_same(ours, theirs)
    optimizer.close()


def network():
    torch.manual_seed(0)
    layers = torch.nn.Embedding(90, 64), torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 64), torch.nn.Linear(64, 90))
    model[4].weight = model[0].weight
    model[1].requires_grad_(False)
    return model


def test_groups_scheduler_clipping_accumulation_closure_and_frozen_and_tied_weights(offloaded):
    def run(make):
        model = network()
        decayed = [p for p in model.parameters() if p.ndim > 1]
        optimizer = make(decayed, lr=torch.tensor(0.05))
        others = [p for p in model.parameters() if p.ndim == 1]
        optimizer.add_param_group({"params": others, "weight_decay": 0, "lr": 0.01})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.01], total_steps=9)

        def closure():
            optimizer.zero_grad()
            for tokens in torch.randint(90, (3, 16)):
                loss = torch.nn.functional.cross_entropy(model(tokens), tokens)
                loss.backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
            return loss

        for step in range(6):
            assert optimizer.step(closure).requires_grad
            schedule.step()
            assert (model[1].weight in optimizer.state) == (step > 2)
            model[1].requires_grad_(step >= 2)
        return model.parameters()

    assert_same(
        run(lambda params, **options: offloaded(params, host_cache="32K", **options)),
        run(lambda params, **options: torch.optim.AdamW(params, fused=True, **options)),
    )


def test_grad_scaler_unscales_first_and_skips_an_overflow(offloaded):
    def run(make):
        params, scaler = parameters(), torch.amp.GradScaler("cpu")
        optimizer = make(params)
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale(factor * sum(p.square().sum() for p in params)).backward()
            scaler.step(optimizer)
            scaler.update()
        return params

    assert_same(
        run(lambda params: offloaded(params, fused=True)),
        run(lambda params: torch.optim.AdamW(params, fused=True)),
    )


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_strided_parameters_and_gradients_are_updated_in_place(offloaded, dtype):
    shapes = [(16, 32, 5, 7), (130, 170)]
    first, second = (p.detach() for p in parameters(dtype, shapes))
    strided = first.to(memory_format=torch.channels_last), second.T.contiguous().T
    params = [*map(torch.nn.Parameter, strided)]
    train(offloaded(params, host_cache="64K"), params, 3)
    assert not any(p.is_contiguous() or p.grad.is_contiguous() for p in params)
    assert_same(params, expected(dtype, shapes=shapes))


def test_fp32_gradients_of_bf16_parameters_keep_their_precision(offloaded):
    (parameter,) = parameters(torch.bfloat16, [50_000])
    parameter.grad_dtype = torch.float32
    parameter.grad = torch.randn(50_000)
    optimizer = offloaded([parameter], betas=(0.5, 0.9))
    optimizer.step()
    assert torch.equal(optimizer.state[parameter]["exp_avg"], parameter.grad / 2)


def test_parameters_that_share_memory_both_get_their_update(offloaded):
    def run(make):
        (first,) = parameters(shapes=[100_000])
        params = [first, torch.nn.Parameter(first.data[20_000:])]
        return train(make(params), params, 3)

    assert_same(run(offloaded), run(lambda params: torch.optim.AdamW(params, fused=True)))


def test_small_updates_add_up_in_the_master_and_a_write_to_a_weight_replaces_it(offloaded):
    parameter = torch.nn.Parameter(torch.ones(40_000, dtype=torch.bfloat16))
    parameter.grad = torch.ones_like(parameter)
    optimizer = offloaded([parameter], lr=1e-3, weight_decay=0)
    optimizer.step()
    assert (parameter == 1).all()
    parameter.data[30_000] = 5
    for _ in range(7):
        optimizer.step()
    master = optimizer.state[parameter]["master"]
    assert master[[0, 30_000]].tolist() == pytest.approx([0.992, 4.993], abs=1e-5)
    assert parameter[0] < 1


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_state_goes_through_torch_save_and_deepcopy(offloaded, dtype):
    params = parameters(dtype)
    optimizer = offloaded(params)
    train(optimizer, params, 2)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    weights, twin = copy.deepcopy(params), copy.deepcopy(optimizer)
    train(optimizer, params, [7])

    fresh = offloaded(weights, lr=9)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(train(fresh, weights, [2]), expected(dtype))
    assert_same(train(twin, twin.param_groups[0]["params"], [2]), expected(dtype))


def test_state_moves_between_torchs_adamw_and_this_one(offloaded):
    params = parameters()
    first = torch.optim.AdamW(params, fused=True)
    train(first, params, [0])
    second, third = offloaded(params), offloaded(params, host_cache="1M")
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    second.close()
    train(third, params, [1])
    first.load_state_dict(third.state_dict())
    third.close()
    assert_same(train(first, params, [2]), expected())


def test_state_can_be_read_changed_replaced_and_removed(offloaded):
    def run(make):
        params = parameters()
        optimizer = make(params)
        train(optimizer, params, 2)
        state = [optimizer.state[p] for p in params]
        state[0]["exp_avg"].view(-1)[100:70_000:3].mul_(2)
        state[0]["exp_avg_sq"].data[5] = 1
        torch._foreach_add_([state[1]["exp_avg"], state[2]["exp_avg"]], 0.5)
        state[4]["exp_avg"] = torch.ones(64, 1024)
        state[5]["exp_avg"], state[5]["exp_avg_sq"] = (
            state[5]["exp_avg_sq"],
            state[5]["exp_avg"] ** 2,
        )
        state[3]["exp_avg"].data = state[3]["exp_avg"].data * 3
        del optimizer.state[params[1]]
        seen = [state[0]["exp_avg"].T.norm(), torch.tensor(state[2]["exp_avg"].numpy())]
        seen.append(torch.tensor(float(f"{state[3]['exp_avg']:.5f}")))
        return [*seen, *train(optimizer, params, [2, 3])]

    assert_same(run(offloaded), run(lambda params: torch.optim.AdamW(params, fused=True)))


def test_replaced_state_gives_its_space_back_and_old_views_say_so(offloaded):
    params = parameters()
    optimizer = offloaded(params)
    train(optimizer, params, 1)
    view, size_bytes = optimizer.state[params[0]]["exp_avg"], sum(optimizer.placement.values())
    for _ in range(3):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.state.clear()
    train(optimizer, params, 1)
    assert sum(optimizer.placement.values()) < 1.1 * size_bytes
    with pytest.raises(OffloadError, match="has since been replaced"):
        view.sum()


def test_moving_the_entries_to_a_device_leaves_them_offloaded(offloaded):
    params = parameters()
    optimizer = offloaded(params)
    train(optimizer, params, 1)
    entries = optimizer.state[params[0]]
    view = entries["exp_avg"]
    entries["exp_avg"] = view.to("cpu", copy=True)
    assert entries["exp_avg"] is view
    entries["exp_avg"] = view.to("cpu", copy=True).zero_()
    assert not entries["exp_avg"].any()


def test_state_of_other_parameters_or_another_optimizer_is_refused_and_changes_nothing(offloaded):
    params, others = parameters(), parameters()[::-1]
    optimizer = offloaded(params)
    train(optimizer, params, 2)
    for other, fault in [
        (torch.optim.AdamW(others), r"shape \(300, 257\), but its exp_avg\w* has \(3, 5, 11, 13\)"),
        (torch.optim.SGD(others, momentum=0.9), "no 'betas', so are not AdamW's"),
        (torch.optim.Adamax(others), "no 'exp_avg_sq', so it is not AdamW's"),
        (torch.optim.AdamW(others[1:]), "doesn't match the size"),
    ]:
        train(other, others, 1)
        with pytest.raises(ValueError, match=fault):
            optimizer.load_state_dict(other.state_dict())
    assert_same(train(optimizer, params, [2]), expected())


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"host_cache": "lots"}, "host_cache='lots': not a size"),
        ({"host_cache": 0}, "host_cache=0: not a size of at least 16K"),
        ({"host_cache": "900T"}, "this node does not have 900.0 TiB"),
        ({"paths": []}, r"paths=\[\]: not a list of folders"),
        ({"paths": [3]}, r"paths=\[3\]: not a list of folders"),
        ({"paths": [__file__]}, r"cannot write in .*test_optimizer.py: it is no folder"),
        ({"device_share": 2}, "device_share=2: write from 0 to 1"),
        ({"capturable": True}, "cannot be capturable"),
        ({"lr": -1}, "Invalid learning rate"),
    ],
)
def test_bad_argument_is_named(offloaded, options, fault):
    with pytest.raises(ValueError, match=fault):
        offloaded(parameters(), **options)


def test_unsupported_parameter_is_refused_before_any_is_updated(offloaded):
    params = [*parameters(), *parameters(torch.float64, [3])]
    optimizer = offloaded(params)
    with pytest.raises(ValueError, match=r"shape \(3,\) is torch.float64"):
        train(optimizer, params, 1)
    params[-1].grad, params[1].grad = None, params[1].grad.to_sparse()
    with pytest.raises(ValueError, match="sparse gradient"):
        optimizer.step()
    assert_same(params[:-1], parameters())


def test_a_graph_from_before_the_step_is_refused_as_stale(offloaded):
    params = parameters()
    loss = params[0].square().sum()
    train(offloaded(params), params, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_keeps_no_gradient_alive_and_leaves_no_thread(offloaded):
    before, params = set(threading.enumerate()), parameters()
    optimizer = offloaded(params)
    train(optimizer, params, 1)
    gradients = [weakref.ref(p.grad.untyped_storage()) for p in params]
    gc.disable()
    try:
        optimizer.zero_grad()
        wait_for(lambda: not any(ref() is not None for ref in gradients), "gradients to go", 5)
    finally:
        gc.enable()
    del optimizer
    gc.collect()
    ours = {"moorage-offload", "moorage-path", "moorage-update"}
    wait_for(lambda: not {t.name for t in set(threading.enumerate()) - before} & ours, "threads")
