"""Puts a command's page in its file: whole or not at all, and never over anything but a page."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from moorage.errors import BadInputError
from moorage.units import printable


def check_writable(report: Path, inputs: Iterable[str | Path], noun: str) -> None:
    """Before the work, which may take minutes. `noun` says what the inputs are."""
    fault = None
    if os.path.isdir(report):
        fault = "that is a folder; name a file"
    elif not os.path.isdir(report.parent):
        fault = "its folder does not exist"
    elif not os.access(report if os.path.exists(report) else report.parent, os.W_OK):
        fault = "it cannot be written"
    elif os.path.isfile(report) and os.path.getsize(report) and not _is_page(report):
        # As when the input is named straight after --report.
        fault = "that file exists and is no web page, so it is left alone; name another"
    elif os.path.realpath(report) in map(os.path.realpath, inputs):
        fault = f"that is the {noun}; name another file"
    if fault:
        raise BadInputError(f"--report={printable(str(report))}: {fault}")


def _is_page(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm"):
        return True
    try:
        with path.open("rb") as file:
            return file.read(14).lower() == b"<!doctype html"
    except OSError:
        return False


def write(report: Path, html: str) -> None:
    target = Path(os.path.realpath(report))
    try:
        # A device or a pipe must stay one, and a file may be writable in a folder that is not.
        if report.exists() and not (report.is_file() and os.access(target.parent, os.W_OK)):
            report.write_text(html, encoding="utf-8")
        else:
            _replace(target, html)
    except OSError as error:
        raise BadInputError(f"--report={printable(str(report))}: {error.strerror}") from None


def _replace(target: Path, html: str) -> None:
    draft = target.with_name(f".moorage-{secrets.token_hex(6)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(html)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
