"""How a backend is chosen, and that no fault of pyslurm's reaches the planner.

The pyslurm here is a stand-in that has the faults. test_contract.py runs the real one.
"""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from moorage.errors import BadInputError
from moorage.slurm import backends, commands
from moorage.slurm.backends import Pyslurm, connect
from moorage.slurm.commands import Commands, SlurmError
from tests.support import wait_for

pytestmark = pytest.mark.one_release

CRASH = "__import__('os').kill(__import__('os').getpid(), 9)"
HANG = "__import__('time').sleep(300)"
STAND_IN = """
import pathlib
__version__ = "VERSION"

class licenses:
    def get(self):
        exec(pathlib.Path(__file__).with_name("fault").read_text())
        return {"from pyslurm": {"available": 1}}
"""
FROM_PYSLURM, FROM_COMMANDS = {"from pyslurm": 1}, {"real": 2}


class Site:
    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.work / "packages"
        self.folder.mkdir()
        self.env = cluster.env | {"PYTHONPATH": str(self.folder), "PYTHONDONTWRITEBYTECODE": "1"}
        year, month = re.findall(r"\d+", cluster.out("scontrol", "--version"))[:2]
        self.version = f"{year}.{int(month)}.99"
        self.install(STAND_IN.replace("VERSION", self.version))
        self.fault("")

    def install(self, source):
        (self.folder / "pyslurm.py").write_text(source)

    def fault(self, source):
        (self.folder / "fault").write_text(source)


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        try:
            if "moorage.slurm.pyslurm_worker" in child.cmdline():
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


@pytest.fixture
def site(start_cluster, caplog):
    caplog.set_level(logging.INFO)
    yield Site(start_cluster(1, slurm_conf={"Licenses": "real:2"}, with_moorage=False))
    assert workers() == []


@pytest.fixture
def backend(site):
    backend = connect("auto", site.env)
    yield backend
    backend.close()


def test_pyslurm_is_chosen_only_if_it_works_and_matches(site, caplog):
    assert type(connect("commands", site.env)) is Commands
    assert "by its commands; planner.slurm_backend says so" in caplog.text
    for choice in ("auto", "pyslurm"):
        backend = connect(choice, site.env)
        assert backend.free_licenses() == FROM_PYSLURM
        backend.close()
    assert caplog.text.count(f"through pyslurm {site.version}") == 2

    for source, why in {
        "raise ModuleNotFoundError(name='pyslurm')": "it is not installed",
        "__version__ = '20.11.8'": "its version, 20.11.8, is not for slurm",
        "raise ImportError('libslurm.so.36: cannot open')": "libslurm.so.36: cannot open",
        CRASH: "it crashed, with status -9",
    }.items():
        site.install(source)
        assert connect("auto", site.env).free_licenses() == FROM_COMMANDS
        assert "by its commands" in caplog.messages[-1] and why in caplog.messages[-1]
        with pytest.raises(BadInputError, match=f"slurm_backend .*{why}"):
            connect("pyslurm", site.env)


@pytest.mark.parametrize(
    ("fault", "scope"), [(CRASH, "every call"), ("raise KeyError(7)", "free_licenses")]
)
def test_commands_stand_in_after_a_fault_for_a_while(site, backend, caplog, fault, scope):
    site.fault(fault)
    assert backend.free_licenses() == FROM_COMMANDS
    site.fault("")
    assert backend.free_licenses() == FROM_COMMANDS
    assert caplog.text.count(f"Slurm's commands serve {scope}") == 1

    now = backends.time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends.time, "monotonic", lambda: now + 601)
        assert backend.free_licenses() == FROM_PYSLURM


def test_refusal_is_slurms_own_and_no_fault(site, backend):
    site.fault("raise ValueError('Access/permission denied', 2002)")
    with pytest.raises(SlurmError, match="Access/permission denied"):
        backend.free_licenses()
    site.fault("")
    assert backend.free_licenses() == FROM_PYSLURM


def test_call_that_hangs_is_ended_and_holds_up_no_other(site, backend, monkeypatch):
    (hung,), sign = workers(), site.folder / "hanging"
    site.fault(f"open({str(sign)!r}, 'w'); {HANG}")
    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(commands, "TIMEOUT_S", 5)
            call = pool.submit(backend.free_licenses)
            wait_for(sign.exists, "the call to hang")
        site.fault("")
        assert backend.free_licenses() in (FROM_PYSLURM, FROM_COMMANDS)
        with pytest.raises(SlurmError, match="no answer"):
            call.result()
    assert not hung.is_running()
    assert backend.free_licenses() == FROM_COMMANDS


def test_upgrade_under_a_running_planner_is_noticed(site, caplog, monkeypatch):
    monkeypatch.setattr(backends, "_WORKER_LIFE_S", 0)
    backend = Pyslurm(site.env)
    site.install(STAND_IN.replace("VERSION", "99.5.0"))
    assert backend.free_licenses() == FROM_COMMANDS
    assert "its version, 99.5.0, is not for" in caplog.text


def test_planner_hands_over_with_a_pyslurm_that_lacks_every_call(start_cluster):
    cluster = start_cluster(1)
    site = Site(cluster)
    cluster.restart("planner", {"PYTHONPATH": str(site.folder)})
    victim = cluster.sleeper()

    cluster.urgent().wait("COMPLETED")
    assert victim.restarts == 1
    log = cluster.daemon_log("planner")
    assert f"through pyslurm {site.version}" in log and "commands serve requeue" in log
    (worker,) = workers(cluster.sandbox.pid("planner"))
    cluster.sandbox.kill("planner")
    wait_for(lambda: not worker.is_running(), "the worker to end with the planner")
