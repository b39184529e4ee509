"""Settings of moorage.toml that are each valid, but cannot do what they seem meant to."""

from collections.abc import Iterator
from dataclasses import dataclass

from moorage.config import Config
from moorage.policies.rights import ANY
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
    yield from _sharing(site)


def _sharing(site: Config) -> Iterator[Doubt]:
    gpus = site.gpus
    for index, model in enumerate(site.gpu_model):
        key = ("gpu_model", index, "partitions")
        if not model.partitions:
            fix = "give names, or take the key out to allow any"
            yield Doubt(key, "an empty list gives this model to no job", fix)
        for name in model.partitions:
            if name not in (ANY, *gpus.partitions):
                fix = "add it to gpus.partitions, or correct the name"
                yield Doubt(key, f"GPUs are not shared in {name}", fix)
    for name in gpus.partitions:
        if not any(model.is_in(name) for model in site.gpu_model):
            text = f"no gpu_model is in {name}, so every share is refused there"
            yield Doubt(("gpus", "partitions"), text, "add it to a model's partitions")
    if gpus.mps_dir and "mps" not in gpus.means:
        fix = 'add "mps" to gpus.means, or take the key out'
        yield Doubt(("gpus", "mps_dir"), "jobs are sent to MPS, which then limits none", fix)
    if gpus.means == ("mps",) and not gpus.mps_dir:
        text = "MPS is the only one, and has no folder, so shares are only watched"
        yield Doubt(("gpus", "means"), text, "set gpus.mps_dir")
    if site.pairing.mode == "enforce" and (not site.gpu_model or gpus.mode == "off"):
        fix = "switch gpus.mode on" if site.gpu_model else "add gpus.partitions and a [[gpu_model]]"
        yield Doubt(("pairing", "mode"), "no GPU is shared, so there are no pairs", fix)
