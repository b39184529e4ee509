import tempfile
from importlib.util import find_spec

import pytest

from tests.checkpoint.daemon import StandInDaemon
from tests.frameworks.runs import Run
from tests.support import require


@pytest.fixture
def run(program, tmp_path):
    """Starts the test's program. All starts share a working folder; unbroken runs get their own."""
    require(find_spec("lightning") and find_spec("transformers"), "Lightning and transformers")
    runs = []

    def start(ranks=1, env=None, **options):
        home = tmp_path / ("job" if options.get("moorage", True) else f"unbroken-{len(runs)}")
        home.mkdir(exist_ok=True)
        runs.append(Run(program, home, tmp_path / f"{len(runs)}.log", ranks, env or {}, options))
        return runs[-1]

    yield start
    for each in runs:
        each.end()


@pytest.fixture
def home(tmp_path):
    (tmp_path / "job").mkdir(exist_ok=True)
    return tmp_path / "job"


@pytest.fixture
def daemon():
    with tempfile.TemporaryDirectory(prefix="moorage-") as folder:
        served = StandInDaemon(f"{folder}/node.sock")
        yield served
        served.stop()
        served.end_flusher()
