"""Checks that a node's GPUs can be shared, and says what can hold a job to its share."""

import sys
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from moorage.config import Config
from moorage.doctor import daemons, nvml_probe, patience
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.doctor.nvml_probe import Gpu, Report
from moorage.doctor.shares import shards_by_type
from moorage.install import layout
from moorage.install.units import gpu_right_missing_from
from moorage.protocol import mps
from moorage.units import format_size

LIMITS = Topic("limits")


def check(host: Host) -> Iterator[Finding]:
    shards = shards_by_type((host.nodes or {}).get(host.node, {}))
    if (site := host.site) is None or not site.shares_gpus or not shards:
        return
    if right := gpu_right_missing_from(daemons.node_unit(host), site):
        fix = "run `moorage install`, and restart the daemon; docs/units.md has the lines"
        yield LIMITS.error(f"{layout.NODE_UNIT.name} does not allow {right}", fix)
    argv = [sys.executable, "-I", "-m", nvml_probe.__name__]
    ran = patience.run(argv, host.timeout_s, host.environment)
    if ran.status != 0:
        yield LIMITS.error(
            f"NVML fails, so no share is watched: {ran.last_words}",
            "see `dmesg` and `nvidia-smi`, and that `ldconfig -p` lists libnvidia-ml.so.1",
        )
        return
    # The library may print warnings of its own.
    said = next(line for line in ran.output.splitlines() if line.startswith("{"))
    report = msgspec.json.decode(said, type=Report)
    for gpu in report.gpus:
        if gpu.fault:
            yield LIMITS.error(f"NVML cannot read GPU {gpu.index}: {gpu.fault}", "see `dmesg`")
    yield from _memory(site, shards, [gpu for gpu in report.gpus if not gpu.fault])
    yield from _compute_mode(site, report)
    yield from _means(host, site, report)


def _memory(site: Config, shards: Mapping[str, int], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """NVML does not know Slurm's types, so the largest model is set against the largest GPU."""
    models = [
        model
        for model in sorted(site.gpu_model, key=lambda model: model.memory)
        for _ in range(shards.get(model.type.lower(), 0) // model.shards)
    ]
    # A job may be shown only some of the GPUs.
    models = models[: len(gpus)]
    largest = sorted(gpus, key=lambda gpu: gpu.usable_bytes)[len(gpus) - len(models) :]
    for model in dict.fromkeys(models):
        gpu = largest[models.index(model)]
        text = f"the shards of one {model.type} stand for {format_size(model.memory)}"
        usable = f"{gpu.name} has {format_size(gpu.usable_bytes)} for jobs"
        if model.memory > gpu.usable_bytes:
            fix = f'lower its gpu_model.memory to "{gpu.usable_bytes >> 20}M" or less'
            yield LIMITS.error(f"{text}, but {usable}", fix)
        else:
            spare = format_size(gpu.usable_bytes - model.memory)
            yield LIMITS.ok(f"{text}, and {usable}, which leaves {spare} for leases")


def _compute_mode(site: Config, report: Report) -> Iterator[Finding]:
    """Under MPS the server is the GPU's one process."""
    indices = ",".join(str(gpu.index) for gpu in report.gpus if gpu.is_exclusive)
    if indices and not site.gpus.mps_dir:
        yield LIMITS.error(
            f"the compute mode of GPU {indices} lets no second process in",
            f"run `nvidia-smi -i {indices} -c DEFAULT`, at each boot",
        )


def _means(host: Host, site: Config, report: Report) -> Iterator[Finding]:
    terms, absent = site.gpus, set()
    if "driver" in terms.means and (lack := _driver_lacks(host, report)):
        absent.add("driver")
        yield LIMITS.note(f"the driver cannot limit a job: {lack[0]}", lack[1])
    if not terms.mps_dir:
        absent.add("mps")
    elif "mps" in terms.means and mps.is_running(terms.mps_dir):
        yield LIMITS.note(
            f"MPS answers in {terms.mps_dir}; an ordinary server serves one user at a time, and "
            "other users' jobs wait",
            "start nvidia-cuda-mps-control with -multiuser-server, if you have not",
        )
    elif "mps" in terms.means:
        absent.add("mps")
        yield LIMITS.warning(
            f"no MPS control daemon answers in {terms.mps_dir}, so MPS limits no job",
            "start one with that CUDA_MPS_PIPE_DIRECTORY, or take gpus.mps_dir out",
        )
    means = [name for name in ("driver", "mps", "allocator") if name in {*terms.means} - absent]
    verb = "are held" if terms.mode == "enforce" else 'would be held, with gpus.mode = "enforce",'
    yield LIMITS.ok(f"shares {verb} by: {', '.join([*means, 'watch'])}")


def _driver_lacks(host: Host, report: Report) -> tuple[str, str] | None:
    """What is missing, and its fix."""
    if not report.driver_limits:
        return "it has no limits for cgroups", "upgrade it when you can"
    if not report.bindings_limit:
        return "this nvidia-ml-py is too old", "upgrade it in Moorage's environment"
    has_cgroups = "cgroup" in host.setting("ProctrackType") + host.setting("TaskPlugin")
    is_unified = (host.root / "sys/fs/cgroup/cgroup.controllers").exists()
    if not (has_cgroups and is_unified) or host.setting("CgroupPlugin").endswith("v1"):
        fix = "boot with cgroup v2, and set ProctrackType=proctrack/cgroup"
        return "Slurm does not keep jobs in cgroup v2", fix
    return None
