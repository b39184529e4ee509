"""CUDA tensors: on a GPU where there is one, and the bookkeeping against a stand-in anywhere."""

import contextlib
import os
import threading
import types

import pytest
import torch
from torch import nn

import moorage
from moorage.checkpoint.capture import cuda
from moorage.checkpoint.capture.link import FlusherLink
from moorage.checkpoint.capture.slots import Slots
from moorage.checkpoint.capture.toucher import Toucher
from moorage.checkpoint.pages import Pages
from moorage.checkpoint.pool import Pool
from moorage.checkpoint.providers.tensors import TensorBlock
from moorage.protocol.flusher import End, Filled
from tests.checkpoint.states import bits, restore
from tests.support import wait_for

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def training(device, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(512, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return {"model": model, "optimizer": optimizer, "view": torch.randn(9, 7, device=device).T}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(8, 512, device=state["view"].device)).square().mean().backward()
    state["optimizer"].step()


def now(state):
    parts = {name: state[name].state_dict() for name in ("model", "optimizer")}
    return bits(parts | {"view": state["view"]})


def check_round_trip(folder, device, **options):
    state, fresh = training(device), training(device, seed=1)
    with moorage.Checkpointer(folder, **options) as ckpt:
        for number in range(3):
            step(state)
            before = now(state)
            save = ckpt.save(number, state)
            step(state)
            save.wait("captured")
    restore(folder, fresh)
    assert now(fresh) == before != now(state)


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"pool": "1M"}, {"lazy": False}, {"lazy": "audit"}])
def test_training_on_a_gpu_goes_on_and_the_checkpoint_is_the_old_state(folder, options):
    check_round_trip(folder, "cuda", **options)


def check_pinning_is_put_off(folder, device, monkeypatch):
    go_on, pinned = threading.Event(), []

    def work(toucher, real=Toucher._work):
        go_on.wait()
        real(toucher)

    def pin(address, *rest, real=cuda.pin):
        pinned.append(address)
        return real(address, *rest)

    monkeypatch.setattr(Toucher, "_work", work)
    monkeypatch.setattr(Toucher, "slots_to_skip", lambda _, wanted, touched: wanted - touched)
    monkeypatch.setattr(cuda, "pin", pin)
    state = {"x": torch.rand(3 << 20, device=device)}
    with moorage.Checkpointer(folder, pool="24M") as ckpt:
        try:
            ckpt.save(1, state).wait()
        finally:
            go_on.set()
        assert not pinned
        slots = ckpt._writer.link.slots
        wait_for(lambda: len(slots._idle) == 6 and slots.are_all_touched, "all to be touched")
        ckpt.save(2, state).wait()
        assert len(pinned) == 4
    for number in (1, 2):
        assert torch.equal(moorage.load(folder, number)["x"].cpu(), state["x"].cpu())


@needs_gpu
def test_first_save_from_a_gpu_is_unpinned_and_a_later_one_pinned(folder, monkeypatch):
    check_pinning_is_put_off(folder, "cuda", monkeypatch)


@needs_gpu
def test_copy_waits_for_kernels_that_were_queued_before_the_call(folder):
    weight = nn.Parameter(torch.zeros(1 << 24, device="cuda"))
    model = nn.ParameterList([weight])
    state = {"model": model, "optimizer": torch.optim.SGD([weight])}
    with moorage.Checkpointer(folder) as ckpt, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        weight.data.add_(1)
        ckpt.save(1, state)
    assert (moorage.load(folder)["model"]["0"] == 1).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_digest_on_the_device_tells_any_changed_byte(device):
    data = torch.randint(256, [10_001], dtype=torch.uint8, device=device)[1:]
    digests = {cuda.digest_in_place(TensorBlock(each)) for each in (data, data.clone())}
    assert len(digests) == 1
    for place in (0, 4095, 4096, 9999):
        data[place] ^= 128
        digests.add(cuda.digest_in_place(TensorBlock(data)))
    assert len(digests) == 5


@pytest.fixture
def stand_in(monkeypatch):
    """Takes every tensor for a device's, and checks the order of the calls to the runtime."""
    seen = types.SimpleNamespace(pinned=set(), pins=0, follows=False, unfinished=False, refusal=0)

    def pin(address, size_bytes, flags):
        assert address not in seen.pinned
        seen.pins += 1
        if not seen.refusal:
            seen.pinned.add(address)
        return seen.refusal

    def follow(_):
        seen.follows = True

    def on_stream(_):
        assert seen.follows
        seen.unfinished = True
        return contextlib.nullcontext()

    def checked_send(link, message, send=FlusherLink.send):
        assert not (isinstance(message, Filled) and seen.unfinished)
        seen.follows &= not isinstance(message, End)
        send(link, message)

    stream = types.SimpleNamespace(
        wait_stream=follow, synchronize=lambda: setattr(seen, "unfinished", False)
    )
    runtime = types.SimpleNamespace(cudaHostRegister=pin, cudaHostUnregister=seen.pinned.remove)
    calls = types.SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda _: None,
        device=lambda _: contextlib.nullcontext(),
        stream=on_stream,
        cudart=lambda: runtime,
    )
    monkeypatch.setattr(cuda, "torch", types.SimpleNamespace(**vars(torch) | {"cuda": calls}))
    monkeypatch.setattr(cuda, "_copy_stream", lambda _: stream)
    monkeypatch.setattr(cuda, "is_on_gpu", lambda block: isinstance(block, TensorBlock))
    monkeypatch.setattr(TensorBlock, "host_address", lambda _: None)
    monkeypatch.setattr(FlusherLink, "send", checked_send)
    return seen


@pytest.mark.parametrize("refusal", [0, 2], ids=["pinned", "pinning refused"])
def test_slots_are_pinned_once_and_handed_on_only_when_their_copies_have_ended(
    folder, stand_in, refusal
):
    stand_in.refusal = refusal
    check_round_trip(folder, "cpu", pool="8M")
    assert 0 < stand_in.pins <= 4
    wait_for(lambda: not stand_in.pinned, "every slot to be unpinned")


def test_pinning_is_put_off_until_all_slots_are_touched(folder, stand_in, monkeypatch):
    check_pinning_is_put_off(folder, "cpu", monkeypatch)
    assert stand_in.pins == 4


def test_slots_that_the_flusher_is_still_allocating_put_pinning_off_too():
    pool = Pool(64 << 10)
    slots = Slots(Pages(os.dup(pool.fd), pool.size_bytes), pool.slot_bytes, may_allocate=False)
    slots.expect(pool.size_bytes)
    pool.want(loan := pool.open_loan(None), pool.size_bytes, capturing=True)
    pool.note_returned(loan, slots.receive(pool.next_offer(loan)))
    for _ in range(4):
        assert not slots.are_all_touched
        assert not slots.receive(pool.next_offer(loan))
        wait_for(lambda: not slots._toucher.due, "the slot to be touched")
    assert slots.are_all_touched
    slots.stop_touching()


def test_slot_that_another_client_has_used_meanwhile_is_pinned_again():
    pool = Pool(64 << 10)
    slots = Slots(Pages(os.dup(pool.fd), pool.size_bytes), pool.slot_bytes, may_allocate=True)
    mine, other = pool.open_loan(None), pool.open_loan(None)

    def borrow(loan):
        pool.want(loan, 1, capturing=True)
        grant = pool.next_offer(loan)
        pool.note_returned(loan, grant.offsets)
        return grant

    for loan in (mine, other):
        loan.takes_bare = False
    (slot,) = borrow(mine).offsets
    unpinned = []
    slots.pinned[slot] = lambda: unpinned.append(slot)
    slots.receive(borrow(mine))
    assert not unpinned
    assert slot in borrow(other).offsets
    slots.receive(borrow(mine))
    assert unpinned == [slot]
    slots.stop_touching()
