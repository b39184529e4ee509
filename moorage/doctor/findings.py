"""What a check reports. Anything that is wrong comes with its fix."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    text: str
    fix: str | None = None


@dataclass(frozen=True)
class Topic:
    """Makes the findings of one check. Its name is public, in the JSON."""

    name: str

    def ok(self, text: str) -> Finding:
        return Finding(self.name, "ok", text)

    def note(self, text: str, fix: str | None = None) -> Finding:
        """Worth knowing, or could not be checked."""
        return Finding(self.name, "note", text, fix)

    def warning(self, text: str, fix: str) -> Finding:
        """Something optional does not work, or something may go wrong."""
        return Finding(self.name, "warning", text, fix)

    def error(self, text: str, fix: str) -> Finding:
        """Moorage does not work as configured, or can harm the cluster."""
        return Finding(self.name, "error", text, fix)
