"""Updates that are split between a device and the CPU: an emulated one, and CUDA where there is."""

import contextlib
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moorage
from moorage.offload import OffloadedAdamW, OffloadError, device
from tests.offload.emulated import Emulated, attached
from tests.offload.training import (
    SHAPES,
    InMemory,
    assert_same,
    expected,
    give_gradients,
    parameters,
    train,
)

# Whole vectors, of which torch's own kernel rounds every element alike.
WHOLE = [(300, 256), (256,), (16,), (64, 1024), (4, 4, 11, 13)]
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
PAGE_BYTES = 20 << 10


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=NO_CUDA)])
def place(request):
    with attached(Emulated(2e9)) if request.param == "emulated" else contextlib.nullcontext():
        yield "cpu" if request.param == "emulated" else "cuda"


@pytest.fixture
def offloaded(paths):
    return lambda params, **options: OffloadedAdamW(
        params, paths=paths, host_cache="256K", **options
    )


def interleaver(optimizer):
    (found,) = filter(None, optimizer._tenancy.store.interleavers.values())
    return found


def share(optimizer):
    return interleaver(optimizer).on_device / interleaver(optimizer).subgroups


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("asked", [None, 0, 0.3, 1])
def test_every_split_gives_the_weights_of_in_memory_adamw(offloaded, place, asked, dtype, capfd):
    params = parameters(dtype, WHOLE, place)
    optimizer = offloaded(params, lr=0.1, device_share=asked)
    assert_same(train(optimizer, params, 3), expected(dtype, shapes=WHOLE, lr=0.1))
    assert asked is None or share(optimizer) == pytest.approx(asked, abs=0.02)
    assert "rounds" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_odd_sizes_strides_groups_and_skips_give_the_same_bits_for_every_split(
    offloaded, place, dtype
):
    def run(make):
        params = parameters(dtype, SHAPES, place)
        params[0] = torch.nn.Parameter(params[0].detach().T.contiguous().T)
        special = {"amsgrad": True, "maximize": True, "betas": (0.3, 0.9), "weight_decay": 0}
        optimizer = make([{"params": params[:2]}, {"params": params[2:4], "lr": 0.5}])
        optimizer.add_param_group({"params": params[4:], **special})
        for step in range(4):
            give_gradients(params, step)
            params[step].grad = None
            optimizer.step()
        return params

    on_host, *others = (run(lambda p, s=s: offloaded(p, device_share=s)) for s in (0, 0.5, 1))
    for other in others:
        assert_same(other, on_host)
    if dtype == torch.float32:
        torch.testing.assert_close(on_host, run(torch.optim.AdamW))


@pytest.mark.parametrize("asked", [0, 1])
def test_a_write_to_the_weights_between_steps_is_kept(offloaded, place, asked):
    params, theirs = parameters(torch.bfloat16, WHOLE, place), parameters(torch.bfloat16, WHOLE)
    optimizer, reference = offloaded(params, device_share=asked), InMemory(theirs)
    train(optimizer, params, 2), train(reference, theirs, 2)
    params[0].data[7] = reference.masters[0][7] = 64
    assert_same(train(optimizer, params, [2]), train(reference, theirs, [2]))
    # The same values, in other places.
    params[3].data[[0, 1]] = swapped = params[3].data[[1, 0]]
    torch.testing.assert_close(train(optimizer, params, [3])[3][:2], swapped, atol=0.02, rtol=0)
    # Masters that the weights do not go with, as after a restore of the optimizer alone.
    before = params[0].detach().clone()
    optimizer.state[params[0]]["master"].add_(9)
    torch.testing.assert_close(train(optimizer, params, [4])[0], before, atol=0.02, rtol=0)


def test_a_resumed_job_may_have_another_split(offloaded, place, folder):
    for asked, steps in ((1, [0, 1]), (0.2, [2])):
        params = parameters(torch.bfloat16, WHOLE, place)
        state = {"params": params, "optimizer": offloaded(params, device_share=asked)}
        with moorage.Checkpointer(folder) as ckpt:
            assert ckpt.restore(state) == steps[0]
            train(state["optimizer"], params, steps)
            ckpt.save(steps[-1] + 1, state)
    assert_same(params, expected(torch.bfloat16, shapes=WHOLE))


@pytest.mark.parametrize(("asked", "each_way"), [(0, 2), (1, 12)])
def test_the_link_carries_sixteen_bit_gradients_and_weights_or_else_the_state(
    offloaded, asked, each_way
):
    params = parameters(torch.bfloat16, [PAGE_BYTES * 4])
    with attached(Emulated()) as emulated:
        optimizer = offloaded(params, device_share=asked)
        train(optimizer, params, 1)
        emulated.up.served = emulated.down.served = 0
        train(optimizer, params, 1)
    assert emulated.up.served == emulated.down.served == each_way * params[0].numel()


@pytest.mark.parametrize(
    ("link_bytes_per_s", "host_per_s", "least", "most"), [(math.inf, 2e5, 0.6, 1), (4e5, 1e9, 0, 0)]
)
def test_the_split_follows_the_speeds(offloaded, link_bytes_per_s, host_per_s, least, most):
    params = parameters(torch.bfloat16, [PAGE_BYTES * 2])
    with attached(Emulated(link_bytes_per_s), host_per_s):
        optimizer = offloaded(params)
        train(optimizer, params, 1)
    assert least <= share(optimizer) <= most


@pytest.mark.parametrize("slowed", [50, 400])
def test_a_link_that_was_busy_at_the_first_step_is_measured_again(offloaded, slowed):
    params = parameters(torch.bfloat16, [PAGE_BYTES * 2])
    with attached(Emulated(2e8 / slowed), 2e5) as emulated:
        optimizer = offloaded(params)
        train(optimizer, params, 1)
        before = interleaver(optimizer)._speeds.page_s
        emulated.up.per_s = emulated.down.per_s = math.inf
        train(optimizer, params, [1, 2])
    assert interleaver(optimizer)._speeds.page_s < before / 2
    assert share(optimizer) > 0.6


def test_each_step_takes_only_the_memory_that_is_free_and_gives_it_back(offloaded, monkeypatch):
    params, taken, empty = parameters(torch.bfloat16, WHOLE), [], torch.empty

    def counting(shape, *rest, **options):
        if isinstance(options.get("device"), torch.device):
            taken.append(4 * math.prod(shape))
        return empty(shape, *rest, **options)

    monkeypatch.setattr(torch, "empty", counting)
    with attached(Emulated()) as emulated:
        optimizer = offloaded(params, device_share=1)
        for step, (pages, wanted) in enumerate([(100, [12]), (7, [6]), (6, []), (10, [9])]):
            emulated.free = pages * PAGE_BYTES
            taken.clear()
            train(optimizer, params, [step])
            assert taken == [count * PAGE_BYTES for count in wanted]
            assert share(optimizer) == len(wanted)
            assert interleaver(optimizer)._workspace is None
    assert_same(params, expected(torch.bfloat16, 4, WHOLE))


def test_a_device_that_rounds_otherwise_is_named_and_left_out(offloaded, capfd):
    class Rough(Emulated):
        def root(self, squares, *, out):
            out.copy_(squares.rsqrt().reciprocal())

    params = parameters(shapes=[PAGE_BYTES * 2])
    with attached(Rough(), 2e5):
        optimizer = offloaded(params)
        assert_same(train(optimizer, params, 1), expected(steps=1, shapes=[PAGE_BYTES * 2]))
    assert share(optimizer) == 0
    assert "otherwise than the CPU, so the CPU updates all" in capfd.readouterr().err


def test_a_fault_of_the_device_does_not_pass_for_a_step(offloaded):
    params = parameters(torch.bfloat16, WHOLE)
    with attached(Emulated()) as emulated:
        optimizer = offloaded(params, device_share=0.5)
        train(optimizer, params, 1)
        emulated.root = None
        for _ in range(2):
            with pytest.raises(OffloadError, match="a step stopped half-way"):
                optimizer.step()


def test_the_devices_update_allocates_nothing(offloaded):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
            made = operation(*args, **kwargs or {})
            for tensor in tree_leaves(made):
                is_new.append(
                    all(tensor.untyped_storage() is not t.untyped_storage() for t in given)
                )
            return made

    params, is_new = parameters(torch.bfloat16, WHOLE), []
    with attached(Emulated()) as emulated:
        emulated.computing, emulated.root = lambda _: Counting(), torch.sqrt
        train(offloaded(params, device_share=1, amsgrad=True), params, 1)
    assert is_new
    assert not any(is_new)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_cuda_parameters_may_lie_on_two_gpus_and_the_host(offloaded):
    places = ["cuda:1", "cpu", "cuda:0", "cuda:1", "cuda:0"]
    pairs = zip(parameters(torch.bfloat16, WHOLE), places, strict=True)
    params = [torch.nn.Parameter(p.detach().to(place)) for p, place in pairs]
    train(offloaded(params, device_share=0.5), params, 3)
    assert_same(params, expected(torch.bfloat16, shapes=WHOLE))


@NO_CUDA
def test_cuda_waits_for_the_backward_pass_and_gives_its_memory_back(offloaded):
    params = parameters(torch.bfloat16, WHOLE, "cuda")
    optimizer = offloaded(params, device_share=0.5)
    for step in range(3):
        give_gradients(params, step)
        ready = [p.grad.clone() for p in params]
        optimizer.zero_grad(set_to_none=False)
        torch.cuda._sleep(10**8)
        torch._foreach_copy_([p.grad for p in params], ready)
        before = torch.cuda.memory_allocated()
        optimizer.step()
        assert torch.cuda.memory_allocated() <= before + (8 << 10)
    assert_same(params, expected(torch.bfloat16, shapes=WHOLE))
    assert 0 < device.Cuda(params[0].device).free_bytes() <= torch.cuda.mem_get_info()[1]
