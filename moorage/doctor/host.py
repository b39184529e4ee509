"""What every check starts from: moorage.toml, Slurm's settings, and this host's roles."""

import contextlib
import os
import re
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from moorage import config
from moorage.doctor import patience
from moorage.doctor.findings import Finding, Topic
from moorage.errors import MoorageError
from moorage.install import record, slurm_conf
from moorage.install.layout import Role
from moorage.install.slurm_conf import SlurmConf
from moorage.install.tree import Tree
from moorage.slurm.commands import Commands, Row
from moorage.toml.faults import FaultsError
from moorage.units import format_time

CONFIG, SLURM = Topic("config"), Topic("slurm")
Result = TypeVar("Result")


@dataclass
class Host:
    config_path: Path
    timeout_s: float
    # None if the file has faults; checks then leave out what depends on it.
    site: config.Config | None = None
    roles: tuple[Role, ...] = ()
    # Its name in Slurm, where it is a node.
    node: str = ""
    conf: SlurmConf = field(default_factory=lambda: SlurmConf(Path("/etc/slurm/slurm.conf"), {}))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    # As the controller gives them; None if it did not answer.
    live: dict[str, list[str]] | None = None
    nodes: dict[str, Row] | None = None
    partitions: dict[str, Row] | None = None
    # What went wrong in learning all this.
    troubles: list[Finding] = field(default_factory=list)
    # Of /sys, /proc, /dev and /etc.
    root: Path = Path("/")

    def settings(self, key: str) -> list[str]:
        """The controller's, or else those of this host's slurm.conf."""
        return (self.live or self.conf.settings).get(key.lower(), [])

    def setting(self, key: str) -> str:
        return (self.settings(key) or [""])[-1]

    def seconds(self, key: str) -> int:
        return int(self.setting(key).split()[0])

    def uid(self, key: str) -> int | None:
        """Of SlurmUser or SlurmdUser. The controller gives `slurm(64030)`."""
        with contextlib.suppress(MoorageError):
            return config.uid_of(self.setting(key).rstrip(")").rpartition("(")[2] or "root")
        return None

    def hides(self, kind: str) -> bool:
        """Whether PrivateData may keep such records from whoever runs this."""
        is_admin = os.geteuid() in (0, self.uid("SlurmUser"))
        return kind in self.setting("PrivateData") and not is_admin

    @property
    def commands(self) -> Commands:
        return Commands(self.environment, self.timeout_s)

    @property
    def trusted(self) -> set[int]:
        return {0, self.uid("SlurmUser") or 0, self.uid("SlurmdUser") or 0}


def observe(
    config_path: Path | None, roles: Sequence[Role], node: str | None, timeout_s: float
) -> Host:
    host = Host(config.path_in_use(config_path).absolute(), timeout_s)
    try:
        host.site = _patiently(lambda: config.load(host.config_path), timeout_s)
    except MoorageError as error:
        fix = "mend it, until `moorage config check` passes; what depends on it was not checked"
        if not isinstance(error, FaultsError):
            fix = f"put a readable moorage.toml at {host.config_path}; `moorage install` makes one"
        host.troubles += [CONFIG.error(line, fix) for line in str(error).splitlines()]
    choices = record.Choices()
    with contextlib.suppress(MoorageError, OSError):
        choices = _patiently(lambda: record.load(Tree()).choices, timeout_s)
    named = slurm_conf.named_by_environment(Tree()) or choices.slurm_conf
    try:
        host.conf = _patiently(lambda: slurm_conf.read(Tree(), named), timeout_s)
    except (MoorageError, OSError) as error:
        fix = "check that it, and all that it includes, can be read"
        host.troubles.append(SLURM.error(f"cannot read slurm.conf: {error}", fix))
    else:
        if named:
            host.environment["SLURM_CONF"] = named
        if named and not host.conf.exists:
            # Slurm's commands would wait a minute for it.
            host.troubles.append(SLURM.error(f"{named} is missing or empty", "correct SLURM_CONF"))
        else:
            _ask_controller(host)
    host.node = node or _own_node(host)
    host.roles = tuple(dict.fromkeys(roles)) or _roles(host, choices.roles)
    host.node = host.node or socket.gethostname().partition(".")[0]
    return host


def _ask_controller(host: Host) -> None:
    def ask(question: Callable[[Commands], Result]) -> Result:
        # A second more, so that the command is ended and not left behind.
        return _patiently(lambda: question(host.commands), host.timeout_s + 1)

    try:
        shown = ask(lambda commands: commands.run("scontrol", "show", "config"))
    except MoorageError as error:
        fix = "see `scontrol ping` and slurmctld's log; only this host's files were checked"
        if "cannot run" in str(error):
            fix = "put Slurm's commands on PATH"
        elif not host.conf.exists:
            fix = "no slurm.conf was found; name it with SLURM_CONF"
        host.troubles.append(SLURM.error(f"cannot ask slurmctld: {error}", fix))
        return
    host.live = {}
    # Newer releases number the settings that may repeat, as Epilog[0].
    for key, value in re.findall(r"(?m)^(\w+)(?:\[\d+\])? *= (.*)$", shown):
        if value.strip() not in ("(null)", ""):
            host.live.setdefault(key.lower(), []).append(value.strip())
    if hidden := [kind for kind in ("nodes", "partitions") if host.hides(kind)]:
        text = f"PrivateData hides {' and '.join(hidden)} from you, so they were not checked"
        host.troubles.append(SLURM.note(text, "run as root"))
    try:
        if "nodes" not in hidden:
            rows = ask(lambda commands: commands.show("node"))
            host.nodes = {row["NodeName"]: row for row in rows if "NodeName" in row}
        if "partitions" not in hidden:
            rows = ask(lambda commands: commands.show("partition"))
            host.partitions = {row.get("PartitionName", ""): row for row in rows}
    except MoorageError as error:
        host.troubles.append(SLURM.error(f"cannot ask slurmctld: {error}", "see slurmctld's log"))


def _patiently(task: Callable[[], Result], timeout_s: float) -> Result:
    try:
        return patience.result_by(patience.start(task), time.monotonic() + timeout_s)
    except TimeoutError:
        raise MoorageError(f"no answer in {format_time(timeout_s)}") from None


def is_this_host(name: str) -> bool:
    own = socket.gethostname().partition(".")[0]
    return name == "localhost" or name.partition(".")[0] == own


def _own_node(host: Host) -> str:
    rows = (host.nodes or {}).items()
    return next((name for name, row in rows if is_this_host(row.get("NodeHostName", name))), "")


def _roles(host: Host, installed: Sequence[Role]) -> tuple[Role, ...]:
    """Also those that Slurm gives it: a node that the installation missed is worth hearing of."""
    roles = set(installed)
    primary = host.settings("SlurmctldHost") or host.settings("ControlMachine")
    if primary and is_this_host(primary[0].partition("(")[0]):
        roles.add("controller")
    # A login host may run slurmd only to be sent the configuration.
    if host.node and (host.nodes or {}).get(host.node, {"Partitions": "?"}).get("Partitions"):
        roles.add("node")
    in_order: tuple[Role, ...] = ("controller", "node", "login")
    return tuple(role for role in in_order if role in roles) or ("login",)
