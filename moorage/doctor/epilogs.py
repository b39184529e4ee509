"""Looks through the site's node scripts for what would kill a flusher.

A flusher is the job's user's, and outlives the job, so it looks like a stray process.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from moorage.doctor import files, scripts
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.units import format_count

EPILOGS = Topic("epilogs")
# The next job's prolog runs while the last one's flusher writes.
_KEYS = ("Epilog", "TaskEpilog", "Prolog", "HealthCheckProgram")
_MAX_SCRIPTS = 200
_NOT_THE_SITES = re.compile(r"/(proc|sys|dev|bin|usr/bin|tmp/\*|home/\*)(/|$)")
_SCRATCH = re.compile(r"/(dev/shm|tmp|var/tmp|scratch|local\w*|mnt/(local|nvme)\w*)(/|$)")
_ROGUE_CHECK = re.compile(r"\bcheck_ps_(?:unauth_users|userproc_lineage)\b(.*)")
SPARING_LINE = 'grep -qs moorage-node "/proc/$pid/cgroup" && continue'
_SPARE = f"kill in a loop over those pids, and begin it with: {SPARING_LINE}"


def check(host: Host) -> Iterator[Finding]:
    queue: deque[Path] = deque()
    found = []
    for key in _KEYS:
        # slurmd goes by its own slurm.conf, which it may not have read yet.
        for name in dict.fromkeys([*host.settings(key), *host.conf.settings.get(key.lower(), [])]):
            pattern = str(host.conf.path.parent / name.replace("%n", host.node))
            queue += (matches := _expanded(pattern, folders=True))
            if name and not matches:
                text = f"{key}={name} matches nothing that you can see"
                found.append(EPILOGS.note(text, "correct it, or run as root"))
    named, seen = set(queue), set[Path]()
    while queue and len(seen) < _MAX_SCRIPTS:
        if (path := queue.popleft()).resolve() not in seen:
            seen.add(path.resolve())
            found += _script(host, path, queue, path in named)
    if queue:
        found.append(EPILOGS.note(f"only {_MAX_SCRIPTS} files were read", f"read {queue[0]} too"))
    yield from found
    if (host.live or host.conf.exists) and all(each.level == "note" for each in found):
        read = f"no kill of a flusher was seen in {format_count(len(seen), 'file')}"
        yield EPILOGS.ok(read if seen else "no epilog, prolog or health check was found")


def _expanded(pattern: str, folders: bool) -> list[Path]:
    paths = []
    for name in sorted(glob.glob(pattern))[:_MAX_SCRIPTS]:
        if not os.path.isdir(name):
            paths.append(Path(name))
        elif folders:
            paths += _expanded(f"{glob.escape(name)}/*", folders=False)
    return paths


def _script(host: Host, path: Path, queue: deque[Path], is_named: bool) -> Iterator[Finding]:
    if re.fullmatch(r"nhc(-\w+)?", path.name):
        # NHC's own code is full of kills; its configuration says which apply.
        context = "nhc" if path.name == "nhc-wrapper" else path.name
        queue += _expanded(str(host.root / f"etc/nhc/{context}.conf"), folders=False)
        return
    try:
        text = files.read(path)
    except OSError as error:
        if is_named or isinstance(error, PermissionError):
            fix = "run as root" if isinstance(error, PermissionError) else "check it yourself"
            yield EPILOGS.note(f"{path} was not read: {error.strerror}", fix)
        return
    if "\0" in text:
        if is_named:
            yield EPILOGS.note(f"{path} is not text", "check that it spares users' processes")
        return
    lines = scripts.live_lines(text, path)
    acts = list(scripts.acts(lines))
    for act in acts:
        if finding := _judge(host, f"{path}:{act.number}: `{act.line[:120]}`", act):
            yield finding
    wiping = {act.number for act in acts if act.harm == "wipes"}
    for number, line in lines:
        if rogue := _ROGUE_CHECK.search(line):
            yield from _rogue_check(host, f"{path}:{number}: `{line}`", rogue[1].split())
        elif number not in wiping:
            queue += _called(line)


def _called(line: str) -> Iterator[Path]:
    """The scripts that a line may run or source."""
    for word in scripts.words_of(re.sub(r">+\s*\S+|[;|&()]", " ", line)):
        if re.fullmatch(r"(.*/)?nhc(-\w+)?", word) and not os.path.isdir(word):
            yield Path(word)
        elif word.startswith("/") and word.strip("/*") and not _NOT_THE_SITES.match(word):
            is_folder = "run-parts" in line or word.rstrip("/").endswith(".d")
            is_sourced = bool(re.search(r"(^|[\s;])(\.|source|(ba)?sh|python3?|-c)\s", line))
            for path in _expanded(word, is_folder):
                if path.is_file() and (
                    is_sourced or path.suffix == ".sh" or path.stat().st_mode & 0o111
                ):
                    yield path


def _lost(host: Host, text: str, fix: str) -> Finding:
    if host.site and host.site.flush_behind.mode == "enforce":
        return EPILOGS.error(f"{text}, and with it each evicted job's newest checkpoint", fix)
    return EPILOGS.warning(f"{text}, and with it any checkpoint that is not yet durable", fix)


def _judge(host: Host, place: str, act: scripts.Act) -> Finding | None:
    if act.harm == "kills":
        return _lost(host, f"{place} would kill a flusher", _SPARE)
    if act.harm == "may kill":
        text = f"{place} lists a user's processes, and a later line kills; that may end a flusher"
        return EPILOGS.warning(text, _SPARE)
    if act.harm == "ends sessions":
        text = f"{place} ends the user's login sessions, and any flusher that runs in one"
        return EPILOGS.note(text, "run the node daemon as a system service, as its unit does")
    run_dir = host.site and Path(host.site.node.run_dir.replace("%n", host.node))
    if run_dir and any(scripts.covers(target, run_dir) for target in act.targets):
        if act.is_filtered:
            return EPILOGS.note(f"{place} deletes some files near {run_dir}", "spare that folder")
        text = f"{place} empties {run_dir}, through which jobs are told and their exits guarded"
        return EPILOGS.error(text, "leave that folder out, or move node.run_dir")
    if wiped := next(filter(_SCRATCH.match, act.targets), None):
        return EPILOGS.note(
            f"{place} wipes {wiped}. Pools are not files, and are safe, but a save that is on its "
            "way through a `local=` folder there is lost",
            "leave out folders named moorage-*, or tell users of another place for `local=`",
        )
    return None


def _rogue_check(host: Host, place: str, actions: list[str]) -> Iterator[Finding]:
    fix = "give that check only the actions `log syslog`, or take it out"
    if "die" in actions or not actions:
        yield EPILOGS.error(f"{place} takes a flusher for a rogue, and would drain the node", fix)
    elif "kill" in actions:
        yield _lost(host, f"{place} would kill a flusher", fix)
