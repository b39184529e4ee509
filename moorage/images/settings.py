"""Reads how this system reaches packages, for a build to borrow: apt's, pip's, and certificates."""

import configparser
import os
import platform
import re
import shlex
import shutil
import ssl
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

# Where the build sees the folder. Every base has it, so no mount point is left in the image.
INSIDE = Path("/mnt")
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
# Where packages come from. Others, such as `user` and `target`, are about this system alone.
_PIP_KEYS = (
    *("index-url", "extra-index-url", "no-index", "find-links", "constraint"),
    *("trusted-host", "cert", "client-cert", "proxy", "timeout", "default-timeout", "retries"),
)
_APT_KEYS = re.compile(r"Acquire::(https?::|Check-Valid-Until|Check-Date|Retries|ForceIPv)", re.I)
_APT_FILE_KEYS = re.compile(r"::(CaInfo|SslCert|SslKey)$", re.I)
_COMPONENTS = ("main", "universe")


class Source(NamedTuple):
    uri: str
    suite: str
    component: str

    def __str__(self) -> str:
        return f"deb {self.uri} {self.suite} {self.component}"


class Loan:
    """A folder for the build, and the system's files that are to be bound into it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700)
        self.folder = folder
        self.binds: dict[Path, Path] = {}

    def lend(self, path: Path) -> Path:
        """Where the build will find it."""
        path = path.absolute()
        if path not in self.binds:
            # apt and pip go by a file's name.
            point = self.folder / str(len(self.binds)) / path.name
            point.parent.mkdir()
            point.mkdir() if path.is_dir() else point.touch()
            self.binds[path] = INSIDE / point.relative_to(self.folder)
        return self.binds[path]

    def write_settings(self, variables: dict[str, str]) -> None:
        variables = {name: os.environ[name] for name in _PROXIES if name in os.environ} | variables
        options = apt_options()
        for key, value in options.items():
            if _APT_FILE_KEYS.search(key) and _readable(value):
                options[key] = str(self.lend(Path(value)))
        for key, name in (("netrc", "auth.conf"), ("netrcparts", "auth.conf.d")):
            if _readable(f"/etc/apt/{name}"):
                options[f"Dir::Etc::{key}"] = str(self.lend(Path("/etc/apt", name)))
        pip = pip_options()
        if bundle := _certificates():
            options.setdefault("Acquire::https::CaInfo", str(self.lend(Path(bundle))))
            pip.setdefault("cert", bundle)
        if _readable(netrc := os.environ.get("NETRC") or os.path.expanduser("~/.netrc")):
            variables["NETRC"] = str(self.lend(Path(netrc)))
        for key, value in pip.items():
            words = (self._lent(word, is_index="index" in key) for word in value.split())
            variables["PIP_" + key.upper().replace("-", "_")] = " ".join(words)

        (self.folder / "apt.conf").write_text("".join(f'{k} "{v}";\n' for k, v in options.items()))
        variables["APT_CONFIG"] = str(INSIDE / "apt.conf")
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        (self.folder / "settings.sh").write_text("".join(lines) + self._own_sources())

    def _own_sources(self) -> str:
        """Shell that puts the system's mirrors in place of a base's, if it is the same release."""
        sources = [s._replace(uri=self._lent(s.uri, is_index=False)) for s in apt_sources()]
        if not sources:
            return ""
        (self.folder / "sources.list").write_text("".join(f"{source}\n" for source in sources))
        (self.folder / "mirrored.conf").write_text(
            f'#include "{INSIDE}/apt.conf";\n'
            f'Dir::Etc::sourcelist "{INSIDE}/sources.list";\nDir::Etc::sourceparts "-";\n'
        )
        line = shlex.quote(f'VERSION_CODENAME="?{codename()}"?')
        return f"if grep -Eqsx {line} /etc/os-release; then APT_CONFIG={INSIDE}/mirrored.conf; fi\n"

    def _lent(self, word: str, *, is_index: bool) -> str:
        """A setting as the build must be given it, if it names a local file."""
        url = re.fullmatch(r"file:(?://(?:localhost)?)?(/.*)", word)
        name = unquote(url[1]) if url else os.path.expanduser(word)
        if not name.startswith("/") or not _readable(name):
            return word
        path = Path(name)
        # An index's pages link to files that lie beside it.
        inside = self.lend(path.parent) / path.name if is_index else self.lend(path)
        return inside.as_uri() if url else str(inside)


def codename() -> str:
    try:
        return platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    except OSError:
        return ""


def apt_sources() -> list[Source]:
    """The distribution's own, without those of other vendors."""
    layout = "--format=$(REPO_URI)|$(RELEASE)|$(COMPONENT)|$(ORIGIN)"
    ask = ("apt-get", "indextargets", layout, "Created-By: Packages")
    rows = [line.split("|") for line in _lines(*ask)]
    own = [row for row in rows if row[3] in ("Debian", "Ubuntu")]
    if not own:
        # Until `apt-get update` has run, apt knows no origins.
        suites = [codename() + ending for ending in ("", "-updates", "-security")]
        rows = [line.split("|") for line in _lines(*ask, "--no-release-info")]
        own = [row for row in rows if row[1] in suites]
    sources = (Source(_first_mirror(uri), suite, component) for uri, suite, component, _ in own)
    return [source for source in dict.fromkeys(sources) if source.component in _COMPONENTS]


def apt_options() -> dict[str, str]:
    pairs = (line.partition(" ") for line in _lines("apt-config", "dump", "--format=%f %v%n"))
    return {key: value for key, _, value in pairs if value and _APT_KEYS.match(key)}


def pip_options() -> dict[str, str]:
    """Read as pip reads them, since the Python at hand may have no pip."""
    home = Path(os.path.expanduser("~"))
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    own = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    named = os.environ.get("PIP_CONFIG_FILE", "")
    files = [*(Path(folder, "pip/pip.conf") for folder in shared), Path("/etc/pip.conf")]
    if not _readable(named):
        files += [home / ".pip/pip.conf", own / "pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    if named != os.devnull:
        parser.read([*files, Path(sys.prefix, "pip.conf"), named])
    found = [
        item for name in ("global", "install") if name in parser for item in parser.items(name)
    ]
    found += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    options = {key.lower().replace("_", "-"): value for key, value in found if value}
    return {key: options[key] for key in _PIP_KEYS if key in options}


def _certificates() -> str | None:
    known = (ssl.get_default_verify_paths().cafile, "/etc/pki/tls/certs/ca-bundle.crt")
    return next((path for path in known if path and _readable(path)), None)


def _first_mirror(uri: str) -> str:
    """Debian's cloud images name a file that lists the mirrors."""
    if uri.startswith("mirror+file:") and _readable(path := uri.partition(":")[2].rstrip("/")):
        listed = re.search(r"^[^#\s]+", Path(path).read_text(), re.MULTILINE)
        return listed[0] if listed else uri
    return uri


def _readable(path: str) -> bool:
    return os.access(path, os.R_OK)


def _lines(*argv: str) -> list[str]:
    if not shutil.which(argv[0]):
        return []
    return subprocess.run(argv, capture_output=True, text=True, check=False).stdout.splitlines()
