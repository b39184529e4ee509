"""Turns what `--base` names into the head of a definition."""

import os
import re
import shutil
import tarfile
from pathlib import Path

from moorage.errors import BadInputError, MoorageError
from moorage.images import settings
from moorage.images.workshop import Workshop
from moorage.units import printable

SYSTEM = "system"
_REMOTE = re.compile(r"(docker|oras|library)://([\w.:/@+-]+)", re.ASCII)
_SIF_MAGIC = b"SIF_MAGIC"
_CHOICES = f"give a SIF, a folder, a tarball, docker://NAME or `{SYSTEM}`"
# What mmdebstrap copies from the system, or is told by it.
_BORROWED = (
    *("apt/sources.list", "apt/apt.conf.d/99mmdebstrap", "dpkg/dpkg.cfg.d/99mmdebstrap"),
    *("resolv.conf", "hostname"),
)


def can_bootstrap() -> bool:
    return bool(shutil.which("mmdebstrap") and settings.apt_sources())


def is_remote(base: str) -> bool:
    return bool(_REMOTE.fullmatch(base))


def head(base: str, workshop: Workshop) -> str:
    """Local bases get a plain name in the workshop, since a definition cannot quote one."""
    if remote := _REMOTE.fullmatch(base):
        workshop.tell(f"fetching {base}")
        return f"Bootstrap: {remote[1]}\nFrom: {remote[2]}\n"
    agent, place = "localimage", workshop.folder / "base"
    if base == SYSTEM:
        _unpack(_bootstrap(workshop), place, workshop)
        for name in _BORROWED:
            (place / "etc" / name).write_text("")
        for listed in (place / "etc/apt/sources.list.d").glob("*"):
            listed.unlink()
    elif (kind := _kind(base)) == "tarball":
        _unpack(Path(base).absolute(), place, workshop)
    else:
        agent = kind if kind.endswith("archive") else agent
        place.symlink_to(Path(base).absolute())
    return f"Bootstrap: {agent}\nFrom: {place.name}\n"


def _kind(base: str) -> str:
    path, shown = Path(base), f"--base={printable(base)}"
    try:
        if path.is_dir():
            if not os.path.lexists(path / "bin") or not (path / "etc").is_dir():
                raise BadInputError(f"{shown}: not a root file system; it has no bin/ and etc/")
            return "folder"
        with path.open("rb") as file:
            if _SIF_MAGIC in file.read(64):
                return "sif"
        with tarfile.open(path) as archive:
            names = {os.path.normpath(name) for name in archive.getnames()}
    except (tarfile.TarError, EOFError):
        raise BadInputError(f"{shown}: neither a SIF nor a whole tarball; {_CHOICES}") from None
    except OSError as error:
        raise BadInputError(f"{shown}: {error.strerror or error}; {_CHOICES}") from None
    signs = {"etc": "tarball", "manifest.json": "docker-archive", "oci-layout": "oci-archive"}
    for name, kind in signs.items():
        if name in names:
            return kind
    raise BadInputError(f"{shown}: holds neither a root file system nor a container image")


def _unpack(tarball: Path, place: Path, workshop: Workshop) -> None:
    place.mkdir()
    # Only root may make devices, and the runtime brings its own.
    options = ["--no-same-owner", "--same-permissions", "--anchored"]
    options += ["--exclude=./dev/*", "--exclude=dev/*"]
    workshop.run("unpack the base", ["tar", *options, "-xf", tarball, "-C", place])


def _bootstrap(workshop: Workshop) -> Path:
    if not (sources := settings.apt_sources()):
        raise MoorageError(
            f"--base={SYSTEM} needs Debian's or Ubuntu's apt sources, and this system has none"
        )
    if not shutil.which("mmdebstrap"):
        raise MoorageError(f"--base={SYSTEM} needs mmdebstrap: apt-get install mmdebstrap")
    workshop.tell(f"making a base of {settings.codename()} from this system's apt sources")
    folder = workshop.folder / "bootstrap"
    folder.mkdir()
    options = settings.apt_options() | {"Dir::Etc::netrcparts": "/etc/apt/auth.conf.d"}
    (folder / "apt.conf").write_text("".join(f'{k} "{v}";\n' for k, v in options.items()))
    # The chroot sees no file of the system's, so apt must copy them in.
    listed = "".join(f"{source}\n" for source in sources).replace("deb file:", "deb copy:")
    (folder / "sources.list").write_text(listed)
    (workshop.folder / "tmp").chmod(0o1777)
    # Root's would mount /dev in the scratch folder, where a kill could leave it to be deleted.
    apart = ["unshare", "--mount"] if os.geteuid() == 0 else []
    tarball = folder / "base.tar"
    argv = ["mmdebstrap", "--variant=apt", "--dpkgopt=force-unsafe-io"]
    argv += [f"--aptopt={folder / 'apt.conf'}", settings.codename()]
    doing = (
        "make a base" if apart else "make a base (a user needs fakechroot, or subuids and uidmap)"
    )
    workshop.run(doing, [*apart, *argv, tarball, folder / "sources.list"])
    return tarball
