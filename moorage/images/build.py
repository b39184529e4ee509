"""Builds one image, checks that it runs, and only then gives it its name."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import msgspec

from moorage.errors import BadInputError, MoorageError
from moorage.images import bases, contents, own_namespace, wheel, workshop
from moorage.images.settings import INSIDE, Loan
from moorage.images.workshop import StepError, Workshop
from moorage.slurm import in_image
from moorage.units import printable

DEFINITIONS = wheel.PACKAGE / "containers"
_HEAD = re.compile(r"\ABootstrap: (\w+)\nFrom: (\S+)\n")
_PACKAGE_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]+([=/][\w.+:~-]+)?", re.ASCII)
_OLDEST_TORCH = (2, 4)
_KINDS_WITH_TORCH = "workload", "search"
# Each of these settles which PyTorch it is.
_TORCH = re.compile(r"^(\S*/)?torch(vision|audio)?\b(?![-_][a-z])", re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    # A definition's name, or base: a bare one to build the others on.
    kind: str
    # None: the definition's own.
    base: str | None = None
    packages: Sequence[str] = ()
    requirements: Sequence[str] = ()
    compression: str = "gzip"


class Image(msgspec.Struct, frozen=True):
    path: str
    kind: str
    base: str
    sha256: str
    size_bytes: int
    contents: dict[str, str]
    warnings: list[str]
    seconds: float


def build(
    recipe: Recipe,
    output: Path,
    *,
    runtime: str | None = None,
    replace: bool = False,
    verbose: bool = False,
    tell: Callable[[str], None] = lambda _: None,
) -> Image:
    began = time.monotonic()
    runtime = runtime or in_image.find_runtime()
    base, body = _definition(recipe)
    with _draft(output, replace) as draft, workshop.opened(tell, verbose=verbose) as shop:
        argv = _builder(runtime, runs_post=bool(body))
        argv += _compression(recipe.compression, runtime, shop)
        argv += _lend(recipe, shop) if body else []
        (shop.folder / "image.def").write_text(bases.head(base, shop) + body)
        try:
            shop.run(f"build the {recipe.kind} image", [*argv, draft, "image.def"])
        except StepError as error:
            if bases.is_remote(base) and "conveyor failed to get" in str(error):
                advice = f"With no registry, give --base={bases.SYSTEM} or a local base."
                raise StepError(f"{error}\n{advice}") from None
            raise
        held = _try_out(draft, recipe.kind, runtime, shop)
        with draft.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())
        size_bytes = draft.stat().st_size
    seconds = round(time.monotonic() - began, 1)
    path = str(output.absolute())
    return Image(path, recipe.kind, base, digest, size_bytes, held, _warnings(held), seconds)


def torch_at_hand() -> str | None:
    """The requirement that gives an image the release of PyTorch that is installed here."""
    try:
        release = metadata.version("torch").partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
    numbers = release.split(".")
    is_public = all(map(str.isdecimal, numbers))
    return f"torch=={release}" if is_public and tuple(map(int, numbers)) >= _OLDEST_TORCH else None


def _definition(recipe: Recipe) -> tuple[str, str]:
    """The base, and all that follows the head."""
    if recipe.kind == "base":
        if recipe.packages or recipe.requirements:
            raise BadInputError("a base is bare; give --package and --pip to the image built on it")
        return recipe.base or bases.SYSTEM, ""
    _, agent, name, body = _HEAD.split((DEFINITIONS / f"{recipe.kind}.def").read_text())
    return recipe.base or f"{agent}://{name}", body


@contextlib.contextmanager
def _draft(output: Path, replace: bool) -> Iterator[Path]:
    """A hidden place beside `output`. Jobs that run the image that it replaces keep theirs."""
    taken = BadInputError(f"{output}: already exists; --force replaces it")
    if output.is_dir():
        raise BadInputError(f"{output}: is a folder; name a file, such as {output / 'image.sif'}")
    if os.path.lexists(output) and not replace:
        raise taken
    try:
        folder = Path(tempfile.mkdtemp(prefix=f".{output.name}.", dir=output.absolute().parent))
    except OSError as error:
        raise BadInputError(f"{output.parent}: {error.strerror}") from None
    try:
        yield folder / "draft.sif"
        if os.path.lexists(output) and not replace:
            raise taken
        (folder / "draft.sif").rename(output)
    except OSError as error:
        raise MoorageError(f"{error.filename or output}: {error.strerror}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _compression(method: str, runtime: str, shop: Workshop) -> list[str]:
    if method == "gzip":
        return []
    if (
        b"--mksquashfs-args"
        in subprocess.run([runtime, "help", "build"], capture_output=True).stdout
    ):
        return ["--mksquashfs-args", f"-comp {method}"]
    shop.tell(f"{runtime} cannot pack with {method}, so gzip is used")
    return []


def _lend(recipe: Recipe, shop: Workshop) -> list[str]:
    """Fills the folder that provision.sh expects, and gives the arguments that bind it."""
    loan = Loan(shop.folder / "loan")
    shutil.copy(DEFINITIONS / "provision.sh", loan.folder)
    wheel.write(loan.folder)
    packages = [_package(name, loan) for name in recipe.packages]
    requirements = [_requirement(line, loan) for line in recipe.requirements]
    chosen = any(_TORCH.search(lines) for lines in requirements)
    if recipe.kind in _KINDS_WITH_TORCH and not chosen and (torch := torch_at_hand()):
        requirements.append(torch)
    (loan.folder / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))
    loan.write_settings({"MOORAGE_PACKAGES": " ".join(packages)})
    options = []
    for source, destination in {loan.folder: INSIDE, **loan.binds}.items():
        options += in_image.mount(source, destination, read_only=True)
    return options


def _package(name: str, loan: Loan) -> str:
    if name.endswith(".deb"):
        if not os.path.isfile(name):
            raise BadInputError(f"--package={printable(name)}: no such file")
        copy = loan.folder / re.sub(r"[^\w.+~-]", "_", os.path.basename(name))
        shutil.copy(name, copy)
        return str(INSIDE / copy.name)
    if not _PACKAGE_NAME.fullmatch(name):
        raise BadInputError(
            f"--package={printable(name)}: neither a package's name nor a .deb file"
        )
    return name


def _requirement(line: str, loan: Loan) -> str:
    if not line.endswith((".whl", ".tar.gz", ".txt")) or "://" in line:
        return line
    if not os.path.isfile(line):
        raise BadInputError(f"--pip={printable(line)}: no such file")
    if line.endswith(".txt"):
        return Path(line).read_text(errors="replace")
    return loan.lend(Path(line)).as_uri()


def _builder(runtime: str, *, runs_post: bool) -> list[str]:
    if os.geteuid():
        return [runtime, "build", *["--fakeroot"] * runs_post]
    held = re.search(r"^CapPrm:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    if held and int(held[1], 16) == (2 << last) - 1:
        return [runtime, "build"]
    return [sys.executable, "-I", own_namespace.__file__, runtime, "build"]


def _try_out(image: Path, kind: str, runtime: str, shop: Workshop) -> dict[str, str]:
    shop.tell("trying it out")
    argv: list[str | Path] = [runtime, "--silent", "exec", "--no-privs", "--cleanenv", "--contain"]
    if not in_image.can_mount():
        # SingularityCE unpacks by itself, and has no such flag.
        argv = ["env", "APPTAINER_UNSQUASH=true", *argv]
    if kind == "base":
        shop.run("run the new image", [*argv, image, "/bin/sh", "-c", ":"])
        return {}
    program = [in_image.PYTHON, "-I", "-m", contents.__name__, kind]
    held: dict[str, str] = json.loads(shop.run("run the new image", [*argv, image, *program]))
    return held


def _warnings(held: dict[str, str]) -> list[str]:
    inside, here = held.get("slurm"), contents.slurm_release()
    if not inside or not here or inside.split(".")[:2] == here.split(".")[:2]:
        return []
    return [
        f"the image has Slurm {inside}, and this host {here}. A controller refuses commands that "
        "are newer than it, or several releases older; add your own with --package=FILE.deb"
    ]
