from hypothesis import given
from hypothesis import strategies as st

from moorage.policies.staging import Bounds, Staged, make_room

IMAGES = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 2), st.booleans()), max_size=8)


def fits(kept, size, bounds):
    own = sum(each.size_bytes for each in kept if each.owner == 0)
    total = sum(each.size_bytes for each in kept)
    return own + size <= bounds.user_bytes and total + size <= bounds.node_bytes


@given(IMAGES, st.integers(1, 9), st.builds(Bounds, st.integers(0, 40), st.integers(0, 20)))
def test_room_is_made_whenever_it_can_be_and_never_from_an_image_in_use(images, size, bounds):
    staged = [Staged(str(n), bytes_, uid, n, busy) for n, (bytes_, uid, busy) in enumerate(images)]
    evicted = make_room(staged, 0, size, bounds)

    assert (evicted is not None) == fits([each for each in staged if each.in_use], size, bounds)
    if evicted is not None:
        assert not any(each.in_use for each in evicted)
        assert fits([each for each in staged if each not in evicted], size, bounds)
        assert bool(evicted) != fits(staged, size, bounds)


def test_user_past_their_bound_displaces_their_own_oldest_and_nobody_elses():
    theirs, old, new = (Staged(str(n), 5, uid, n, False) for n, uid in enumerate((1, 0, 0)))

    assert make_room([new, theirs, old], 0, 5, Bounds(100, 10)) == [old]
    assert make_room([new, theirs, old], 0, 5, Bounds(15, 100)) == [theirs]
