"""The images of `demo --containers`: those given, else an earlier run's, else new ones."""

import fcntl
import functools
import hashlib
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from moorage.errors import BadInputError, MoorageError
from moorage.images import bases, contents, wheel
from moorage.images.build import Recipe, build, torch_at_hand
from moorage.slurm import in_image


@dataclass(frozen=True)
class Wanted:
    runtime: Path | None = None
    workload: Path | None = None


@dataclass(frozen=True)
class Images:
    runtime: Path
    workload: Path


def obtain(wanted: Wanted) -> Images:
    in_image.find_runtime()
    given = {"runtime": wanted.runtime, "workload": wanted.workload}
    for kind, path in given.items():
        if path and not path.exists():
            raise BadInputError(f"--{kind}-image={path}: no such file")
    built = _cached([kind for kind, path in given.items() if not path])
    return Images(*((path or built[kind]).absolute() for kind, path in given.items()))


def runnable(images: Images, workspace: Path) -> Images:
    """Where a SIF cannot be mounted, each step would unpack it, and the urgent job be late."""
    if in_image.can_mount() or images.workload.is_dir():
        return images
    in_image.unpack(in_image.find_runtime(), images.workload, workspace / "workload")
    return Images(images.runtime, workspace / "workload")


def _cached(kinds: list[str]) -> dict[str, Path]:
    if not kinds:
        return {}
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "moorage", "demo")
    made_of = f"{wheel.digest()} {contents.slurm_release()} {torch_at_hand()}"
    name = hashlib.sha256(made_of.encode()).hexdigest()[:12]
    paths = {kind: folder / f"{kind}-{name}.sif" for kind in kinds}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise MoorageError(f"{folder}: {error.strerror}; set XDG_CACHE_HOME") from None
    with lock:
        # A second demo waits, and then finds them.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing := {kind: path for kind, path in paths.items() if not path.exists()}:
            _say("demo", f"building its images in {folder}; this takes minutes, the first time")
            _build(missing)
    return paths


def _build(paths: dict[str, Path]) -> None:
    with tempfile.TemporaryDirectory(prefix="moorage-base-") as scratch:
        base = None
        # This system's own packages have the Slurm and the PMIx that the sandbox runs.
        if bases.can_bootstrap():
            try:
                base = _make("base", None, Path(scratch, "base.sif"))
            except MoorageError as error:
                _say("base image", f"{error}; trying the registry's")
        for kind, path in paths.items():
            _make(kind, base, path)
            for outdated in set(path.parent.glob(f"{kind}-*.sif")) - {path}:
                outdated.unlink()


def _make(kind: str, base: str | None, path: Path) -> str:
    tell = functools.partial(_say, f"{kind} image")
    image = build(Recipe(kind, base, compression="lz4"), path, tell=tell)
    if image.warnings:
        # Its planner could not be counted on to reach the demo's Slurm.
        path.unlink()
        advice = f"run `moorage image build {kind}` yourself, and name it with --{kind}-image"
        raise MoorageError(f"{image.warnings[0]}: {advice}")
    return image.path


def _say(subject: str, text: str) -> None:
    print(f"moorage: {subject}: {text}", file=sys.stderr, flush=True)
