"""Checks that Slurm's shards are what the submit module takes them for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from moorage.config import Config
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.slurm.commands import Row
from moorage.slurm.values import counts, hostlist, node_names

SHARES = Topic("shares")
# By Slurm's changelog, the first release that gives out no GPU both whole and in shards.
_KEEPS_APART = (23, 11, 5)
_HAS_LEAST_LOADED = (23, 11, 0)


def check(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None or not site.shares_gpus or host.live is None:
        return
    found = [*_settings(host, site), *_partitions(host, site)]
    if host.nodes is not None:
        nodes = {name: row for name, row in host.nodes.items() if _sharing(site, row)}
        found += [*_shards(site, nodes), *_models(host, site, nodes), *_untyped(host, site, nodes)]
        found += _whole_gpus(host, site, nodes)
        if nodes and not any(finding.level == "error" for finding in found):
            yield SHARES.ok(f"the shards of {hostlist(nodes)} fit gpu_model")
    yield from found


def shards_by_type(row: Row) -> dict[str, int]:
    """In lower case. Shards have their GPUs' type, which Slurm shows once the node has been up."""
    gres = counts(row.get("Gres", "").lower())
    typed = {key[6:]: count for key, count in gres.items() if key.startswith("shard:") and count}
    if typed or not gres["shard"]:
        return typed
    types = [key[4:] for key in gres if key.startswith("gpu:")]
    return {types[0] if len(types) == 1 else "": gres["shard"]}


def _settings(host: Host, site: Config) -> Iterator[Finding]:
    if not (select := host.setting("SelectType")).endswith("cons_tres"):
        yield SHARES.error(f"{select} cannot schedule shards", "set SelectType=select/cons_tres")
    listed = [name for name in host.setting("GresTypes").split(",") if name]
    if absent := [name for name in ("gpu", "shard") if name not in listed]:
        fix = f"set GresTypes={','.join([*listed, *absent])}, and restart Slurm's daemons"
        yield SHARES.error(f"GresTypes lacks {' and '.join(absent)}", fix)
    if "cgroup" not in host.setting("TaskPlugin") or host.setting("ConstrainDevices") == "no":
        yield SHARES.warning(
            "devices are not constrained, so a job can use a GPU that is not its own",
            "add task/cgroup to TaskPlugin, and set ConstrainDevices=yes in cgroup.conf",
        )
    spreads = "LL_SHARED_GRES" in host.setting("SelectTypeParameters").upper()
    if site.pairing.mode == "enforce" and _version(host) >= _HAS_LEAST_LOADED and not spreads:
        yield SHARES.note(
            "Slurm fills a node's first GPU before it uses an idle one, and Moorage chooses only "
            "the node",
            "add LL_SHARED_GRES to SelectTypeParameters",
        )


def _partitions(host: Host, site: Config) -> Iterator[Finding]:
    for name in site.gpus.partitions:
        row = (host.partitions or {}).get(name, {})
        # The second is how the newest releases show it.
        for key in ("OverSubscribe", "Exclusive"):
            if row.get(key) in ("EXCLUSIVE", "NODE", "TOPO"):
                text = f"partition {name} gives each job a whole node, so no GPU is shared"
                yield SHARES.error(text, f"take {key}={row[key]} off it")


def _shards(site: Config, nodes: Mapping[str, Row]) -> Iterator[Finding]:
    """One finding for all the nodes that have the same fault."""
    having = defaultdict(list)
    for name, row in nodes.items():
        for finding in _node_faults(site, row):
            having[finding].append(name)
    for finding, names in having.items():
        text = f"{hostlist(names)}: {finding.text}"
        yield Finding(finding.check, finding.level, text, finding.fix)


def _node_faults(site: Config, row: Row) -> Iterator[Finding]:
    gres, partitions = counts(row.get("Gres", "").lower()), _sharing(site, row)
    models = {model.type.lower(): model for model in site.gpu_model}
    if not gres["shard"]:
        # Nobody can have such GPUs through that partition.
        say = SHARES.error if gres["gpu"] and site.gpus.shares_only else SHARES.warning
        yield say(
            f"no shards, though in partition {partitions[0]}",
            "add shard:TYPE:COUNT to Gres and shards to gres.conf, or take it out of the partition",
        )
    for kind, count in shards_by_type(row).items():
        if (model := models.get(kind)) is None:
            yield SHARES.error(
                f"shards of {f'type {kind}' if kind else 'no type'}, which is no gpu_model, so a "
                "job there may get less memory than it asked for",
                "add a [[gpu_model]] for it" if kind else "name the type in Gres and gres.conf",
            )
            continue
        for partition in partitions:
            if not model.is_in(partition):
                yield SHARES.error(
                    f"{kind} is in partition {partition}, where shards are not counted for it",
                    f"add {partition} to that gpu_model's partitions",
                )
        gpus = gres[f"gpu:{kind}"] or gres["gpu"]
        if count % model.shards or count > gpus * model.shards:
            yield SHARES.error(
                f"{count} shards on {gpus} x {kind}, but gpu_model gives each {model.shards}",
                f"write shard:{model.type}:{gpus * model.shards} in Gres and match it in "
                "gres.conf, or correct gpu_model.shards",
            )


def _models(host: Host, site: Config, nodes: Mapping[str, Row]) -> Iterator[Finding]:
    present = {
        (kind, partition)
        for row in nodes.values()
        for kind in shards_by_type(row)
        for partition in _sharing(site, row)
    }
    # The partitions check names those that Slurm lacks.
    known = [name for name in site.gpus.partitions if name in (host.partitions or {name: {}})]
    for model in site.gpu_model:
        has = [name for name in known if (model.type.lower(), name) in present]
        if lacking := [name for name in known if model.is_in(name) and name not in has]:
            fix = "give its nodes shards of that type, or take the [[gpu_model]] out"
            if has:
                fix = f"set that gpu_model's partitions to {', '.join(has)}"
            yield SHARES.error(
                f"no node of partition {', '.join(lacking)} has shards of {model.type}, which the "
                "submit module may choose there",
                fix,
            )


def _untyped(host: Host, site: Config, nodes: Mapping[str, Row]) -> Iterator[Finding]:
    """The controller shows the type whether or not slurm.conf has it."""
    names = []
    for listed, gres in host.conf.node_gres.items():
        found = counts(gres.lower())
        if found["shard"] > sum(n for key, n in found.items() if key.startswith("shard:")):
            names += [name for name in node_names(listed) if name in nodes]
    if names:
        # With one model, only a user ever names it.
        say = SHARES.error if len(site.gpu_model) > 1 else SHARES.warning
        yield say(
            f"{hostlist(names)}: slurm.conf gives shards no type, so every srun fails in a job "
            "whose request names the model",
            "write Gres=gpu:TYPE:COUNT,shard:TYPE:COUNT, and `Name=shard Type=TYPE` in gres.conf",
        )


def _whole_gpus(host: Host, site: Config, nodes: Mapping[str, Row]) -> Iterator[Finding]:
    if _version(host) >= _KEEPS_APART:
        return
    text = f"Slurm {host.setting('SLURM_VERSION')} gives a shared GPU to a job that wants it whole"
    upgrade = f"or upgrade to {'.'.join(map(str, _KEEPS_APART))} or later"
    if not site.gpus.shares_only:
        yield SHARES.error(text, f"set gpus.shares_only = true, {upgrade}")
    outside = defaultdict(list)
    for name, row in nodes.items():
        for partition in _partitions_of(row) if shards_by_type(row) else ():
            if partition not in site.gpus.partitions:
                outside[partition].append(name)
    for partition, names in outside.items():
        yield SHARES.error(
            f"{text}, which one in partition {partition} can ask of {hostlist(names)}",
            f"take {hostlist(names)} out of {partition}, {upgrade}",
        )


def _partitions_of(row: Row) -> list[str]:
    return [name for name in row.get("Partitions", "").split(",") if name]


def _sharing(site: Config, row: Row) -> list[str]:
    return [name for name in _partitions_of(row) if name in site.gpus.partitions]


def _version(host: Host) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", host.setting("SLURM_VERSION"))[:3]))
