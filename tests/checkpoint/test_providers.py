"""The protocol between kinds of state and the data mover, for built-in types and users' own."""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import math
import os
import uuid

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import moorage
from moorage import CheckpointError
from moorage.checkpoint import providers
from moorage.errors import BadInputError
from tests.checkpoint.jobs import checkpoints, flip_byte
from tests.checkpoint.states import bits, restore, save


@pytest.fixture(autouse=True)
def no_provider_outlives_its_test(monkeypatch):
    monkeypatch.setattr(providers, "_registered", {})


VIEWS = [
    lambda a: a,
    lambda a: a.swapaxes(0, 2),
    lambda a: a[1:, ::2],
    lambda a: a[:, 1, 2:3],
    lambda a: a[1, 2, 3, ...],
    lambda a: a.conj(),
    lambda a: a.conj().imag,
    lambda a: a.conj().swapaxes(0, 1),
]


@given(st.sampled_from(VIEWS), st.booleans(), st.lists(st.floats(0, 1), max_size=4))
def test_any_view_is_read_and_written_in_ranges_that_cut_through_elements(view, is_torch, cuts):
    values = (np.arange(60) * (1 + 2j) + 1j).reshape(3, 4, 5).astype("c8")
    make = torch.from_numpy if is_torch else np.asarray
    given, target = view(make(values)), view(make(memory := np.zeros_like(values)))
    source, sink = providers.block_for(given), providers.block_for(target)
    expected = bits(given)[-1]
    edges = sorted({0, len(expected), *(int(cut * len(expected)) for cut in cuts)})
    for start, end in itertools.pairwise(edges):
        source.read(start, room := memoryview(bytearray(end - start)))
        assert bytes(room) == expected[start:end]
        sink.write(start, room)
    assert bits(target) == bits(given)
    assert np.count_nonzero(memory) <= math.prod(target.shape)


def test_views_larger_than_the_pool_are_filled_in_place(folder):
    def views(values):
        return {
            "conjugate": values[0].conj(),
            "transposed": values[1].T,
            "channels last": values[2].view(4, 75, 10, 10).permute(0, 3, 1, 2),
            "numpy": values[3].numpy()[::-1],
        }

    values = torch.randn(4, 300, 100, dtype=torch.complex64)
    save(folder, 1, views(values), pool="64K")
    restore(folder, views(fresh := torch.zeros_like(values)))
    assert torch.equal(fresh, values)


def test_views_of_one_memory_are_aliases_only_if_they_show_the_same_values(folder):
    square = torch.randn(3, 3, dtype=torch.complex64)
    state = {"a": square, "same": square[:], "transposed": square.T, "conjugate": square.conj()}
    save(folder, 1, state | {"row": square[0]})
    loaded = moorage.load(folder)
    assert bits(loaded) == bits(state | {"row": square[0]})
    assert [name for name in loaded if loaded[name] is loaded["a"]] == ["a", "same"]
    untied = {name: torch.zeros_like(square) for name in ("a", "same")}
    restore(folder, untied)
    assert bits(untied["a"]) == bits(untied["same"]) == bits(square)


def test_autograd_notices_that_restore_wrote_to_a_tensor(folder):
    save(folder, 1, {"w": torch.ones(3)})
    loss = (weight := torch.zeros(3, requires_grad=True)).square().sum()
    restore(folder, {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensor_made_in_inference_mode_is_filled(folder):
    save(folder, 1, {"cache": torch.ones(3)})
    with torch.inference_mode():
        cache = torch.zeros(3)
    restore(folder, {"cache": cache})
    assert cache.all()


def test_torch_generator_goes_on_where_it_was(folder):
    save(folder, 1, {"rng": (rng := torch.Generator().manual_seed(1))})
    restore(folder, {"rng": (other := torch.Generator().manual_seed(2))})
    assert torch.equal(torch.rand(5, generator=other), torch.rand(5, generator=rng))


def test_pythons_common_types_come_back_as_themselves(folder):
    Phase = enum.Enum("Phase", "WARM TRAIN")

    @dataclasses.dataclass
    class Progress:
        phase: Phase
        sums: np.ndarray

    values = [
        *(range(1, 9, 2), slice(None, 3), argparse.Namespace(rate=0.1), uuid.UUID(int=5)),
        *(datetime.datetime(2030, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2030, 1, 2)),
        *(datetime.timedelta(1, 2, 3), decimal.Decimal("0.10"), fractions.Fraction(1, 3)),
        *(np.dtype(">i2"), torch.bfloat16, torch.device("cpu")),
    ]
    save(folder, 1, {"values": values, "progress": Progress(Phase.TRAIN, np.ones(2))})
    progress = Progress(Phase.WARM, sums := np.zeros(2))
    restore(folder, state := {"progress": progress})
    assert bits(state["values"]) == bits(moorage.load(folder)["values"]) == bits(values)
    assert (progress.phase, sums.tolist()) == (Phase.TRAIN, [1, 1])


def test_dtensor_is_saved_as_its_values_and_refused_if_it_has_none(folder, monkeypatch):
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, values = init_device_mesh("cpu", (1,)), torch.randn(3, 2)
        spread = DTensor.from_local(values, mesh, [Shard(1)])
        save(folder, 1, {"held": spread, "lacking": spread * 2})
        restore(folder, state := {"held": (held := torch.zeros_like(spread))})
        assert torch.equal(held.to_local(), values)
        assert state["lacking"].placements == spread.placements
        assert torch.equal(state["lacking"].full_tensor(), values * 2)
        assert bits(moorage.load(folder)["held"]) == bits(values)
        with pytest.raises(CheckpointError, match=r"state\['sum'\]: .* Partial"):
            save(folder, 2, {"sum": DTensor.from_local(values, mesh, [Partial()])})
    finally:
        dist.destroy_process_group()


class Table:
    def __init__(self, rows, title):
        self.rows, self.title = rows, title


class TableProvider:
    name = "tests.Table"

    def owns(self, value):
        return isinstance(value, Table)

    def get(self, value):
        return {"rows": value.rows, "title": value.title}

    def put(self, target, state):
        target = target or Table(None, None)
        vars(target).update(state)
        return target


def test_users_own_type_needs_only_a_provider(folder, monkeypatch):
    state = {"held": Table(np.arange(3), "a"), "more": [Table(torch.ones(2), "b")]}
    with pytest.raises(CheckpointError, match=r"state\['held'\]: a Table .* moorage.register"):
        save(folder, 1, state)
    moorage.register(TableProvider())
    save(folder, 1, state)
    restore(folder, fresh := {"held": (held := Table(np.zeros(1), ""))})
    assert fresh["held"] is held
    assert bits(vars(held)) == bits(vars(state["held"]))
    assert bits(vars(fresh["more"][0])) == bits(vars(state["more"][0]))
    assert moorage.load(folder)["held"].title == "a"

    monkeypatch.setattr(providers, "_registered", {})
    assert bits(moorage.load(folder)["held"]) == bits(vars(held))
    with pytest.raises(CheckpointError, match=r"provider 'tests\.Table'; call moorage\.register"):
        restore(folder, {})


@pytest.mark.parametrize(
    ("provider", "fault"),
    [
        (TableProvider, "pass an instance"),
        (argparse.Namespace(name="x"), "owns, get and put"),
        (type("Taken", (TableProvider,), {"name": "tensor"})(), "that name is Moorage's"),
    ],
)
def test_bad_provider_is_refused(provider, fault):
    with pytest.raises(BadInputError, match=fault):
        moorage.register(provider)


class OnDisk(moorage.Block):
    """An array that is never in memory."""

    def __init__(self, file, count):
        super().__init__([count], "i8")
        self.fd, self.ranges = file.fileno(), []

    def read(self, start, room):
        self.ranges.append((start, len(room)))
        os.preadv(self.fd, [room], start)

    def write(self, start, data):
        self.ranges.append((start, len(data)))
        os.pwrite(self.fd, data, start)


def test_users_block_is_streamed_in_order_and_gets_no_byte_of_a_damaged_checkpoint(
    folder, tmp_path
):
    values = np.arange(100_000)
    with open(tmp_path / "a", "w+b", 0) as one, open(tmp_path / "b", "w+b", 0) as other:
        source, sink = OnDisk(one, values.size), OnDisk(other, values.size)
        one.write(values)
        save(folder, 1, {"x": source}, pool="64K")
        assert bits(moorage.load(folder)) == bits({"x": values})
        flip_byte(shard := checkpoints(folder)[0] / "rank-00000.safetensors", -1)
        with pytest.raises(CheckpointError, match="checksum"):
            restore(folder, {"x": sink})
        assert not sink.ranges
        flip_byte(shard, -1)
        restore(folder, {"x": sink})
    assert (tmp_path / "b").read_bytes() == values.tobytes()
    assert sink.ranges == sorted(sink.ranges)
    assert max(size for _, size in source.ranges + sink.ranges) <= 64 << 10


def test_error_in_a_users_block_says_where_it_is(folder):
    with pytest.raises(CheckpointError, match="has no read"):
        save(folder, 1, {"x": moorage.Block([2], "i8")})
    save(folder, 2, {"x": np.arange(2)})
    with pytest.raises(CheckpointError, match=r"state\['x'\]: NotImplementedError: .* no write"):
        restore(folder, {"x": moorage.Block([2], "i8")})


def test_put_that_fills_its_target_need_not_return_it(folder):
    class Forgetful(TableProvider):
        def put(self, target, state):
            super().put(target, state)

    moorage.register(Forgetful())
    save(folder, 1, {"held": Table(np.ones(1), "")})
    restore(folder, state := {"held": (held := Table(np.zeros(1), ""))})
    assert state["held"] is held
