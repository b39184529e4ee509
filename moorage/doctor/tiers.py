"""Reports the node's kinds of memory, the tiers that Moorage makes of them, and the steering."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from moorage import numa
from moorage.config import Config
from moorage.doctor import files
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.policies.tiers import Kind, Memory, kind_of
from moorage.units import format_size, parse_numbers

TIERS, STEERING = Topic("tiers"), Topic("steering")
_NAMES: dict[Kind, str] = {
    "dram": "DRAM",
    "high-bandwidth": "high-bandwidth memory",
    "slow": "slower memory",
    "device": "a GPU's or another device's memory",
    "unknown": "memory of unknown speed",
}


def check(host: Host) -> Iterator[Finding]:
    memories = numa.memories(host.root)
    if not any(memory.size_bytes for memory in memories):
        yield TIERS.note("the kernel shows no NUMA nodes")
        return
    yield from _kinds(memories)
    if host.site and host.site.tiers.mode != "off":
        yield from _layout(host, host.site, memories)


def steering(host: Host) -> Iterator[Finding]:
    if host.site is None or host.nodes is None or host.site.tiers.mode == "off":
        return
    for kind, feature in host.site.tier_steering.features().items():
        count = sum(feature in _features(row) for row in host.nodes.values())
        if count:
            yield STEERING.ok(f"{kind} jobs go to {feature}, which {count} of the nodes have")
        else:
            yield STEERING.error(
                f"no node has the feature {feature}, so enforcing refuses --mem-tier={kind}",
                f"add Features={feature} to the nodes that suit it, or change tier_steering.{kind}",
            )


def _kinds(memories: Sequence[Memory]) -> Iterator[Finding]:
    kinds = defaultdict(list)
    for memory in memories:
        if memory.size_bytes:
            kinds[kind_of(memory, memories)].append(memory)
    dram_tier = max((memory.kernel_tier or 0 for memory in memories if memory.cpus), default=0)
    for kind, members in kinds.items():
        first, size = members[0], format_size(sum(memory.size_bytes for memory in members))
        numbers = ", ".join(str(memory.node) for memory in members)
        text = f"NUMA node{'s' * (len(members) > 1)} {numbers}: {size} of {_NAMES[kind]}"
        if first.latency_ns and first.mb_per_s:
            text += f" ({first.latency_ns} ns, {first.mb_per_s / 1000:.0f} GB/s)"
        ranks = {memory.kernel_tier for memory in members if memory.kernel_tier is not None}
        if kind == "unknown":
            fix = "turn on HMAT in the firmware, or name it in a [[tier_layout]]"
            yield TIERS.note(f"{text}, without CPUs; it is not taken for a slow tier", fix)
        elif kind == "slow" and ranks and min(ranks) <= dram_tier:
            fix = (
                "for jobs without --mem-tier, use a newer kernel, such as 6.12, which goes by HMAT"
            )
            yield TIERS.note(f"{text}, which the kernel puts in DRAM's tier", fix)
        elif kind in ("high-bandwidth", "device") and ranks and max(ranks) > dram_tier:
            fix = "keep /sys/kernel/mm/numa/demotion_enabled false, or cold pages will fill it"
            yield TIERS.note(f"{text}, which the kernel ranks below DRAM", fix)
        else:
            yield TIERS.ok(text)


def _layout(host: Host, site: Config, memories: Sequence[Memory]) -> Iterator[Finding]:
    if layout := site.tier_layout_of(host.node):
        named = frozenset().union(*map(parse_numbers, layout.nodes))
        if absent := sorted(named - {memory.node for memory in memories if memory.size_bytes}):
            yield TIERS.warning(
                f"tier_layout names NUMA node {absent[0]}, which has no memory here",
                "bring it online, as with `daxctl reconfigure-device`, or correct the layout",
            )
    levels = numa.tiers_of(site, host.node, host.root).levels
    wanted = {site.tier_steering.bandwidth, site.tier_steering.capacity}
    if len(levels) < 2:
        for feature in wanted & _features((host.nodes or {}).get(host.node, {})):
            fix = "bring its slow memory online, name it in a [[tier_layout]], or drop the feature"
            yield TIERS.warning(f"jobs are steered here by {feature}, but it has one tier", fix)
        return
    order = "; ".join(", ".join(map(str, nodes)) for nodes in levels)
    yield TIERS.ok(f"{len(levels)} tiers, of NUMA nodes {order}")
    if files.value(host.root / "proc/sys/vm/zone_reclaim_mode") not in ("", "0"):
        text = "vm.zone_reclaim_mode is on, so a full tier is reclaimed before the next is used"
        yield TIERS.warning(text, "set vm.zone_reclaim_mode=0")
    if site.tiers.heat == "auto" and not (host.root / "sys/kernel/mm/damon/admin").exists():
        if (host.root / "sys/kernel/mm/page_idle").exists():
            fix = "allow the node daemon CAP_SYS_ADMIN, as docs/units.md shows"
            yield TIERS.note("without DAMON, heat is best taken from idle page tracking", fix)
        else:
            fix = "use a kernel from 6.2 on that has CONFIG_DAMON_SYSFS"
            yield TIERS.note(
                "heat comes from writes alone, so data that is read is not placed", fix
            )


def _features(row: dict[str, str]) -> set[str]:
    return set(row.get("AvailableFeatures", "").split(","))
