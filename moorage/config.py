"""Reads moorage.toml. docs/configuration.md lists every key."""

import datetime
import os
import pwd
import re
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec

from moorage.errors import BadInputError
from moorage.policies.pricing import SaveTerms
from moorage.policies.rights import ANY, UrgentRule, VictimRule
from moorage.policies.tiers import Class
from moorage.toml import fit, text
from moorage.toml.faults import FaultsError
from moorage.units import (
    parse_numbers,
    parse_rate_bytes,
    parse_size_bytes,
    parse_spelled_time_s,
    printable,
)

PATH_VARIABLE = "MOORAGE_CONFIG"
_DEFAULT_PATH = "/etc/moorage/moorage.toml"

Mode = Literal["off", "observe", "enforce"]
Names = tuple[str, ...]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Time(float):
    """Seconds, written in the file as `90s` or `5m`."""


class Size(int):
    """Bytes, written in the file as `8G`."""


class Rate(int):
    """Bytes a second, written in the file as `500M` or `500 MB/s`."""


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A check in `__post_init__` starts its message with the key, so that its line is found."""

    def _check_paths(self, *keys: str) -> None:
        # They go on a line of plugstack.conf, which has no quoting.
        for key in keys:
            path = getattr(self, key)
            if path is not None and not re.fullmatch(r"/[^\s#\0]*", path):
                raise ValueError(f"{key} must be an absolute path without spaces")

    def _check_names(self, *keys: str) -> None:
        for key in keys:
            for name in getattr(self, key) or ():
                if name != name.strip() or not re.fullmatch(r"\*|[^,*]+", name):
                    raise ValueError(
                        f'{key} has "{printable(name)}", which is no name; '
                        'write ["one", "another"], or ["*"] for any'
                    )


class Cluster(_Section, frozen=True):
    enabled: bool = True
    slurm_user: str = "slurm"
    slurmd_user: str = "root"
    munge_socket: str | None = None

    def __post_init__(self) -> None:
        for key in ("slurm_user", "slurmd_user"):
            if not re.fullmatch(r"[^\s,:\0]+", getattr(self, key)):
                raise ValueError(f"{key} must be one user's name or uid")


class Planner(_Section, frozen=True):
    host: str = "localhost"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 6830
    state_dir: str = "/var/lib/moorage"
    # Each look is two requests to slurmctld.
    poll: Time = Time(15)
    slurm_backend: Literal["auto", "commands", "pyslurm"] = "auto"
    metrics_host: str = "localhost"
    metrics_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^\s#:/,\0]+|[\da-fA-F.]*:[\da-fA-F.]*:[\w:.%]*", self.host):
            raise ValueError("host must be one name or address, without a port")
        # Python would find such a name, and the plugin would not.
        if not self.host.isascii():
            raise ValueError("host must be in ASCII")
        if not self.state_dir.startswith("/"):
            raise ValueError("state_dir must be an absolute path")
        if not 1 <= self.poll <= 30:
            raise ValueError("poll must be from 1s to 30s, or a short job's time limit is missed")
        if self.metrics_port == self.port:
            raise ValueError(f"metrics_port must differ from port, which is {self.port} too")


class Node(_Section, frozen=True):
    run_dir: str = "/run/moorage"
    pool: Size = Size(4 << 30)
    pool_per_user: Size = Size(16 << 30)
    pool_per_node: Size = Size(32 << 30)

    def __post_init__(self) -> None:
        self._check_paths("run_dir")


class Preemption(_Section, frozen=True):
    mode: Mode = "observe"
    lease: Time = Time(45)
    launch_time: Time = Time(10)
    # Node-seconds of loss that are as bad as one second of an urgent job's delay.
    delay_price: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0
    plan_time: Time = Time(3)

    def __post_init__(self) -> None:
        # The exit guard may hold a step for a lease, and Slurm drains a node whose step outlasts
        # a kill by UnkillableStepTimeout, which is 60 s by default.
        if not 5 <= self.lease <= 60:
            raise ValueError("lease must be from 5s to 60s")


class Urgent(_Section, frozen=True):
    max_nodes: Annotated[int, msgspec.Meta(ge=1)]
    users: Names | None = None
    accounts: Names | None = None
    qos: Names | None = None
    partitions: Names = (ANY,)
    min_deadline: Time = Time(0)

    def __post_init__(self) -> None:
        if self.users is None and self.accounts is None and self.qos is None:
            raise ValueError('name users, accounts or qos; users = ["*"] means everyone')
        self._check_names("users", "accounts", "qos", "partitions")

    def rule(self) -> UrgentRule:
        users, accounts, qos = (
            (ANY,) if names is None else names for names in (self.users, self.accounts, self.qos)
        )
        return UrgentRule(self.max_nodes, users, accounts, qos, self.partitions, self.min_deadline)


class Victims(_Section, frozen=True):
    partitions: Names = ()
    qos: Names = (ANY,)
    min_run_time: Time = Time(300)
    max_evictions: Count = 3
    may_cancel: bool = False

    def __post_init__(self) -> None:
        self._check_names("partitions", "qos")

    def rule(self) -> VictimRule:
        return VictimRule(
            self.partitions, self.qos, self.min_run_time, self.max_evictions, self.may_cancel
        )


class Saves(_Section, frozen=True):
    margin: Annotated[float, msgspec.Meta(ge=1, le=100)] = 1.5
    default_time: Time = Time(60)
    max_time: Time = Time(600)

    def terms(self) -> SaveTerms:
        return SaveTerms(self.margin, self.default_time, self.max_time)


class FlushBehind(_Section, frozen=True):
    mode: Mode = "off"
    # For each flusher.
    rate: Rate = Rate(256 << 20)
    memory: Size = Size(8 << 30)

    def __post_init__(self) -> None:
        if self.rate < 1:
            raise ValueError('rate must be above zero; write "256M" for that much a second')


class TimeLimit(_Section, frozen=True):
    mode: Mode = "enforce"
    lead: Time = Time(60)
    max_continue: Count = 10


class Containers(_Section, frozen=True):
    # None: apptainer, else singularity, from the system's own folders.
    runtime: str | None = None
    setuid: bool = False
    staging: Mode = "observe"
    cache_dir: str = "/var/cache/moorage"
    cache: Size = Size(64 << 30)
    cache_per_user: Size = Size(32 << 30)

    def __post_init__(self) -> None:
        self._check_paths("runtime")
        if not self.cache_dir.startswith("/"):
            raise ValueError("cache_dir must be an absolute path")


class Tiers(_Section, frozen=True):
    mode: Mode = "observe"
    headroom: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.05
    migration_rate: Rate = Rate(1 << 30)
    # Of one core, for finding out what is hot.
    cpu: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.2
    heat: Literal["auto", "damon", "idle-pages", "writes", "none"] = "auto"
    set_weights: bool = False
    inputs: Size = Size(64 << 30)

    def __post_init__(self) -> None:
        if self.headroom > 0.5:
            raise ValueError("headroom must be at most 0.5, which is half of the fast tier")
        if self.migration_rate < 1 << 20:
            raise ValueError('migration_rate must be at least "1M"; mode = "observe" moves nothing')
        if self.cpu < 0.001:
            raise ValueError('cpu must be at least 0.001; heat = "none" measures nothing')


class TierLayout(_Section, frozen=True):
    nodes: Names
    hosts: str = ANY
    bandwidth: tuple[Rate, ...] = ()

    def __post_init__(self) -> None:
        example = 'write ["0-1", "2,3"] for two tiers, the fastest first'
        try:
            levels = [parse_numbers(nodes) for nodes in self.nodes or ()]
        except ValueError as error:
            raise ValueError(f"nodes has {error}; {example}") from None
        if self.nodes is not None and not (levels and all(levels)):
            raise ValueError(f"nodes must name NUMA nodes for each tier; {example}")
        if sum(map(len, levels)) != len(frozenset().union(*levels)):
            raise ValueError("nodes has a NUMA node in two tiers")
        if (
            levels
            and self.bandwidth
            and (len(self.bandwidth) != len(levels) or 0 in self.bandwidth)
        ):
            raise ValueError("bandwidth must have one figure above zero for each tier")
        self.is_for("")

    def is_for(self, host: str) -> bool:
        if self.hosts == ANY:
            return True
        from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

        try:
            names = NodeSet(self.hosts, resolver=RESOLVER_NOGROUP)
        except NodeSetException:
            names = None
        if not names or not re.fullmatch(r"[\w.,\[\]-]+", self.hosts):
            raise ValueError('hosts must be a list of Slurm\'s nodes, as in "cxl[01-32]", or "*"')
        return bool(host) and host in names


class TierSteering(_Section, frozen=True):
    """For each class, the Slurm feature of the nodes that suit it."""

    require: bool = False
    partitions: Names = (ANY,)
    latency: str | None = None
    short: str | None = None
    bandwidth: str | None = None
    capacity: str | None = None

    def __post_init__(self) -> None:
        self._check_names("partitions")
        for key, feature in self.features().items():
            if not re.fullmatch(r"[\w.=:-]+", feature, re.ASCII):
                raise ValueError(f'{key} must be one feature of Slurm\'s nodes, as in "cxl"')

    def features(self) -> dict[str, str]:
        named = {key: getattr(self, key) for key in get_args(Class)}
        return {key: feature for key, feature in named.items() if feature is not None}


Means = Literal["driver", "mps", "allocator"]


class Gpus(_Section, frozen=True):
    mode: Mode = "observe"
    partitions: Names = ()
    shares_only: bool = True
    means: tuple[Means, ...] = get_args(Means)
    mps_dir: str | None = None
    grace: Time = Time(10)
    lease_timeout: Time = Time(60)

    def __post_init__(self) -> None:
        self._check_names("partitions")
        self._check_paths("mps_dir")
        if ANY in self.partitions:
            raise ValueError("partitions must name each one in which GPUs are shared")
        if self.lease_timeout < 1:
            raise ValueError("lease_timeout must be at least 1s")


class GpuModel(_Section, frozen=True):
    type: str
    # What one GPU's shards stand for together. The rest of its memory is for leases alone.
    memory: Size
    shards: Annotated[int, msgspec.Meta(ge=1, le=100_000)]
    partitions: Names = (ANY,)

    def __post_init__(self) -> None:
        self._check_names("partitions")
        if not re.fullmatch(r"[\w.+-]*[A-Za-z_][\w.+-]*", self.type, re.ASCII):
            raise ValueError('type must be the GPU\'s Type in gres.conf, as in "a100"')
        if self.memory < self.shards << 20:
            raise ValueError('memory must give each shard at least "1M"')

    def is_in(self, partition: str) -> bool:
        return ANY in self.partitions or partition in self.partitions


class Pairing(_Section, frozen=True):
    mode: Mode = "observe"
    turn: Time = Time(30)
    # How many times its latency alone an inference job may take.
    slowdown: Annotated[float, msgspec.Meta(ge=1.1, le=1000)] = 1.5
    max_passes: Count = 100
    max_wait: Time = Time(600)

    def __post_init__(self) -> None:
        if not 1 <= self.turn <= 300:
            raise ValueError("turn must be from 1s to 5m")


class Offload(_Section, frozen=True):
    mode: Mode = "observe"
    paths: Names = ()

    def __post_init__(self) -> None:
        # They go to a job in one packet.
        if len(self.paths) > 16 or any(len(path.encode()) > 255 for path in self.paths):
            raise ValueError("paths must be at most 16, of at most 255 bytes each")
        for path in self.paths:
            if not (path.isprintable() and re.fullmatch(r"/([^%]|%[un])*", path)):
                raise ValueError(
                    f'paths has "{printable(path)}"; write an absolute path, '
                    "in which %u is the user and %n the node"
                )


class Config(_Section, frozen=True):
    cluster: Cluster = Cluster()
    planner: Planner = Planner()
    node: Node = Node()
    preemption: Preemption = Preemption()
    urgent: tuple[Urgent, ...] = ()
    victims: Victims = Victims()
    saves: Saves = Saves()
    flush_behind: FlushBehind = FlushBehind()
    time_limit: TimeLimit = TimeLimit()
    containers: Containers = Containers()
    tiers: Tiers = Tiers()
    tier_layout: tuple[TierLayout, ...] = ()
    tier_steering: TierSteering = TierSteering()
    gpus: Gpus = Gpus()
    gpu_model: tuple[GpuModel, ...] = ()
    pairing: Pairing = Pairing()
    offload: Offload = Offload()

    def __post_init__(self) -> None:
        if bool(self.gpu_model) != bool(self.gpus.partitions):
            raise ValueError("gpus.partitions and a [[gpu_model]] are both needed to share GPUs")
        if len({model.type.lower() for model in self.gpu_model}) < len(self.gpu_model):
            raise ValueError("gpu_model has one type twice")
        if self.flush_behind.mode != "off" and not 0 < self.node.pool <= self.flush_behind.memory:
            raise ValueError("flush_behind.memory must hold a node.pool, or no victim would fit")

    @property
    def shares_gpus(self) -> bool:
        return self.cluster.enabled and bool(self.gpu_model) and self.gpus.mode != "off"

    def tier_layout_of(self, host: str) -> TierLayout | None:
        return next((layout for layout in self.tier_layout if layout.is_for(host)), None)


def path_in_use(path: Path | None = None) -> Path:
    return path or Path(os.environ.get(PATH_VARIABLE) or _DEFAULT_PATH)


def load(path: Path | None = None) -> Config:
    path = path_in_use(path)
    return from_document(read_document(path), str(path))


def read_document(path: Path) -> text.Document:
    try:
        return text.read(path)
    except FileNotFoundError:
        raise BadInputError(
            f"{path}: no such file; name the site's moorage.toml with --config or {PATH_VARIABLE}, "
            "or for a sandbox use `moorage sandbox exec`"
        ) from None


def read_table(path: Path) -> dict[str, object]:
    """Of a part of a site's settings, which may be valid only together with the rest."""
    document = read_document(path)
    if document.faults:
        raise FaultsError(str(path), document.faults)
    return document.table


def from_document(document: text.Document, source: str) -> Config:
    return fit.fit(document, Config, _read_unit, source)


def from_table(table: dict[str, object], source: str) -> Config:
    return from_document(text.Document(table), source)


def _read_unit(kind: type, value: object) -> Time | Size | Rate:
    # TOML reads an unquoted 01:30:00 as a time of day.
    spelled = value.isoformat() if isinstance(value, datetime.time) else str(value).strip()
    is_bare = re.fullmatch(r"\d+(\.\d*)?", spelled, re.ASCII) and float(spelled) != 0
    if kind is Time:
        # Slurm's own settings take some bare numbers as seconds, and others as minutes.
        if is_bare:
            raise ValueError(f'{spelled}: give a unit, as in "{spelled}s" or "{spelled}m"')
        return Time(parse_spelled_time_s(spelled))
    # Slurm would take it for megabytes, and so few bytes are of no use.
    if is_bare and float(spelled) < 1 << 20:
        raise ValueError(f'{spelled}: give a unit, as in "{spelled}M" or "{spelled}G"')
    return Rate(parse_rate_bytes(spelled)) if kind is Rate else Size(parse_size_bytes(spelled))


def uid_of(user: str) -> int:
    if user.isdecimal():
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        raise BadInputError(f"[cluster]: there is no user {printable(user)}") from None
