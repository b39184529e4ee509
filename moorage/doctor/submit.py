"""Checks that slurmctld runs the submit module, with the rights that moorage.toml gives now."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moorage.config import Config
from moorage.doctor import files, patience
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.install import layout
from moorage.slurm.plugins import write_submit_module

SUBMIT = Topic("submit")
_LOST = "so flags go unchecked and no job is urgent"
_HOOK = "on the controller, run `moorage install --role controller --hook`"
_COMMENT = re.compile(r"--\[(=*)\[.*?\]\1\]|--[^\n]*", re.DOTALL)
_MODULE = re.compile(rf"""["'](/[^"'\n]*{re.escape(layout.SUBMIT_MODULE.name)})["']""")


def check(host: Host) -> Iterator[Finding]:
    if not (host.live or host.conf.exists):
        return
    listed = [name for name in host.setting("JobSubmitPlugins").split(",") if name]
    runs_lua = bool({"lua", "job_submit/lua"} & set(listed))
    if not runs_lua:
        yield SUBMIT.error(
            f"JobSubmitPlugins does not list lua, {_LOST}",
            f"set JobSubmitPlugins={','.join([*listed, 'lua'])}, and run `scontrol reconfigure`",
        )
    tried = _try_it(host) if runs_lua else None
    if tried:
        yield tried
    if "controller" in host.roles:
        yield from _files(host, is_loaded=bool(tried and tried.level == "ok"))


def _try_it(host: Host) -> Finding | None:
    """A request that the module refuses. It is only a test, so no job is queued either way."""
    if host.live is None or (host.site and not host.site.cluster.enabled):
        return None
    argv = ["sbatch", "--test-only", "--job-name=moorage-doctor", "--ckpt-signal=none", "--wrap=:"]
    ran = patience.run(argv, host.timeout_s, host.environment)
    if "moorage: --ckpt-signal=none" in ran.output:
        return SUBMIT.ok("slurmctld runs the submit module")
    if ran.status == 0:
        fix = f"look for `moorage:` and `job_submit` in slurmctld's log; {_HOOK}"
        return SUBMIT.error(
            f"slurmctld accepts a flag that the submit module refuses, {_LOST}", fix
        )
    if "unrecognized option" in ran.output:
        return SUBMIT.note("not tried, since sbatch here lacks the flags", "try on a login host")
    return SUBMIT.note(
        f"a trial submission ended before it showed anything: {ran.last_words}",
        "run as a user who may submit, with SBATCH_ACCOUNT or SBATCH_PARTITION if need be",
    )


def _files(host: Host, is_loaded: bool) -> Iterator[Finding]:
    script = Path(host.setting("SLURM_CONF") or host.conf.path).with_name("job_submit.lua")
    try:
        named = _MODULE.search(_COMMENT.sub("", files.read(script)))
    except FileNotFoundError:
        yield SUBMIT.error(f"{script} is missing; with lua listed, slurmctld cannot start", _HOOK)
        return
    # The site's script may load it in a way of its own.
    if not named and not (is_loaded and layout.SUBMIT_MODULE.exists()):
        yield SUBMIT.error(f"{script} does not load the submit module", _HOOK)
        return
    module = Path(named[1]) if named else layout.SUBMIT_MODULE
    table = module.with_name(layout.POLICY_TABLE.name)
    by_hand = f"run `moorage config lua {module.parent} && touch {script}`"
    fixes = {module: by_hand, table: by_hand}
    if module == layout.SUBMIT_MODULE:
        fixes = {module: "run `moorage install`", table: "run `moorage install --refresh`"}
    for path, fix in fixes.items():
        if not path.exists():
            yield SUBMIT.error(f"{path} is missing", fix)
            return
        if closed := files.closed_to(path, host.uid("SlurmUser")):
            yield SUBMIT.error(f"SlurmUser cannot read {path}", files.how_to_open(path, closed))
        if weak := files.open_to_change(path, host.trusted):
            text = f"others can change {weak}, and so run code in slurmctld"
            yield SUBMIT.error(text, files.how_to_protect(path, weak))
    if host.site is None:
        return
    fresh = _fresh(host.site)
    if files.read(module) != fresh[layout.SUBMIT_MODULE.name]:
        yield SUBMIT.warning(f"{module} is not this Moorage's", fixes[module])
    changed_at = max(int(path.stat().st_mtime) for path in fixes)
    started_at = host.setting("BOOT_TIME")
    if files.read(table) != fresh[table.name]:
        yield SUBMIT.error(f"{table} is stale: {host.config_path} gives other rights", fixes[table])
    elif started_at.isdecimal() and changed_at > max(int(started_at), script.stat().st_mtime):
        text = f"{table} or its module changed after slurmctld last had reason to read them"
        yield SUBMIT.warning(text, f"touch {script}")
    else:
        yield SUBMIT.ok(f"{table} matches moorage.toml")


def _fresh(site: Config) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="moorage-doctor-") as folder:
        write_submit_module(Path(folder), site)
        return {path.name: files.read(path) for path in Path(folder).iterdir()}
