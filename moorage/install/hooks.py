"""The one line that each of job_submit.lua and plugstack.conf needs, and how it goes in and out."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from moorage.install import layout
from moorage.install.record import Line
from moorage.install.tree import Tree, glob_matches

_MANAGED = re.compile(
    r"(?im)^\s*(#|--).*(do not (edit|modify)|ansible[ _]managed"
    r"|(managed|generated) (by|with|via) (ansible|puppet|chef|salt|cfengine|warewulf|xcat))"
)
# Tools put their notice at the head of a file.
_HEAD_LINES = 20
_MAX_INCLUDE_DEPTH = 8


@dataclass(frozen=True)
class Hook:
    path: Path
    line: str
    # Any live line that names this does the job, whoever wrote it.
    sign: str
    comment: str
    goes_first: bool
    # What the file starts as, where the site has none.
    blank: str

    def is_in(self, text: str) -> bool:
        live = (line.partition(self.comment)[0] for line in text.split("\n"))
        return any(self.sign in line for line in live)

    def added_to(self, text: str) -> tuple[str, Line]:
        at, end = len(text), "\n"
        if self.goes_first:
            # Lua skips a byte-order mark and a #! line only at the very start.
            preamble = re.match("\ufeff?(#[^\n]*\n?)?", text)
            at = preamble.end() if preamble else 0
            end = "\r\n" if "\r\n" in text else end
        before = text[:at]
        unended = bool(before.lstrip("\ufeff")) and not before.endswith("\n")
        return before + "\n" * unended + self.line + end + text[at:], Line(self.line, unended)


def removed_from(text: str, lines: Sequence[Line]) -> str:
    for line in lines:
        found = re.search(f"(?m)(?:^|(?<=\ufeff)){re.escape(line.text)}\r?$\n?", text)
        if found:
            before, after = text[: found.start()], text[found.end() :]
            text = (
                before.removesuffix("\n") if line.ended_previous and not after else before + after
            )
    return text


def why_not_editable(tree: Tree, path: Path, text: str) -> str | None:
    if text.startswith("\x1bLua") or "\0" in text:
        return "it is not text"
    if _MANAGED.search("\n".join(text.split("\n")[:_HEAD_LINES])):
        return "it says that a tool manages it"
    if tree.real(path).stat().st_nlink > 1:
        return "it has other hard links"
    return None


def script_hook(path: Path) -> Hook:
    """It runs the rest of the file as a chunk of its own, then wraps what that defined.

    So nothing depends on how the site's script ends, and it needs no parsing. Unprotected, a
    missing module would stop slurmctld.
    """
    line = (
        'if ... ~= "moorage" then '
        'local status = assert(loadfile(debug.getinfo(1, "S").source:sub(2)))("moorage"); '
        f'xpcall(function() dofile("{layout.SUBMIT_MODULE}") end, '
        'function(fault) slurm.log_error("moorage: %s", fault) end); '
        "return status end -- Moorage wraps the functions below"
    )
    # slurmctld refuses a script without both.
    blank = (
        "function slurm_job_submit(job_desc, part_list, submit_uid)\n"
        "    return slurm.SUCCESS\n"
        "end\n\n"
        "function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)\n"
        "    return slurm.SUCCESS\n"
        "end\n"
    )
    return Hook(path, line, layout.SUBMIT_MODULE.name, "--", True, blank)


def plugstack_hook(path: Path) -> Hook:
    return Hook(path, f"include {layout.PLUGSTACK}", str(layout.PLUGSTACK), "#", False, "")


def drop_in_path(tree: Tree, plugstack: Path, absolute_only: bool) -> Path | None:
    """A name that the last fitting include pattern of plugstack.conf matches."""
    for kind, pattern in reversed(list(_entries(tree, plugstack))):
        if kind != "include" or (absolute_only and not pattern.startswith("/")):
            continue
        whole = plugstack.parent / pattern
        if "*" not in whole.name or re.search(r"[*?\[]", str(whole.parent)):
            continue
        for name in (f"{layout.DROP_IN_STEM}.conf", whole.name.replace("*", layout.DROP_IN_STEM)):
            # With CRLF, Slurm takes the CR for a part of the pattern.
            if glob_matches(name, whole.name) and "\r" not in name:
                return whole.with_name(name)
    return None


def files_that_load_plugin(tree: Tree, plugstack: Path, depth: int = 0) -> Iterator[Path]:
    """Those that name the plugin or include its line. Slurm would load it once for each."""
    for kind, named in _entries(tree, plugstack):
        path = plugstack.parent / named
        if kind != "include":
            if path.name == layout.PLUGIN.name:
                yield plugstack
        elif path.parent == layout.CONFIG_DIR and glob_matches(layout.PLUGSTACK.name, path.name):
            yield plugstack
        elif depth < _MAX_INCLUDE_DEPTH:
            for included in tree.matches(path):
                if tree.real(included).is_file():
                    yield from files_that_load_plugin(tree, included, depth + 1)


def _entries(tree: Tree, plugstack: Path) -> Iterator[tuple[str, str]]:
    for line in (tree.text(plugstack) or "").split("\n"):
        words = re.findall(r"[^ \t]+", line.partition("#")[0])
        if len(words) >= 2 and words[1] != "/":
            yield words[0], words[1]
