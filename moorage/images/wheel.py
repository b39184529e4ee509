"""Packs the running Moorage into a wheel again, so that an image gets this very code."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from moorage.errors import MoorageError

PACKAGE = Path(__file__).parent.parent
_WHEEL = b"Wheel-Version: 1.0\nGenerator: moorage\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write(folder: Path) -> Path:
    version, files = _contents()
    record = f"moorage-{version}.dist-info/RECORD"
    lines = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    path = folder / f"moorage-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**files, record: "".join([*lines, f"{record},,\n"]).encode()}.items():
            archive.writestr(name, data)
    return path


def digest() -> str:
    """It changes with any file of the package, the definitions among them."""
    listing = "".join(f"{name} {_hash(data)}\n" for name, data in _contents()[1].items())
    return hashlib.sha256(listing.encode()).hexdigest()


def _contents() -> tuple[str, dict[str, bytes]]:
    try:
        installed = metadata.distribution("moorage")
    except metadata.PackageNotFoundError:
        raise MoorageError(
            "Moorage is not installed; run `pip install .` in its checkout"
        ) from None
    files = {f"moorage/{path.relative_to(PACKAGE)}": path.read_bytes() for path in _below(PACKAGE)}
    info = f"moorage-{installed.version}.dist-info"
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            files[f"{info}/{name}"] = text.encode()
    files[f"{info}/WHEEL"] = _WHEEL
    return installed.version, files


def _below(folder: Path) -> list[Path]:
    """Through links, which a checkout has. What was built there by hand stays out."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__pycache__")) or path.suffix in (".sif", ".whl"):
            continue
        found += _below(path) if path.is_dir() else [path]
    return found


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
