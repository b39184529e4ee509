"""What the node's kernel offers, and whether memory is set aside for the pools."""

import os
import re
from collections.abc import Iterator

from moorage.doctor import files
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.units import format_size

KERNEL, MEMORY = Topic("kernel"), Topic("memory")
# Each by the path that shows it, with what brings it.
_OPTIONAL = {
    "cgroup v2": ("sys/fs/cgroup/cgroup.controllers", "systemd.unified_cgroup_hierarchy=1"),
    "DAMON": ("sys/kernel/mm/damon", "CONFIG_DAMON_SYSFS"),
    "idle page tracking": ("sys/kernel/mm/page_idle", "CONFIG_IDLE_PAGE_TRACKING"),
    "weighted interleave": ("sys/kernel/mm/mempolicy/weighted_interleave", "Linux 6.9"),
}


def features(host: Host) -> Iterator[Finding]:
    try:
        os.close(os.memfd_create("moorage-doctor", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
    except OSError as error:
        fix = "allow memfd_create; look for a seccomp filter, and at vm.memfd_noexec"
        yield KERNEL.error(f"no memfd ({error.strerror}), so no checkpoint can be captured", fix)
    else:
        yield KERNEL.ok(f"Linux {os.uname().release} has memfd, which pools need")
    present = [name for name, (path, _) in _OPTIONAL.items() if (host.root / path).exists()]
    if present:
        yield KERNEL.ok(f"it also has {', '.join(present)}")
    if absent := [f"{name} ({how})" for name, (_, how) in _OPTIONAL.items() if name not in present]:
        yield KERNEL.note(f"it lacks {', '.join(absent)}; only --mem-tier and --gpu-mem can gain")


def memory(host: Host) -> Iterator[Finding]:
    row = (host.nodes or {}).get(host.node)
    if host.nodes is not None and row is None:
        yield MEMORY.warning(f"Slurm has no node {host.node}", "give its name with --name")
    total = re.search(r"MemTotal:\s*(\d+)", files.value(host.root / "proc/meminfo"))
    if (site := host.site) is None or row is None or total is None:
        return
    total_mb, real_mb = int(total[1]) >> 10, int(row["RealMemory"])
    reserved_mb = int(row.get("MemSpecLimit", 0))
    aside_mb = max(0, total_mb - real_mb + reserved_mb)
    behind = site.flush_behind.memory if site.flush_behind.mode == "enforce" else 0
    pools = site.node.pool_per_node + behind
    keys = "node.pool_per_node" + " and flush_behind.memory" * bool(behind)
    text = f"pools may take {format_size(pools)} ({keys})"
    if "MEMORY" not in host.setting("SelectTypeParameters").upper():
        yield MEMORY.note(
            f"{text}, and Slurm does not count memory, so none is set aside for them",
            "use CR_Core_Memory with MemSpecLimit, or tell users to leave that much free",
        )
    elif aside_mb < pools >> 20:
        limit_mb = reserved_mb + (pools >> 20) - aside_mb
        raise_it = f"set MemSpecLimit={limit_mb} or more for {host.node}, or "
        yield MEMORY.warning(
            f"{text}, but Slurm keeps only {format_size(aside_mb << 20)} from jobs, so a full "
            "node can run out of memory",
            f"{raise_it if limit_mb < real_mb else ''}lower {keys}",
        )
    else:
        yield MEMORY.ok(f"{text}, and Slurm keeps {format_size(aside_mb << 20)} from jobs")
