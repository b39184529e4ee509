"""Checks moorage.toml against the live Slurm configuration."""

import pwd
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from moorage.config import Config, uid_of
from moorage.doctor import files
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import CONFIG, SLURM, Host
from moorage.doctor.settings import doubts
from moorage.errors import MoorageError
from moorage.policies.rights import ANY
from moorage.slurm.values import hostlist
from moorage.toml.faults import dotted, nearest

USERS, PARTITIONS, ACCOUNTING = Topic("users"), Topic("partitions"), Topic("accounting")
TIMING, PREEMPTION = Topic("timing"), Topic("preemption")
_OLDEST = "22.05"
# As the planner counts them: the least time for a kill, and slurmd's time to notice one.
_MIN_KILL_WAIT_S, _KILL_POLL_S = 5, 3


def configuration(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None:
        return
    yield CONFIG.ok(f'{host.config_path} is valid; preemption.mode is "{site.preemption.mode}"')
    if not site.cluster.enabled:
        yield CONFIG.note("Moorage is switched off", "set cluster.enabled = true to switch it on")
    for doubt in doubts(site):
        yield CONFIG.warning(f"{dotted(doubt.key)}: {doubt.text}", doubt.fix)
    if closed := files.closed_to(host.config_path, None):
        text = f"users cannot read {host.config_path}, so `moorage status` and `why` fail for them"
        yield CONFIG.warning(text, files.how_to_open(host.config_path, closed))
    if weak := files.open_to_change(host.config_path, host.trusted):
        text = f"others can change {weak}, and so make themselves urgent"
        yield CONFIG.error(text, files.how_to_protect(host.config_path, weak))


def release_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def versions(host: Host) -> Iterator[Finding]:
    if host.live is None:
        return
    version = host.setting("SLURM_VERSION")
    if release_of(version) < _OLDEST:
        yield SLURM.error(f"slurmctld is Slurm {version}", f"upgrade to {_OLDEST} or later")
    else:
        yield SLURM.ok(f"slurmctld answers, and is Slurm {version}")
    by_release = defaultdict(list)
    for name, row in (host.nodes or {}).items():
        if row.get("Version", "")[:1].isdecimal():
            by_release[release_of(row["Version"])].append(name)
    for release, names in sorted(by_release.items()):
        if release != release_of(version):
            text = (
                f"slurmd is {release} on {hostlist(names)}, where the plugin must be built for that"
            )
            yield SLURM.note(text, "run `moorage doctor` there")


def users(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None or not (host.live or host.conf.exists):
        return
    for key, theirs in (("slurm_user", "SlurmUser"), ("slurmd_user", "SlurmdUser")):
        ours, name = getattr(site.cluster, key), host.setting(theirs).partition("(")[0] or "root"
        try:
            if uid_of(ours) == host.uid(theirs):
                yield USERS.ok(f"cluster.{key} is {theirs}, {name}")
                continue
            text = f"cluster.{key} is {ours}, but {theirs} is {host.setting(theirs) or name}"
        except MoorageError:
            text = f"cluster.{key} is {ours}, whom this host does not know"
        fix = f'set cluster.{key} = "{name}", and give that user the same uid on every host'
        yield USERS.error(text, fix)
    for key, name in _names(site, "users") if "controller" in host.roles else ():
        try:
            pwd.getpwnam(name)
        except KeyError:
            yield USERS.warning(f"{key} names {name}, who is no user", "correct or remove the name")


def partitions(host: Host) -> Iterator[Finding]:
    if host.site and host.partitions is not None:
        names = _names(host.site, "partitions")
        yield from _existing(PARTITIONS, names, "partition", host.partitions)


def accounting(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None or host.live is None:
        return
    enforced = host.setting("AccountingStorageEnforce") or "none"
    has_database = host.setting("AccountingStorageType").endswith("slurmdbd")
    for field, noun, needed in (("accounts", "account", "associations"), ("qos", "QOS", "qos")):
        names = _names(site, field)
        rules = dict.fromkeys(key for key, _ in names if key.startswith("urgent"))
        if rules and needed not in enforced:
            yield ACCOUNTING.error(
                f"{', '.join(rules)} can match no job: with AccountingStorageEnforce={enforced} "
                f"anyone can claim any {noun}",
                f"add {needed} to AccountingStorageEnforce (it needs slurmdbd), or name users",
            )
        elif names and not has_database:
            text = "victims.qos names a QOS, but jobs have none without slurmdbd"
            yield ACCOUNTING.error(text, "take victims.qos out, or set up accounting")
        elif names and host.hides(field):
            yield ACCOUNTING.note("PrivateData hides accounts from you", "run as root")
        elif names:
            argv = ("sacctmgr", "--noheader", "--parsable2", "show", noun.lower())
            column = "name" if field == "qos" else "account"
            try:
                known = host.commands.run(*argv, f"format={column}")
            except MoorageError as error:
                yield ACCOUNTING.warning(f"cannot list each {noun}: {error}", "see slurmdbd's log")
                continue
            # Slurm ignores their case.
            lowered = [(key, name.lower()) for key, name in names]
            yield from _existing(ACCOUNTING, lowered, noun, known.lower().splitlines())


def timing(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None or host.live is None:
        return
    lease_s, unkillable_s = site.preemption.lease, host.seconds("UnkillableStepTimeout")
    if lease_s > unkillable_s:
        yield TIMING.error(
            f"preemption.lease ({lease_s:g} s) is over UnkillableStepTimeout ({unkillable_s} s), "
            "so an exit that is held could drain its node",
            f"set UnkillableStepTimeout={lease_s:.0f} or more, or shorten the lease",
        )
    kill_s = host.seconds("KillWait")
    clear_s = max(kill_s, _MIN_KILL_WAIT_S) + _KILL_POLL_S + site.preemption.launch_time
    yield TIMING.ok(f"with KillWait={kill_s}, clearing nodes takes {clear_s:g} s of each deadline")
    for index, rule in enumerate(site.urgent):
        if rule.min_deadline <= clear_s:
            # Without the key, the site has promised nothing.
            say = TIMING.warning if rule.min_deadline else TIMING.note
            yield say(
                f"urgent[{index}] allows deadlines of {clear_s:g} s or less, which leave victims "
                "no time to save",
                f'set its min_deadline to "{clear_s + site.saves.default_time:.0f}s" or more',
            )


def preemption(host: Host) -> Iterator[Finding]:
    if (site := host.site) is None or host.live is None or site.preemption.mode == "off":
        return
    order = host.setting("SchedulerType"), host.setting("PriorityType")
    if order == ("sched/builtin", "priority/basic"):
        yield PREEMPTION.error(
            "sched/builtin with priority/basic starts jobs strictly in order, so an urgent job "
            "waits behind the queue even after its victims have gone",
            "set SchedulerType=sched/backfill or PriorityType=priority/multifactor",
        )
    if host.setting("JobRequeue") == "0":
        fate = "cancelled when evicted" if site.victims.may_cancel else "never victims"
        yield PREEMPTION.warning(
            f"JobRequeue=0: jobs without --requeue or a --ckpt flag are {fate}",
            "set JobRequeue=1; users can still give --no-requeue",
        )
    kind, mode = host.setting("PreemptType") or "preempt/none", host.setting("PreemptMode")
    if kind != "preempt/none":
        yield PREEMPTION.warning(
            f"Slurm preempts too ({kind}, {mode}): its victims get no notice, and it may act first",
            "give urgent jobs no partition or QOS that preempts, or set PreemptType=preempt/none",
        )
    elif "GANG" in mode:
        text = "PreemptMode=GANG suspends jobs, and a suspended job is never a victim"
        yield PREEMPTION.warning(text, "keep gang scheduling out of victims.partitions")
    else:
        yield PREEMPTION.ok("Slurm's own preemption is off")


def _names(site: Config, field: str) -> list[tuple[str, str]]:
    """Each with the key that gives it."""
    sections = {f"urgent[{i}]": rule for i, rule in enumerate(site.urgent)}
    return [
        (f"{section}.{field}", name)
        for section, rule in {**sections, "victims": site.victims, "gpus": site.gpus}.items()
        for name in getattr(rule, field, None) or ()
        if name != ANY
    ]


def _existing(
    topic: Topic, names: Collection[tuple[str, str]], noun: str, known: Iterable[str]
) -> Iterator[Finding]:
    valid = set(filter(None, known))
    missing = [(key, name) for key, name in names if name not in valid]
    for key, name in missing:
        close = nearest(name, valid)
        fix = f"did you mean {close}?" if close else f"choose from {', '.join(sorted(valid))}"
        yield topic.error(f"{key} names {name}, and Slurm has no such {noun}", fix)
    if names and not missing:
        yield topic.ok(f"each {noun} that moorage.toml names exists")
