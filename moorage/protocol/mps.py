"""The site's own MPS control daemon. Moorage never starts one."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger(__name__)

_PROGRAM = "nvidia-cuda-mps-control"
_ANSWER_S = 20


def is_running(folder: str) -> bool:
    """A client that finds no daemon runs without MPS, and without its limit."""
    for kind in (socket.SOCK_SEQPACKET, socket.SOCK_STREAM):
        with socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as probe:
            if probe.connect_ex(str(Path(folder, "control"))) == 0:
                return True
    return False


async def terminate(folder: str, pids: Iterable[int]) -> None:
    """A client that is killed with work in flight can fail the server's other clients."""
    servers = [word for word in (await _ask(folder, "get_server_list")).split() if word.isdecimal()]
    for pid in pids:
        for server in servers:
            await _ask(folder, f"terminate_client {server} {pid}")


async def _ask(folder: str, command: str) -> str:
    try:
        control = await asyncio.create_subprocess_exec(
            shutil.which(_PROGRAM) or _PROGRAM,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={"PATH": os.environ.get("PATH", os.defpath), "CUDA_MPS_PIPE_DIRECTORY": folder},
        )
    except OSError as error:
        log.error("cannot run %s: %s", _PROGRAM, error.strerror)
        return ""
    try:
        said, _ = await asyncio.wait_for(control.communicate(f"{command}\n".encode()), _ANSWER_S)
    except TimeoutError:
        log.error("%s does not answer", _PROGRAM)
        with contextlib.suppress(ProcessLookupError):
            control.kill()
        return ""
    return said.decode(errors="replace")
