"""Ranks that hold the same arrays write every row once, in nearly equal shares."""

from hypothesis import given
from hypothesis import strategies as st

from moorage.policies.sharing import Size, portion

row_sizes = st.integers(0, 64) | st.integers(0, 1 << 22)
sizes = st.builds(lambda rows, each: Size(rows, rows * each), st.integers(1, 300), row_sizes)


@given(st.lists(sizes, max_size=12), st.integers(1, 40))
def test_every_row_is_written_once_and_in_order(arrays, writers):
    taken = [
        (index, row)
        for writer in range(writers)
        for index, rows in portion(arrays, writers, writer).items()
        for row in rows
    ]
    assert taken == [(index, row) for index, each in enumerate(arrays) for row in range(each.rows)]


@given(st.lists(sizes, min_size=1, max_size=12), st.integers(1, 40))
def test_no_share_is_far_from_even_but_for_what_cannot_be_split(arrays, writers):
    even = sum(each.size_bytes for each in arrays) / writers
    row_bytes = [each.size_bytes // each.rows for each in arrays]
    lump = max(size if size <= 1 << 20 else size // rows for rows, size in arrays)
    for writer in range(writers):
        taken = portion(arrays, writers, writer)
        share = sum(len(rows) * row_bytes[index] for index, rows in taken.items())
        assert abs(share - even) <= max(even / 4, lump) + 1


def test_arrays_stay_whole_where_that_costs_little():
    arrays = [Size(100, 105 << 20), Size(100, 95 << 20)]
    assert [portion(arrays, 2, writer) for writer in range(2)] == [{0: range(100)}, {1: range(100)}]
