"""Settings of moorage.toml that are each valid, but cannot do what they seem meant to."""

from collections.abc import Iterator
from dataclasses import dataclass

from moorage.config import Config
from moorage.toml.faults import KeyPath
from moorage.units import format_size


@dataclass(frozen=True)
class Doubt:
    key: KeyPath
    text: str
    fix: str


def doubts(site: Config) -> Iterator[Doubt]:
    if site.preemption.mode == "enforce" and not site.urgent:
        yield Doubt(("preemption", "mode"), "nobody may be urgent", "add an [[urgent]] rule")
    if site.preemption.mode != "off" and site.urgent:
        for key in ("partitions", "qos"):
            if not getattr(site.victims, key):
                yield Doubt(("victims", key), "no job may be a victim", f"name some {key}")
    for index, rule in enumerate(site.urgent):
        for key in ("users", "accounts", "qos", "partitions"):
            if getattr(rule, key) == ():
                fix = "give names, or take the key out to allow any"
                yield Doubt(("urgent", index, key), "an empty list matches no job", fix)
    node, containers = site.node, site.containers
    for key in ("pool_per_user", "pool_per_node"):
        if 0 < getattr(node, key) < node.pool:
            text = f"under one node.pool ({format_size(node.pool)}), so no flusher outlives its job"
            yield Doubt(("node", key), text, "raise it, or lower node.pool")
    if site.saves.default_time > site.saves.max_time:
        text = "over saves.max_time, which caps it"
        yield Doubt(("saves", "default_time"), text, "lower it, or raise saves.max_time")
    if containers.staging == "enforce" and not (containers.cache and containers.cache_per_user):
        text = "the cache has no room, so no image is staged"
        yield Doubt(
            ("containers", "staging"), text, "give containers.cache and cache_per_user a size"
        )
