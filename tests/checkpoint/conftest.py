import os
import tempfile

import pytest

from tests.checkpoint.daemon import StandInDaemon
from tests.checkpoint.jobs import Job

_INHERITED = ("MOORAGE_", "SLURM_", "OMPI_COMM_", "PMI_", "WORLD_SIZE")


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in [name for name in os.environ if name.startswith(_INHERITED)]:
        monkeypatch.delenv(name)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def new_daemon():
    """Makes stand-in node daemons. Their paths are short, as a socket's must be."""
    made = []
    with tempfile.TemporaryDirectory(prefix="moorage-") as home:

        def make(path=None, **options):
            made.append(StandInDaemon(path or f"{home}/{len(made)}.sock", **options))
            return made[-1]

        yield make
        for daemon in made:
            daemon.stop()
            daemon.end_flusher()


@pytest.fixture
def daemon(new_daemon, monkeypatch):
    served = new_daemon()
    monkeypatch.setenv("MOORAGE_SOCKET", served.path)
    return served


@pytest.fixture
def start(tmp_path):
    """Starts a job from its source text, and ends what is left of it afterwards."""
    jobs = []

    def start_job(source, *arguments, **options):
        jobs.append(Job(tmp_path / f"job-{len(jobs)}", source, arguments, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.end()
