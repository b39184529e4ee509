"""What a user of History sees."""

import collections
import gc
import itertools
import os
import random
import threading

import numpy as np
import psutil
import pytest
import torch

import moorage
from moorage.errors import BadInputError
from tests.checkpoint.jobs import flushers_of
from tests.history.cases import KIB, MIB, assert_holds_nothing, noise, same, segments, smooth
from tests.support import wait_for

ARRAYS = [
    np.arange(12.0).reshape(3, 4),
    np.asfortranarray(np.arange(30_000, dtype=np.int16).reshape(100, 300)),
    np.arange(200_000.0)[::-3],
    np.array(5, np.int8),
    np.empty((0, 3), np.float32),
    np.array([1 + 2j, np.nan], np.complex128),
    np.arange(7, dtype=">i4"),
    np.array(["a", "bcd"]),
    np.array(["2020-01-01"], "datetime64[s]"),
    np.ones(3, [(f"field{n}", "f4") for n in range(900)]),
    np.broadcast_to(np.float16(2), (5, 7)),
]


def test_arrays_of_any_kind_come_back_the_same_also_after_reopening(folder):
    with moorage.History(folder, cache="256K") as history:
        for index, array in enumerate(ARRAYS):
            history.put(index, array)
        assert all(same(history.get(index), array) for index, array in enumerate(ARRAYS))
    with moorage.History(folder, cache="64K") as history:
        assert list(history) == list(range(len(ARRAYS)))
        assert all(same(history.get(index), array) for index, array in enumerate(ARRAYS))


def test_tensors_and_nested_values_come_back(folder):
    weight = torch.randn(40, 50, dtype=torch.bfloat16, requires_grad=True)
    nested = {"u": (smooth(1), weight.T), "t": 0.5, "raw": b"\0x", 3: {np.float32(2), "é"}}
    with moorage.History(folder, cache="64K") as history:
        history.put(0, weight)
        history.put(1, nested)
        history.put(2, None)
    with moorage.History(folder, readonly=True) as history:
        assert torch.equal(history.get(0), weight)
        found = history.get(1)
        assert history.get(2) is None
    field, tensor = found.pop("u")
    assert same(field, smooth(1))
    assert torch.equal(tensor, weight.T)
    assert found == {"t": 0.5, "raw": b"\0x", 3: {2.0, "é"}}


def test_neither_side_sees_the_others_later_changes(folder):
    with moorage.History(folder) as history:
        history.put(0, field := smooth(0))
        field[:] = -1
        history.get(0)[:] = -2
        assert same(history.get(0), smooth(0))


def test_out_is_filled_in_place_and_must_match(folder):
    with moorage.History(folder, cache="64K") as history:
        history.put(0, field := smooth(0).reshape(128, 128))
        history.put(1, [field])
        for out in np.zeros((128, 256), np.float32)[:, ::2], torch.zeros(128, 128):
            assert history.get(0, out) is out
            assert np.array_equal(out, field)
        with pytest.raises(BadInputError, match=r"F64 of \(3,\), but the snapshot is F32"):
            history.get(0, np.zeros(3), drop=True)
        with pytest.raises(BadInputError, match="cannot be written"):
            history.get(0, np.broadcast_to(field, field.shape))
        with pytest.raises(BadInputError, match="one array"):
            history.get(1, field)
        assert 0 in history


def test_a_snapshot_many_times_the_cache_streams_through_it(folder):
    with moorage.History(folder, cache="256K") as history:
        history.put(0, noise(0, 3 * MIB))
        history.put(1, smooth(1, 3 * MIB))
        history.hint([1, 0, 1])
        assert same(history.get(1), smooth(1, 3 * MIB))
        assert same(history.get(0), noise(0, 3 * MIB))
        assert same(history.get(1), smooth(1, 3 * MIB))


@pytest.mark.parametrize("seed", range(4))
def test_any_calls_with_any_hints_act_as_on_a_dict(folder, tmp_path, seed):
    draw, model = random.Random(seed), {}
    levels = [[], [(tmp_path / "a", "256K")], [(tmp_path / "a", "128K"), tmp_path / "b"]][seed % 3]
    for _ in range(2):
        with moorage.History(folder, draw.choice(["128K", "4M"]), levels=levels) as history:
            assert list(history) == sorted(model)
            coming = collections.deque()
            for _ in range(500):
                key, call = draw.randrange(60), draw.random()
                if call < 0.4:
                    size_bytes = 4 * int(2 ** draw.uniform(0, 16))
                    model[key] = draw.choice([noise, smooth])(draw.randrange(999), size_bytes)
                    history.put(key, model[key])
                elif call < 0.45:
                    history.hint(coming := collections.deque(draw.choices(range(-5, 70), k=40)))
                elif call < 0.46:
                    history.flush()
                elif (key := coming.popleft() if coming and call < 0.9 else key) in model:
                    drop = draw.random() < 0.2
                    assert same(
                        history.get(key, drop=drop), (model.pop if drop else model.get)(key)
                    )
    with moorage.History(folder, "128K", levels=levels) as history:
        history.hint(reversed(history))
        assert all(same(history.get(key, drop=True), model.pop(key)) for key in reversed(history))
        assert not model
        assert_holds_nothing(history)
    assert not segments(folder)
    assert not list(tmp_path.glob("[ab]/*"))


def test_threads_may_share_a_history(folder):
    wrong = []

    def member(first):
        for index in range(first, first + 40):
            history.put(index, noise(index, 20 * KIB))
        wrong.extend(
            i for i in range(first, first + 40) if not same(history.get(i), noise(i, 20 * KIB))
        )

    with moorage.History(folder, cache="256K") as history:
        threads = [threading.Thread(target=member, args=(100 * n,)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(history) == 120
    assert not wrong


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cache": "lots"}, "cache='lots': not a size"),
        ({"cache": 256}, "cache=256: not a size of at least 64K"),
        ({"cache": "900T"}, "this machine has"),
        ({"levels": "/local"}, "not a list of up to 6 folders"),
        ({"levels": [("/local", "big")]}, "levels='big': not a size"),
        ({"levels": ("/local", "1G")}, "not a list of up to 6 folders"),
        ({"levels": [7]}, "levels=7: not a folder"),
        ({"device_cache": -1}, "device_cache=-1"),
        ({"compress": "zstd"}, "write True or False"),
        ({"borrow": "best"}, '"flow", "greedy" or False'),
        ({"comm": 4}, "mpi4py communicator"),
        ({"directory": None}, "directory=None"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_made(folder, options, words):
    with pytest.raises(BadInputError, match=words):
        moorage.History(**{"directory": folder} | options)
    assert not folder.exists()


def test_bad_calls_are_named_and_cost_nothing(folder):
    class Failing(moorage.Block):
        def read(self, start, room):
            if start:
                raise KeyboardInterrupt

    with moorage.History(folder, cache="64K") as history:
        history.put(np.int64(1), smooth(1))
        for index in -1, 1.0, "a":
            with pytest.raises(BadInputError, match="is no snapshot's index"):
                history.put(index, smooth(0))
        with pytest.raises(BadInputError, match="not a sequence of indices"):
            history.hint(5)
        with pytest.raises(KeyError, match="has no snapshot 2: it was never put") as caught:
            history.get(2)
        assert isinstance(caught.value, moorage.CheckpointError)
        for value in object(), np.array([None]):
            with pytest.raises(moorage.CheckpointError, match="cannot put snapshot 1: "):
                history.put(1, value)
        with pytest.raises(KeyboardInterrupt):
            history.put(1, Failing([MIB], np.uint8))
        history.hint(itertools.islice(itertools.cycle([1, 2**70, -3]), 99))
        assert same(history.get(1), smooth(1))
        history.put(2, smooth(2))
    with pytest.raises(moorage.CheckpointError, match="is closed"):
        history.get(1)
    with moorage.History(folder) as history:
        assert [same(history.get(index), smooth(index)) for index in history] == [True, True]


def test_folders_that_cannot_be_used_are_named(folder, tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(moorage.CheckpointError, match=f"cannot use {file}: Not a directory"):
        moorage.History(file)
    with pytest.raises(moorage.CheckpointError, match=f"cannot use the level {file}"):
        moorage.History(folder, levels=[file])
    with pytest.raises(moorage.CheckpointError, match="holds no history"):
        moorage.History(folder, readonly=True)
    moorage.History(folder).close()


def test_a_second_writer_is_refused_and_readers_are_not(folder):
    with moorage.History(folder) as history:
        history.put(0, smooth(0))
        history.flush()
        with pytest.raises(moorage.CheckpointError, match=r"is writing to this folder.*readonly"):
            moorage.History(folder)
        with moorage.History(folder, readonly=True) as reader:
            assert same(reader.get(0), smooth(0))
            for call in (lambda: reader.put(1, smooth(1))), (lambda: reader.get(0, drop=True)):
                with pytest.raises(moorage.CheckpointError, match="readonly=True"):
                    call()


def test_nothing_is_left_of_closed_or_forgotten_histories(folder, tmp_path):
    def use(close):
        history = moorage.History(folder, "64M", levels=[tmp_path / "local"])
        history.put(len(history), noise(0))
        history.hint(history)
        history.get(0)
        return history.close() or history if close else None

    def held():
        maps = [m for m in psutil.Process().memory_maps(False) if "moorage-pool" in m.path]
        return len(os.listdir("/proc/self/fd")), threading.active_count(), len(maps), flushers_of()

    gc.collect()
    before = held()
    kept = [use(close) for close in (True, False, True)]
    wait_for(
        lambda: all(now <= was for now, was in zip(held(), before, strict=True)), "all to go", 10
    )
    assert len(kept[-1]) == 3
