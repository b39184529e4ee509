from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from moorage.policies.partners import Trip, partner_trips, rounds


@given(st.lists(st.integers(0, 4), min_size=1, max_size=24))
def test_each_shard_goes_to_another_node_and_receivers_share_the_load(nodes):
    trips = partner_trips(nodes)
    assert sorted(trip.shard for trip in trips) == list(range(len(nodes))) * (len(set(nodes)) > 1)
    assert all(nodes[trip.sender] != nodes[trip.receiver] for trip in trips)
    loads = Counter(trip.receiver for trip in trips)
    for node in set(nodes):
        here = [loads[rank] for rank, other in enumerate(nodes) if other == node]
        assert max(here) - min(here) <= 1


@given(st.lists(st.builds(Trip, *[st.integers(0, 5)] * 3), max_size=30))
def test_rounds_hold_every_trip_and_no_rank_twice(trips):
    turns = rounds(trips)
    assert sorted(trip for turn in turns for trip in turn) == sorted(trips)
    for turn in turns:
        assert len({t.sender for t in turn}) == len({t.receiver for t in turn}) == len(turn)


def test_equal_nodes_need_one_round():
    assert len(rounds(partner_trips("aabbcc"))) == 1
