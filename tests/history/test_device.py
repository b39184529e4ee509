"""The device level: on a GPU where there is one, and with host memory in its place anywhere."""

import contextlib
import threading

import numpy as np
import pytest
import torch

import moorage
from moorage.history import values
from moorage.history.engine import Methods
from tests.history.cases import KIB, assert_holds_nothing, cached, history_with, noise, smooth
from tests.support import wait_for

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class StandIn:
    """For the CUDA runtime."""

    def __init__(self):
        self.registered = []
        self.in_job = self.beside_job = contextlib.nullcontext

    def free_bytes(self):
        return 1 << 30

    def register(self, address, size_bytes):
        self.registered.append(size_bytes)
        return self.registered.pop


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """Its name, and the methods that go with it."""
    if request.param == "cuda":
        return "cuda:0", Methods()._asdict()
    form_of, driver = values.form_of, StandIn()

    def on_device(block):
        form = form_of(block)
        return type(form)(
            form.kind, form.dtype, form.shape, form.size_bytes, "cpu" * is_tensor(block)
        )

    def is_tensor(block):
        return block.saved_kind == "tensor"

    monkeypatch.setattr(values, "form_of", on_device)
    return "cpu", {"driver_for": lambda form: driver}


def tensor(index, name, size_bytes=64 * KIB):
    array = smooth(index, size_bytes) if index % 2 else noise(index, size_bytes)
    return torch.from_numpy(array.copy()).to(name)


def test_tensors_go_down_through_the_device_and_are_prefetched_back_up(folder, device):
    name, methods = device
    with history_with(**methods)(folder, cache="1M", device_cache="256K") as history:
        for index in range(60):
            history.put(index, tensor(index, name))
        history.flush()
        assert cached(history, "device") == {56, 57, 58, 59}
        history.hint(range(60))
        wait_for(lambda: cached(history, "device") == {0, 1, 2, 3}, "the first four")
        for index in range(60):
            found = history.get(index, drop=index > 0)
            assert str(found.device) == name
            assert torch.equal(found, tensor(index, name))
        assert np.array_equal(history.get(0, np.empty(64 * KIB, np.uint8), drop=True), noise(0))
        assert_holds_nothing(history)


def test_views_small_and_large_tensors_and_arrays_mix(folder, device):
    name, methods = device
    grid = torch.randn(300, 500, device=name)
    given = [grid, grid.T, grid[3, :5], smooth(3), grid[:0], {"u": grid[::2]}, grid.bfloat16()]
    with history_with(**methods)(folder, cache="256K", device_cache="64K") as history:
        for index, value in enumerate(given):
            history.put(index, value)
        out = torch.zeros(300, 500, device=name).T
        assert torch.equal(history.get(1, out), grid.T)
    with history_with(**methods)(folder, cache="256K") as history:
        history.hint(history)
        assert all(torch.equal(history.get(i), given[i]) for i in (0, 1, 2, 4, 6))
        assert torch.equal(history.get(5)["u"], grid[::2])


def test_the_cache_is_registered_only_once_all_of_it_is_touched(folder, device):
    name, methods = device
    may_touch = threading.Event()

    def touch_later(host, is_closed):
        may_touch.wait()
        host.touch_all(is_closed)

    with history_with(**methods | {"touch": touch_later})(folder, cache="8M") as history:
        store = history._engine.store
        history.put(0, tensor(0, name))
        history.flush()
        assert store.device._unregister is None
        may_touch.set()
        wait_for(lambda: store.host.touched_bytes == store.host.size_bytes, "every page")
        history.put(1, tensor(1, name))
        history.flush()
        assert store.device._unregister
    assert not getattr(store.device._driver, "registered", None)


@needs_gpu
def test_a_put_is_ordered_with_the_work_around_it(folder):
    field, slow = torch.zeros(1 << 20, device="cuda"), torch.randn(4096, 4096, device="cuda")
    with moorage.History(folder, cache="16M", device_cache="8M") as history:
        for index in range(40):
            slow @ slow
            history.put(index, field.add_(1))
        history.hint(reversed(history))
        assert all((history.get(index) == index + 1).all() for index in reversed(history))
