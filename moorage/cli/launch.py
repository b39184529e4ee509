"""Starts a daemon. It needs no parser, which would be a third of its start and stay in memory."""

import gc
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NODE_VARIABLE = "SLURMD_NODENAME"


@contextmanager
def loading() -> Iterator[None]:
    """Imports leave no garbage worth looking for."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def planner(config_path: Path | None = None) -> None:
    with loading():
        from moorage import config
        from moorage.daemons.planner.daemon import run

    run(lambda: config.load(config_path))


def node(config_path: Path | None = None, name: str | None = None) -> None:
    with loading():
        from moorage import config
        from moorage.daemons.node.daemon import run

    run(lambda: config.load(config_path), name or socket.gethostname().partition(".")[0])


def without_options(daemon: str) -> None:
    """As the units and the sandbox start it."""
    if daemon == "planner":
        planner()
    else:
        node(name=os.environ.get(NODE_VARIABLE))
