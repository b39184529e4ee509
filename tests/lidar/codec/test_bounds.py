import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.errors import BadInputError
from moorage.lidar import codec
from moorage.lidar.codec import header, octree
from moorage.lidar.codec.lattice import COVERING_RADIUS
from tests.lidar.codec.clouds import MAX, RMSE, UTM, moved, revisit, round_trip
from tests.lidar.scenes import generate

both_kinds = pytest.mark.parametrize("tolerance", [MAX, RMSE], ids=["max", "rmse"])
TRANSPOSED = generate.matrix((3, 1, 0), (0, 0, 1)).T
SHAPES = {
    "blob": lambda points: points,
    "flat": lambda points: points * [1, 1, 0],
    "line": lambda points: points[:, :1] * [1, 2, -0.5],
    "same": lambda points: points * 0 + points[0],
    "twice": lambda points: np.vstack([points, points]),
    "grid": lambda points: np.rint(points * 4) / 4,
    "outlier": lambda points: np.vstack([points, [-3e7, 2e5, 9e8]]),
}


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1 << 30)))
    tolerance = codec.Tolerance(draw(st.sampled_from(["max", "rmse"])), 10 ** rng.uniform(-3, 1))
    points = rng.normal(size=(draw(st.sampled_from([1, 2, 7, 60, 400])), 3))
    points *= tolerance.metres * 10 ** rng.uniform(-1, 2.5)
    points = SHAPES[draw(st.sampled_from(sorted(SHAPES)))](points) + UTM * draw(st.booleans())
    references = []
    for kind in draw(st.lists(st.sampled_from(["same", "moved", "other", "empty"]), max_size=2)):
        pose = generate.matrix(rng.normal(0, 5, 3), (0, 0, rng.normal(0, 0.2) * (kind == "moved")))
        cloud = {
            "same": points,
            "moved": moved(points, pose),
            "other": rng.normal(0, 3, (50, 3)),
            "empty": points[:0],
        }[kind]
        references.append(codec.Reference(cloud, pose if draw(st.booleans()) else None))
    return points, tolerance, references


@settings(max_examples=60)
@given(cases())
def test_bound_holds_for_any_cloud_tolerance_and_references(case):
    round_trip(*case)


@pytest.mark.thorough
@settings(max_examples=1000)
@given(cases())
def test_bound_holds_in_many_more_cases(case):
    round_trip(*case)


@both_kinds
@pytest.mark.parametrize("shape", SHAPES)
def test_bound_holds_for_each_shape_in_map_coordinates(shape, tolerance):
    round_trip(SHAPES[shape](np.random.default_rng(0).normal(size=(500, 3))) + UTM, tolerance)


def test_bound_holds_at_the_points_farthest_from_the_lattice():
    corners = np.random.default_rng(0).integers(-40, 40, (3000, 3)) + np.array([0.5, 0.25, 0])
    step_m = header.read(codec.encode(corners, MAX).data)[0].step_m
    assert round_trip(corners * step_m, MAX).max_error_m == pytest.approx(step_m * COVERING_RADIUS)


@both_kinds
def test_empty_scan_comes_back_empty(tolerance):
    packed = round_trip(np.zeros((0, 3)), tolerance, [codec.Reference(np.ones((5, 3)))])
    assert (packed.used, packed.poses, packed.decoded.shape) == ((), (None,), (0, 3))


def test_rmse_is_spent_and_not_wasted():
    scan = revisit()[0]
    packed = round_trip(scan, RMSE)
    assert packed.rmse_m > 0.96 * RMSE.metres
    assert len(packed.data) < 0.7 * len(codec.encode(scan, MAX).data)


@both_kinds
def test_bytes_do_not_depend_on_the_size_of_a_batch(tolerance, monkeypatch):
    scan = revisit()[0][:4000]
    whole = codec.encode(scan, tolerance).data
    monkeypatch.setattr(octree, "_BATCH", 100)
    assert round_trip(scan, tolerance).data == whole


def test_any_layout_and_type_of_array_is_taken():
    points = np.random.default_rng(0).integers(0, 9, (200, 4))[:, :3]
    frozen = np.asfortranarray(points, ">f4")
    frozen.flags.writeable = False
    assert len({codec.encode(each, MAX).data for each in (points, frozen, points.tolist())}) == 1


@both_kinds
def test_a_tolerance_of_any_type_gives_the_same_bytes(tolerance):
    points = np.random.default_rng(0).normal(size=(300, 3)) + UTM
    kinds = (codec.Tolerance(tolerance.kind, kind(1)) for kind in (float, int, np.float16))
    assert len({round_trip(points, each).data for each in kinds}) == 1


@pytest.mark.parametrize(
    ("points", "tolerance", "references", "message"),
    [
        ([[0, 0, 0], [1, np.nan, 0]], MAX, [], r"scan has points that are not finite \(1, .* 1\)"),
        ([[0, 0, 0]], MAX, [codec.Reference([[np.inf, 0, 0]])], "reference has .* not finite"),
        ([[0, 0, -3e38]], MAX, [], r"a coordinate of 3e\+38 m"),
        ([[0, 0, 0, 0]], MAX, [], r"shape \(1, 4\)"),
        ([[0, 0, 0]], codec.Tolerance("max", 0), [], "from 0.0005 to 100 m"),
        ([[0, 0, 0]], codec.Tolerance("rmse", np.nan), [], "from 0.0005 to 100 m"),
        ([[0, 0, 0]], MAX, [codec.Reference([[0, 0, 0]])] * 3, "at most 2"),
        ([[0, 0, 0]], MAX, [codec.Reference([[0, 0, 0]], np.eye(3))], "not a 4x4"),
        ([[0, 0, 0]], MAX, [codec.Reference([[0, 0, 0]], 2 * np.eye(4))], "scales or mirrors"),
        ([[0, 0, 0]], MAX, [codec.Reference([[0, 0, 0]], TRANSPOSED)], "may be transposed"),
    ],
)
def test_bad_input_is_refused_with_its_cause(points, tolerance, references, message):
    with pytest.raises(BadInputError, match=message):
        codec.encode(points, tolerance, references)


def test_distances_are_those_of_the_definition():
    found = codec.distances([[0, 0, 0], [0, 0, 4]], [[0, 0, 1]])
    assert (found.max_error_m, found.rmse_m) == pytest.approx((3, (5**0.5 + 1) / 2))
    assert codec.distances([[0, 0, 0]], []).rmse_m == np.inf


@pytest.mark.thorough
@both_kinds
def test_two_million_points_are_packed(tolerance):
    scan = revisit()[0]
    copies = [scan + UTM + [3.1 * n, 17 * (n % 9), 0] for n in range(2_000_000 // len(scan) + 1)]
    round_trip(np.vstack(copies), tolerance)
