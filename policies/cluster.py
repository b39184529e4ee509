"""The cluster as policies see it: frozen values, with times as Unix times."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Share:
    """Of one GPU on each of a job's nodes."""

    size_bytes: int
    shards: int
    infers: bool = False
    # None for any.
    model: str | None = None


@dataclass(frozen=True)
class Request:
    """What job_submit recorded of a job's flags."""

    urgent_s: int | None = None
    continuations: int = 0
    # Of an urgent job: the path of an image that it is likely to run.
    image: str = ""
    share: Share | None = None


@dataclass(frozen=True)
class Job:
    """A job, an array element, or a heterogeneous job as a whole."""

    # What Slurm's commands take for this job alone: `12`, `12_3`, or the leader's id.
    id: str
    restarts: int = 0
    name: str = ""
    user: str = ""
    uid: int = 0
    account: str = ""
    qos: str = ""
    partitions: tuple[str, ...] = ()
    state: str = "RUNNING"
    reason: str = "None"
    # The nodes under each raw job id; only a heterogeneous job has several ids.
    parts: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    started_at: float | None = None
    ends_at: float | None = None
    eligible_at: float | None = None
    time_limit_s: float | None = None
    held: bool = False
    dependency: str = ""
    reservation: str = ""
    batch: bool = True
    requeueable: bool = True
    request: Request = Request()
    # How much of each of its nodes it holds, on average, of the resource of which it holds most.
    share: float = 1
    # `user` or `mcs`, where it shares nodes only with its user's jobs or those of its label.
    shares_with: str = ""
    mcs_label: str = ""
    priority: int = 0
    # Where this stands for an array's waiting elements: the first one's id, and how many there are.
    next_element: str = ""
    elements: int = 1

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(node for nodes in self.parts.values() for node in nodes)


@dataclass(frozen=True)
class Resources:
    cpus: int = 0
    memory_mb: int = 0
    disk_mb: int = 0
    # Counted both by name (`gpu`) and by type (`gpu:a100`).
    gres: Mapping[str, int] = field(default_factory=dict)
    # Sockets, cores a socket and threads a core; zero where a job does not care.
    layout: tuple[int, int, int] = (0, 0, 0)


@dataclass(frozen=True)
class Node:
    name: str
    up: bool = True
    # Powered down, or on its way up.
    asleep: bool = False
    features: frozenset[str] = frozenset()
    total: Resources = Resources()
    free: Resources = Resources()
    # The leaf switch, where Slurm knows the topology.
    switch: str = ""


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: tuple[Node, ...]
    up: bool = True
    default: bool = False
    exclusive: bool = False
    max_time_s: float | None = None
    min_nodes: int = 0
    max_nodes: int | None = None
    exclusive_user: bool = False
    # How far past its limit a job may run.
    over_time_s: float = 0
    # The most CPUs of a node that its jobs may hold together.
    max_cpus_per_node: int | None = None


@dataclass(frozen=True)
class Reservation:
    name: str
    nodes: frozenset[str]
    starts_at: float
    ends_at: float


@dataclass(frozen=True)
class Machine:
    partitions: Mapping[str, Partition]
    reservations: tuple[Reservation, ...] = ()
    # By job and node, for the jobs that share a node.
    holdings: Mapping[str, Mapping[str, Resources]] = field(default_factory=dict)


@dataclass(frozen=True)
class Demand:
    """What a pending job needs of the machine. policies/needs.py says what of each node."""

    # The fewest that will do.
    nodes: int
    partitions: tuple[str, ...]
    # As in Slurm, a memory of zero asks for all of a node's.
    per_node: Resources = Resources()
    max_nodes: int | None = None
    tasks: int = 1
    cpus_per_task: int = 1
    # Whether its tasks may outnumber its CPUs.
    overcommits: bool = False
    max_tasks_per_node: int | None = None
    max_tasks_per_socket: int | None = None
    max_tasks_per_core: int | None = None
    memory_per_cpu_mb: int = 0
    # Where it goes by the partition: the memory for each CPU, and for each node.
    memory_mb_in: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    cpus_per_gpu: int = 0
    memory_per_gpu_mb: int = 0
    gres_per_task: Mapping[str, int] = field(default_factory=dict)
    gres_in_all: Mapping[str, int] = field(default_factory=dict)
    # Whether its deadline leaves time for a node to boot.
    waits_for_boot: bool = False
    waiting_since: float | None = None
    exclusive: bool = True
    # As for a job.
    shares_with: str = ""
    uid: int = 0
    mcs_label: str = ""
    # Whether its CPUs must be those beside its GPUs.
    bound_to_gres: bool = False
    constraint: str = ""
    required: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    contiguous: bool = False
    # A wish, for which Slurm would hold it back for a while.
    max_switches: int | None = None
    time_limit_s: float | None = None
    licenses: Mapping[str, int] = field(default_factory=dict)
