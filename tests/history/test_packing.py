"""Compression: what is packed, and that every snapshot stays readable by itself."""

import random

import numpy as np
import pytest

import moorage
from moorage.history import codec
from tests.history.cases import KIB, MIB, disk_bytes, history_with, noise, same, smooth, stalled
from tests.support import wait_for

ALWAYS = history_with(choose=lambda load, model: "compress")


def test_behind_a_slow_link_the_cache_holds_more_than_its_size(folder):
    with moorage.History(folder, cache="4M") as history:
        with stalled(history):
            for index in range(40):
                history.put(index, smooth(index, 256 * KIB))
            assert same(history.get(0), smooth(0, 256 * KIB))
        history.flush()
        assert disk_bytes(folder) < 4 * MIB


@pytest.mark.parametrize(("make", "options"), [(noise, {}), (smooth, {"compress": False})])
def test_what_is_incompressible_or_is_not_to_be_packed_goes_raw(folder, monkeypatch, make, options):
    packed = []
    monkeypatch.setattr(codec, "pack", lambda *arguments: packed.append(arguments) or b"")
    with moorage.History(folder, cache="4M", **options) as history:
        for index in range(40):
            history.put(index, make(index, 256 * KIB))
    assert disk_bytes(folder) == 40 * 256 * KIB
    assert not packed


def test_small_snapshots_are_packed_together_and_each_is_read_alone(folder):
    with ALWAYS(folder, cache="4M") as history:
        for index in range(500):
            history.put(index, smooth(index, 4 * KIB))
    # One at a time, each would take a block.
    assert disk_bytes(folder) < 500 * KIB
    with moorage.History(folder, cache="64K") as history:
        for index in random.Random(0).sample(range(500), 60):
            assert same(history.get(index), smooth(index, 4 * KIB))


def test_a_batch_that_is_not_full_is_flushed_with_no_further_call(folder):
    with moorage.History(folder) as history:
        history.put(7, smooth(7, KIB))
        wait_for(lambda: history.last_durable == 7, "the batch")


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_the_codec_is_lossless_whatever_the_pieces(width):
    data = np.concatenate([noise(0, 8 * KIB), smooth(0).view(np.uint8)])
    views = [data[: 4 * KIB].data, data[4 * KIB :].data]
    for level in codec.QUICK, codec.THOROUGH:
        (packed,) = map(memoryview, codec.pack(views, width, level, [data.size]))
        parts = [(data.size, len(packed))]
        assert same(codec.unpack([packed[:99], packed[99:]], width, parts), data)
    with pytest.raises(ValueError, match="another size"):
        codec.unpack([packed], width, [(data.size - 16, len(packed))])
