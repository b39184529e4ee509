"""Starts of a training program. Each is forked from one process that has paid for the imports."""

import json
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, wait_for

PROGRAMS = Path(__file__).parent / "programs"
# Or each worker would pay for the imports.
ON_ONE_WORKER = pytest.mark.xdist_group("frameworks")

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["lightning", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "torch._dynamo"]
)
_INHERITED = ("MOORAGE_", "SLURM_", "OMPI_COMM_", "PMI_", "WORLD_SIZE")


def _become(program, options, environment, home, log):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(home)
    fd = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = [program, json.dumps(options)]
    runpy.run_path(program, run_name="__main__")


def told(log, word):
    """The rest of each line that a program began with `word`."""
    return [line.partition(f"@{word} ")[2] for line in log.splitlines() if f"@{word} " in line]


def sbatch_line(program, **options):
    return f"PYTHONPATH={ROOT} python {PROGRAMS / program} '{json.dumps(options)}'"


class Run:
    def __init__(self, program, home, log, ranks, env, options):
        self._log = log
        log.touch()
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_INHERITED)} | env
        self.processes = []
        for rank in range(ranks):
            if ranks > 1:
                environment |= {
                    "RANK": str(rank),
                    "LOCAL_RANK": str(rank),
                    "WORLD_SIZE": str(ranks),
                    "LOCAL_WORLD_SIZE": str(ranks),
                    "RENDEZVOUS": f"file://{log}.rendezvous",
                    "GLOO_SOCKET_IFNAME": "lo",
                    # Never used, but both frameworks look for them.
                    "MASTER_ADDR": "127.0.0.1",
                    "MASTER_PORT": "1",
                }
            arguments = str(PROGRAMS / program), options, environment, home, log
            self.processes.append(_SERVER.Process(target=_become, args=arguments))
            self.processes[-1].start()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def told(self, word):
        return told(self.log, word)

    def wait_until_told(self, word):
        wait_for(lambda: self.told(word) or not self.processes[0].is_alive(), f"{word!r}", 120)
        assert self.told(word), self.log
        return self

    def signal(self, number, rank=0):
        os.kill(self.processes[rank].pid, number)

    def wait(self):
        for process in self.processes:
            process.join(120)
        return [process.exitcode for process in self.processes]

    def finish(self, status=0):
        assert set(self.wait()) == {status}, self.log
        return self

    def end(self):
        for process in self.processes:
            process.kill()
            process.join()


def assert_survives_kills(run, every, **options):
    """SIGKILL each start after `every` steps: all steps, and the end, are as without Moorage."""
    unbroken = run(moorage=False, **options).finish()
    starts = [run(kill_after=every, **options)]
    while -signal.SIGKILL in starts[-1].wait():
        assert len(starts) < 20, starts[-1].log
        starts.append(run(kill_after=every, **options))
    starts[-1].finish()

    assert len(starts) > 2
    assert {step for start in starts for step in start.told("step")} == set(unbroken.told("step"))
    assert sorted(starts[-1].told("result")) == sorted(unbroken.told("result")) != []
    return unbroken
