#!/usr/bin/python3.11
"""Stands in for systemctl where no systemd runs: it runs a unit's own Exec lines, as its User.

It makes the unit's folders and waits for READY=1, as systemd does, and applies no sandbox.
"""

import os
import pwd
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

UNITS = Path("/etc/systemd/system")
STATE = Path("/run/systemctl")
FOLDERS = {"State": "/var/lib", "Cache": "/var/cache", "Runtime": "/run"}


def values(unit, key):
    lines = (UNITS / f"{unit}.service").read_text().splitlines()
    return [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]


def user_of(unit):
    return pwd.getpwnam((values(unit, "User") or ["root"])[0])


def spawn(unit, line, variables, **options):
    command = line.lstrip("-+")
    user = pwd.getpwnam("root") if "+" in line[: -len(command)] else user_of(unit)
    settings = dict(shlex.split(value)[0].split("=", 1) for value in values(unit, "Environment"))
    return subprocess.Popen(
        shlex.split(command.replace("$$", "$").replace("%%", "%")),
        env={"PATH": "/usr/sbin:/usr/bin"} | settings | variables,
        user=user.pw_uid,
        group=user.pw_gid,
        extra_groups=[],
        cwd="/",
        stdin=subprocess.DEVNULL,
        **options,
    )


def run_all(unit, key, **variables):
    for line in values(unit, key):
        if spawn(unit, line, variables).wait() and not line.startswith("-"):
            sys.exit(f"{unit}: {key} failed")


def start(unit):
    STATE.mkdir(exist_ok=True)
    for kind, parent in FOLDERS.items():
        for name in values(unit, f"{kind}Directory"):
            Path(parent, name).mkdir(exist_ok=True)
            os.chown(Path(parent, name), user_of(unit).pw_uid, user_of(unit).pw_gid)
    run_all(unit, "ExecStartPre")
    address = STATE / f"{unit}.{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(str(address))
        address.chmod(0o666)
        notices.settimeout(90)
        with open(f"/var/log/{unit}.log", "a") as log:
            (line,) = values(unit, "ExecStart")
            variables = {"NOTIFY_SOCKET": str(address)}
            daemon = spawn(unit, line, variables, stdout=log, stderr=log, start_new_session=True)
        (STATE / unit).write_text(str(daemon.pid))
        while b"READY=1" not in notices.recv(4096):
            pass


def stop(unit):
    pid = int((STATE / unit).read_text())
    os.kill(pid, signal.SIGTERM)
    while Path(f"/proc/{pid}").exists():
        time.sleep(0.05)


verb, *names = (word for word in sys.argv[1:] if word != "--now")
for name in names:
    link = UNITS / "multi-user.target.wants" / f"{name}.service"
    if verb == "enable":
        link.symlink_to(UNITS / link.name)
        start(name)
    elif verb == "disable":
        link.unlink()
        stop(name)
    elif verb == "reload":
        run_all(name, "ExecReload", MAINPID=(STATE / name).read_text())
    else:
        sys.exit(f"systemctl {verb}: not stood in for")
