"""What can be saved comes back bit for bit; what cannot, or does not fit, is named."""

import itertools
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import moorage
from moorage import CheckpointError
from tests.checkpoint.states import bits, restore, save

views = st.sampled_from([lambda a: a, np.transpose, lambda a: a[::-2] if a.ndim else a])
ndarrays = st.builds(
    lambda array, view: view(array),
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=4),
    ),
    views,
)
plain = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters())
    | st.binary()
    | st.complex_numbers()
    | arrays.scalar_dtypes().flatmap(arrays.from_dtype)
)
keys = st.text(st.characters(), max_size=3) | st.integers() | st.tuples(st.integers(), st.binary())
states = st.dictionaries(
    keys,
    st.recursive(
        plain | ndarrays,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
        max_leaves=6,
    ),
    max_size=4,
)


def blank(value):
    if isinstance(value, np.ndarray):
        return np.zeros(value.shape, value.dtype, order="F")
    if isinstance(value, dict):
        return {key: blank(item) for key, item in value.items()}
    return type(value)(map(blank, value)) if type(value) in (list, tuple) else None


def test_any_nested_state_comes_back_bit_for_bit(folder):
    steps = itertools.count(1)

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(states)
    def round_trip(state):
        step = ckpt.save(next(steps), state).step
        target = blank(state)
        assert ckpt.restore(target) == step
        assert bits(target) == bits(state)
        assert bits(moorage.load(folder)) == bits(state)

    with moorage.Checkpointer(folder, pool="64K") as ckpt:
        round_trip()


def test_awkward_values_come_back_bit_for_bit(folder):
    padded = np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", [("d", ">i2")])], align=True)
    state = {
        "huge": -(10**5000),
        "floats": [float("nan"), float("-inf"), -0.0, 5e-324, 1.0],
        "text": "lone \udc80 surrogate",
        "provider": {"provider": "ndarray", "array": "x"},
        "__metadata__": np.arange(3),
        "a/b": np.arange(2),
        "a": {"b": np.arange(4), 1: np.ones(1), "1": np.zeros(1)},
        "padded": np.ones(3, padded),
        "long": np.arange(3, dtype=np.longdouble) / 3,
        "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
        "containers": [{1, 2}, frozenset("a"), deque([1], 4), OrderedDict(z=1), Counter("aab")],
        "others": [bytearray(b"\0"), b"", Path("/a"), np.float32(0.1), np.str_("é"), ()],
    }
    save(folder, 1, state)
    loaded = moorage.load(folder)
    assert bits(loaded) == bits(state)
    assert loaded["containers"][2].maxlen == 4


def test_restore_fills_the_objects_that_the_job_already_holds(folder):
    Pair = namedtuple("Pair", "field count")
    saved = {"pair": Pair(np.ones(2), 7), "losses": [1.0, 2.0], "seen": {"a": [1]}, "best": None}
    save(folder, 3, saved | {"best": np.ones(1), "recent": deque([1, 2], 2)})
    grid, losses, seen, recent = np.zeros(4), [], defaultdict(list, stale=1), deque(maxlen=2)
    state = {"pair": Pair(grid[::2], 0), "losses": losses, "seen": seen, "best": None}
    state["recent"] = recent
    assert restore(folder, state) == 3
    assert grid.tolist() == [1, 0, 1, 0]
    assert state["pair"].count == 7
    assert (losses, seen, list(recent)) == ([1.0, 2.0], {"a": [1]}, [1, 2])
    assert state["best"].tolist() == [1]


def test_dict_whose_keys_are_attributes_is_a_dict(folder):
    class Config(dict):
        __getattr__ = dict.__getitem__

    save(folder, 1, {"config": Config(rate=0.1)})
    config = Config()
    restore(folder, {"config": config})
    assert config.rate == 0.1


def test_first_run_restores_nothing_and_gives_step_zero(folder):
    state = {"x": 5}
    assert restore(folder / "not" / "yet", state) == 0
    assert state == {"x": 5}


def test_state_may_change_as_soon_as_save_returns(folder):
    state = {"x": np.ones(1 << 20), "log": [1]}
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, state)
        state["x"][:] = 2
        state["log"].append(2)
    assert bits(moorage.load(folder)) == bits({"x": np.ones(1 << 20), "log": [1]})


def test_random_generators_go_on_where_they_were(folder):
    state = {
        "python": random.Random(1),
        "module": random,
        "numpy": np.random.default_rng(1),
        "bits": np.random.Philox(1),
        "legacy": np.random.RandomState(1),
        "global": np.random,
    }

    def draw():
        return [g.random_raw() if name == "bits" else g.random() for name, g in state.items()]

    save(folder, 1, state)
    expected = draw()
    assert draw() != expected
    restore(folder, state)
    assert draw() == expected


def cyclic():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (object(), "give it state_dict()"),
        (np.array([{}]), "dtype object"),
        (np.ma.masked_array([1], [True]), "mask"),
        (cyclic(), "contains itself"),
    ],
)
def test_unsupported_value_is_named_and_later_saves_work(folder, value, fault):
    with moorage.Checkpointer(folder) as ckpt:
        with pytest.raises(CheckpointError, match=rf"state\['a'\]\[1\].*{re.escape(fault)}"):
            ckpt.save(1, {"a": [0, value]})
        ckpt.save(2, {"a": 1})
    assert moorage.load(folder) == {"a": 1}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"b": {"x": np.zeros(4)}}, "state['b']['x']: its shape is (4,), but (3,) was saved"),
        ({"b": {"x": np.zeros(3, "f4")}}, "state['b']['x']: its dtype is F32, but F64 was saved"),
        ({"b": {"y": np.zeros(3)}}, "state['b']['y']: the checkpoint has no such key"),
        ({"b": {"x": np.broadcast_to(0.0, 3)}}, "state['b']['x']: it is read-only"),
        ({"b": np.zeros(3)}, "state['b']: it is a ndarray, but a dict was saved"),
        ({"new": 0}, "state['new']: the checkpoint has no such key"),
        ({"rng": None}, "state['rng']: an object was saved here"),
    ],
)
def test_mismatch_is_named_and_nothing_is_changed(folder, change, fault):
    save(folder, 1, {"a": np.ones(2), "n": 1, "b": {"x": np.ones(3)}, "rng": random.Random()})
    state = {"a": np.zeros(2), "n": 0, "b": {"x": np.zeros(3)}, "rng": random.Random()} | change
    with pytest.raises(CheckpointError, match=re.escape(fault)):
        restore(folder, state)
    assert state["n"] == 0
    assert not state["a"].any()


@pytest.mark.parametrize("make", [lambda n: np.full(2, n), lambda n: [n], random.Random])
def test_one_object_in_two_places_cannot_take_two_values(folder, make):
    save(folder, 1, {"new": make(1), "old": make(2)})
    with pytest.raises(CheckpointError, match=r"state\['old'\].*same object as state\['new'\]"):
        restore(folder, dict.fromkeys(["new", "old"], make(0)))
    save(folder, 2, {"new": make(1), "old": make(1)})
    assert restore(folder, dict.fromkeys(["new", "old"], make(0))) == 2
