import pytest

from moorage.daemons import service
from moorage.errors import MoorageError


@pytest.fixture(autouse=True)
def only_the_folder(monkeypatch):
    monkeypatch.setattr(service.logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(service.resource, "setrlimit", lambda *_: None)


def test_daemon_sets_the_mode_of_no_folder_but_its_own(tmp_path):
    own, shared, public = (tmp_path / name for name in ("own", "shared", "public"))
    for folder, mode in ((shared, 0o755), (public, 0o1777)):
        folder.mkdir()
        folder.chmod(mode)
    (shared / "slurm_state").touch()

    service.start_service("planner", own, 0o700)
    service.start_service("planner", shared, 0o700)
    with pytest.raises(MoorageError, match="any user can write to"):
        service.start_service("planner", public, 0o700)
    modes = [folder.stat().st_mode & 0o7777 for folder in (own, shared, public)]
    assert modes == [0o700, 0o755, 0o1777]
