import numpy as np
import pytest

from moorage.errors import BadInputError
from moorage.lidar import codec
from tests.lidar.codec.clouds import MAX, RMSE, UTM, moved, revisit, round_trip
from tests.lidar.scenes import generate

both_kinds = pytest.mark.parametrize("tolerance", [MAX, RMSE], ids=["max", "rmse"])


def off_m(found, true):
    scan = revisit()[0]
    return np.linalg.norm(moved(scan, found) - moved(scan, true), axis=1).mean()


@both_kinds
def test_a_reference_makes_the_scan_smaller(tolerance):
    scan, reference, pose = revisit()
    packed = round_trip(scan, tolerance, [codec.Reference(reference, pose)])
    assert packed.used == (0,)
    assert len(packed.data) < 0.95 * len(codec.encode(scan, tolerance).data)


@pytest.mark.parametrize(
    "error",
    [None, ((1, -0.8, 0.3), (0.01, 0, 0.06)), ((9, 5, 1), (0, 0, 1.5)), ((4000, 0, 0), (0, 0, 0))],
    ids=["none", "poor", "wrong", "elsewhere"],
)
@pytest.mark.parametrize("origin", [np.zeros(3), UTM], ids=["local", "utm"])
def test_pose_is_found_from_a_poor_guess_or_none(error, origin):
    scan, reference, pose = revisit()
    pose = generate.matrix(origin, (0, 0, 0)) @ pose
    guess = error and pose @ generate.matrix(*error)
    packed = codec.encode(scan, MAX, [codec.Reference(reference + origin, guess)])
    assert packed.used == (0,)
    assert off_m(packed.poses[0], pose) < 0.06


@both_kinds
def test_scan_and_reference_may_both_be_in_map_coordinates(tolerance):
    scan, reference, pose = revisit()
    references = [codec.Reference(reference + UTM)]
    assert round_trip(moved(scan, pose) + UTM, tolerance, references).used == (0,)


@both_kinds
def test_a_useless_reference_costs_nothing(tolerance):
    scan = revisit()[0]
    noise = np.random.default_rng(0).uniform((-30, -30, -3), (30, 30, 3), (20_000, 3))
    packed = round_trip(scan, tolerance, [codec.Reference(noise, np.eye(4))])
    assert (packed.used, packed.poses) == ((), (None,))
    assert packed.data == codec.encode(scan, tolerance).data


@pytest.mark.parametrize("seed", [18, 19, 22])
def test_a_reference_that_leads_the_search_to_a_worse_step_is_not_used(seed):
    # A regular grid beats against the lattice, so a slightly different step changes the size much.
    rng = np.random.default_rng(seed)
    floor = np.mgrid[:30, :30, :1].reshape(3, -1).T * rng.uniform(0.1, 0.9)
    room = np.vstack([floor, floor[:, ::-1], floor[:, [0, 2, 1]]])
    packed = round_trip(room, RMSE, [codec.Reference(rng.normal(room, 0.05), np.eye(4))])
    assert packed.data == codec.encode(room, RMSE).data


@both_kinds
def test_of_two_references_only_one_that_pays_is_kept(tolerance):
    scan, reference, pose = revisit()
    references = [codec.Reference(scan[::3000], np.eye(4)), codec.Reference(reference, pose)]
    packed = round_trip(scan, tolerance, references)
    assert packed.used == (1,)
    assert codec.describe(packed.data).references == (codec.fingerprint(reference),)


def test_two_references_are_found_in_any_order_and_with_their_points_in_any():
    scan, reference, pose = revisit()
    halves = [reference[side * reference[:, 1] > 0] for side in (-1, 1)]
    packed = round_trip(scan, RMSE, [codec.Reference(half, pose) for half in halves])
    assert packed.used == (0, 1)
    shuffled = [np.random.default_rng(0).permutation(half) for half in halves]
    assert np.array_equal(codec.decode(packed.data, [scan, *shuffled[::-1]]), packed.decoded)


def test_errors_do_not_build_up_along_references():
    rng, before = np.random.default_rng(0), []
    for _ in range(6):
        packed = round_trip(rng.normal(revisit()[0][:6000], 0.02), RMSE, before)
        assert len(packed.used) == len(before)
        before = [codec.Reference(packed.decoded, np.eye(4))]


def test_a_wrong_or_missing_reference_is_refused():
    scan, reference, pose = revisit()
    data = codec.encode(scan, MAX, [codec.Reference(reference, pose)]).data
    with pytest.raises(BadInputError, match="none was given"):
        codec.decode(data)
    nudged = reference.copy()
    nudged[7, 1] = np.nextafter(nudged[7, 1], 0)
    for wrong in (nudged, reference[1:], reference[:, ::-1], reference[:0]):
        with pytest.raises(BadInputError, match=f"another .* {codec.fingerprint(reference)}"):
            codec.decode(data, [wrong])


def test_fingerprint_is_of_the_values():
    single = np.array([[0.1, 0.0, 3], [4, 5, 6]], np.float32)
    double = single.astype(np.float64)[::-1]
    double[1, 1] = -0.0
    assert codec.fingerprint(single) == codec.fingerprint(double)
    assert codec.fingerprint(single) != codec.fingerprint(single[[0, 1, 1]])
