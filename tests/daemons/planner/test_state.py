import shutil
from pathlib import Path

import pytest

from moorage.daemons.planner.state import Journal
from moorage.errors import MoorageError

# Written by a planner in the middle of a hand-over. Every release must read it.
SAMPLE = Path(__file__).with_name("planner-1.json")


def test_state_of_format_1_opens_whole(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "planner.json")
    state = Journal(tmp_path).state

    assert (state.handovers["3"].stage, state.handovers["3"].nodes) == ("saving", ("n1",))
    assert (state.evictions["1"].ask, state.evictions["1"].parts) == ("library", {1: ("n1",)})
    assert state.jobs["1"].evictions == 1
    assert "lost no work" in state.jobs["1"].events[1].text
    assert Journal(tmp_path).state == state


def test_state_of_a_newer_format_is_refused_and_left_alone(tmp_path):
    (tmp_path / "planner.json").write_text('{"version": 2}')

    with pytest.raises(MoorageError, match="format 2 is from a newer Moorage"):
        Journal(tmp_path)
    assert (tmp_path / "planner.json").read_text() == '{"version": 2}'
