import os

import pytest

from moorage.offload import turns
from tests.checkpoint.conftest import folder, outside_any_job, start

__all__ = ["folder", "outside_any_job", "start"]


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """With a made-up device, so that tests which run side by side do not take turns."""
    monkeypatch.setattr("moorage.offload.scratch.Turns", lambda _: turns.Turns(os.getpid() << 32))
    return [tmp_path / "local", tmp_path / "shared"]
