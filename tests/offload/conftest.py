import pytest

from tests.checkpoint.conftest import folder, outside_any_job, start

__all__ = ["folder", "outside_any_job", "start"]


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / "local", tmp_path / "shared"]
