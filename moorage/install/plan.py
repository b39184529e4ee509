"""Compares what a host should have with what it has, and says what to change. It only reads."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moorage.install import hooks, layout
from moorage.install.hooks import Hook
from moorage.install.record import Choices, Line, Record, digest
from moorage.install.tree import Tree, encode

Action = Literal["create", "update", "remove", "hook", "unhook", "touch", "purge", "keep"]


@dataclass(frozen=True)
class File:
    content: bytes
    mode: int = 0o644
    # Written once, and from then on the site's.
    is_first_draft: bool = False


@dataclass(frozen=True)
class Step:
    action: Action
    path: Path
    content: bytes | None = None
    mode: int = 0o644
    reason: str = ""


@dataclass
class Wanted:
    # In the order of writing: nothing comes before what it names.
    files: dict[Path, File] = field(default_factory=dict)
    hooks: list[Hook] = field(default_factory=list)
    # Of an earlier run's files and lines, those to leave as they are.
    untouched: set[Path] = field(default_factory=set)
    # Files that something still needs, each with the reason.
    spared: dict[Path, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Plan:
    def __init__(self, tree: Tree, old: Record, choices: Choices) -> None:
        self._tree, self._old = tree, old
        self.record = Record(choices=choices, folders=list(old.folders))
        self.steps: list[Step] = []
        # What is left for the admin to do.
        self.todo: list[str] = []
        self._pending: dict[Path, bytes | None] = {}

    def reach(self, wanted: Wanted, may_edit: bool) -> None:
        self.todo += wanted.notes
        hooked = {hook.path for hook in wanted.hooks}
        self.record.files = {
            n: d for n, d in self._old.files.items() if Path(n) in wanted.untouched
        }
        for name, lines in self._old.lines.items():
            if Path(name) in wanted.untouched:
                self.record.lines[name] = lines
            elif Path(name) not in hooked:
                self._unhook(Path(name), lines)
        for path, file in wanted.files.items():
            self.put(path, file)
        for hook in wanted.hooks:
            self._hook(hook, may_edit)
        for path in map(Path, reversed(self._old.files)):
            if path not in wanted.files and path not in hooked | wanted.untouched:
                self._drop(path, wanted.spared)

    def put(self, path: Path, file: File) -> None:
        there, ours = self.content(path), self._is_ours(path)
        if str(path) in self._old.files:
            self.record.files[str(path)] = self._old.files[str(path)]
        if not os.path.lexists(self._tree.entry(path)):
            self.add(Step("create", path, file.content, file.mode))
        elif file.is_first_draft:
            return
        elif there == file.content:
            # Another host may have written it to a shared folder; that host removes it.
            if str(path) not in self._old.files:
                return
        elif ours:
            self.add(Step("update", path, file.content, file.mode))
        else:
            why = "edited" if str(path) in self._old.files else "the site's own"
            self.add(Step("keep", path, reason=f"{why}; delete it to get this release's"))
            return
        self.record.files[str(path)] = [digest(file.content)]

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if step.content is not None or step.action == "remove":
            self._pending[step.path] = step.content

    def content(self, path: Path) -> bytes | None:
        """As the steps so far leave it."""
        return self._pending[path] if path in self._pending else self._tree.read(path)

    def text(self, path: Path) -> str | None:
        content = self.content(path)
        return None if content is None else content.decode(errors="surrogateescape")

    def changes(self, path: Path) -> bool:
        return path in self._pending

    def record_meanwhile(self) -> Record:
        """What to record before the first step, so that a run killed at any one can be undone."""
        old, new = self._old, self.record
        files = {
            name: sorted({*old.files.get(name, ()), *new.files.get(name, ())})
            for name in old.files | new.files
        }
        lines = {
            name: list(dict.fromkeys([*old.lines.get(name, ()), *new.lines.get(name, ())]))
            for name in old.lines | new.lines
        }
        return Record(choices=new.choices, files=files, lines=lines, folders=new.folders)

    def _is_ours(self, path: Path) -> bool:
        if path in layout.MADE:
            return True
        content = self.content(path)
        known = content is not None and digest(content) in self._old.files.get(str(path), ())
        return known and not self._tree.entry(path).is_symlink()

    def _hook(self, hook: Hook, may_edit: bool) -> None:
        path, name = hook.path, str(hook.path)
        if name in self._old.files:
            self.record.files[name] = self._old.files[name]
        text = self.text(path)
        if text is None and self._tree.entry(path).is_symlink():
            self._ask_for(hook, "it is a link to nothing")
            return
        if text is None:
            # The record knows the file without its line, as an uninstall will find it.
            self.record.files[name] = [digest(encode(hook.blank))]
            self._add_line("create", hook, hook.blank)
            return
        earlier = self._old.lines.get(name, [])
        standing = [line for line in earlier if hooks.removed_from(text, [line]) != text]
        if standing and all(line.text == hook.line for line in standing):
            self.record.lines[name] = standing
        elif standing:
            self._add_line("hook", hook, hooks.removed_from(text, standing))
        elif hook.is_in(text):
            return
        elif obstacle := hooks.why_not_editable(self._tree, path, text):
            self._ask_for(hook, obstacle)
        elif may_edit or self._is_ours(path):
            self._add_line("hook", hook, text)
        else:
            self._ask_for(hook, None)

    def _add_line(self, action: Action, hook: Hook, text: str) -> None:
        text, line = hook.added_to(text)
        self.record.lines[str(hook.path)] = [line]
        self.add(Step(action, hook.path, encode(text)))

    def _ask_for(self, hook: Hook, obstacle: str | None) -> None:
        how = f"Moorage will not, since {obstacle}" if obstacle else "or run again with --hook"
        place = "first line (after any #! line)" if hook.goes_first else "last line"
        self.todo.append(f"Make this the {place} of {hook.path} ({how}):\n{hook.line}")

    def _unhook(self, path: Path, lines: Sequence[Line]) -> None:
        text = self.text(path)
        if text is not None and (bare := hooks.removed_from(text, lines)) != text:
            self.add(Step("unhook", path, encode(bare)))

    def _drop(self, path: Path, spared: Mapping[Path, str]) -> None:
        if not os.path.lexists(self._tree.entry(path)):
            return
        if path in spared:
            # A later run finishes the job.
            self.record.files[str(path)] = self._old.files[str(path)]
            self.add(Step("keep", path, reason=spared[path]))
        elif self._is_ours(path):
            self.add(Step("remove", path))
        else:
            self.add(Step("keep", path, reason="edited"))
