"""The systemd units of the two daemons, on the host's Python or in the runtime image."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from moorage.config import Config
from moorage.install import layout, programs
from moorage.install.record import Choices
from moorage.install.slurm_conf import SlurmConf
from moorage.install.tree import Tree
from moorage.slurm import in_image

_HOMES = ("/home", "/root", "/run/user")
# systemd makes these folders, and opens them to the unit.
_MANAGED = {"/var/lib": "State", "/var/cache": "Cache", "/run": "Runtime"}

_NATIVE = (
    "NoNewPrivileges=yes",
    "ProtectSystem=strict",
    "PrivateDevices=yes",
    "PrivateIPC=yes",
    "ProtectClock=yes",
    "ProtectControlGroups=yes",
    "ProtectHostname=yes",
    "ProtectKernelLogs=yes",
    "ProtectKernelModules=yes",
    "ProtectKernelTunables=yes",
    "RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK",
    "RestrictNamespaces=yes",
    "RestrictRealtime=yes",
    "RestrictSUIDSGID=yes",
    "LockPersonality=yes",
    "MemoryDenyWriteExecute=yes",
    "SystemCallArchitectures=native",
    "SystemCallErrorNumber=EPERM",
    "SystemCallFilter=@system-service",
)
_IN_IMAGE = (
    "# The runtime needs mounts, namespaces and devices. It confines the daemon itself.",
    "NotifyAccess=all",
    "RestrictRealtime=yes",
    "LockPersonality=yes",
    "SystemCallArchitectures=native",
    "SystemCallErrorNumber=EPERM",
    "SystemCallFilter=~@clock @cpu-emulation @module @obsolete @raw-io @reboot @swap",
)
# To start and end flushers, to keep users' folders and images, to see tasks' exits in /proc, and to
# move their pages.
NODE_CAPABILITIES = (
    *("CAP_SETUID", "CAP_SETGID", "CAP_KILL", "CAP_CHOWN", "CAP_FOWNER", "CAP_DAC_OVERRIDE"),
    *("CAP_SYS_PTRACE", "CAP_SYS_NICE"),
)
_TIER_FOLDERS = "-/sys/kernel/mm/damon -/sys/kernel/mm/page_idle -/sys/kernel/mm/mempolicy"
# systemd looks a group of devices up when the unit starts, so the module must be loaded by then.
_DRIVER = "modprobe@nvidia.service"
_GPU_DEVICES = ("DevicePolicy=closed", "DeviceAllow=char-nvidia* rw")


@dataclass(frozen=True)
class Units:
    site: Config
    slurm: SlurmConf
    choices: Choices
    tree: Tree
    # What a reload touches, besides Moorage's own folders.
    script_folders: tuple[Path, ...] = ()

    def planner(self) -> str:
        lines = [
            *self._commands("planner"),
            *self._folders("planner", "0700"),
            f"User={self.site.cluster.slurm_user}",
            "KillMode=mixed",
        ]
        if self.choices.image:
            lines += _IN_IMAGE
        else:
            path = programs.search_path(self.choices.scontrol)
            needed = (sys.prefix, sys.base_prefix, __file__, str(self.slurm.path), *path)
            in_home = any(Path(name).is_relative_to(home) for name in needed for home in _HOMES)
            lines += [
                f"Environment={_quoted('PATH=' + ':'.join(path))}",
                *_NATIVE,
                "SystemCallFilter=~@privileged",
                "CapabilityBoundingSet=",
                f"ProtectHome={'read-only' if in_home else 'yes'}",
                "ProtectProc=invisible",
                "PrivateTmp=yes",
                "UMask=0077",
            ]
            if self.slurm.exists and not self.slurm.is_served:
                lines.append(f"Environment={_quoted(f'SLURM_CONF={self.slurm.path}')}")
        return _unit("planner", "munge.service slurmctld.service", lines)

    def node(self) -> str:
        lines = [
            *self._commands("node"),
            *self._folders("node", "0755"),
            "# Flushers are its children. They outlive it, and one's death is not the unit's.",
            "KillMode=process",
            "OOMPolicy=continue",
            "TasksMax=infinity",
        ]
        if self.site.cluster.slurmd_user not in ("root", "0"):
            lines.append(f"User={self.site.cluster.slurmd_user}")
        if self.choices.image:
            lines += _IN_IMAGE
            if folder := in_image.mps_folder(self.site):
                # The runtime would not start without it, as on a node that has no MPS.
                lines.append(_making(folder, "0755", self.site.cluster.slurmd_user))
        else:
            lines += [
                *self._node_confinement(),
                f"ReadWritePaths={_TIER_FOLDERS}",
                "SocketBindDeny=any",
                "# Users' images may lie in their homes or in /tmp. Flushers write through",
                "# descriptors from the job, to which this unit's read-only view does not apply.",
                "ProtectHome=read-only",
            ]
        if not self.site.gpu_model:
            return _unit("node daemon", "munge.service", lines)
        after = f"munge.service {_DRIVER} nvidia-persistenced.service"
        return _unit("node daemon", after, lines, wants=[_DRIVER])

    def folder_missing_from(self, unit: str, daemon: str) -> Path | None:
        lines = unit.splitlines()
        folders = in_image.own_folders(self.site, ["daemon", daemon])
        return next((folder for folder in folders if _naming(folder) not in lines), None)

    def _node_confinement(self) -> list[str]:
        lines, capabilities = list(_NATIVE), list(NODE_CAPABILITIES)
        if self.site.gpu_model:
            lines.remove("PrivateDevices=yes")
            lines += _GPU_DEVICES
            if folder := self.site.gpus.mps_dir:
                lines.append(f"ReadWritePaths={_quoted(f'-{folder}')}")
        if in_image.sets_driver_limits(self.site):
            lines.remove("ProtectControlGroups=yes")
            lines.append(f"ReadWritePaths={in_image.CGROUPS}")
            capabilities.append(in_image.LIMITS_CAPABILITY)
        return [*lines, f"CapabilityBoundingSet={' '.join(capabilities)}"]

    def _commands(self, daemon: str) -> list[str]:
        refresh = self._moorage(
            "install",
            "--refresh",
            folders=(layout.CONFIG_DIR, layout.RECORD.parent, *self.script_folders),
        )
        return [
            f"ExecStartPre=-+{refresh}",
            f"ExecStart={self._moorage('daemon', daemon)}",
            f"ExecReload={self._moorage('config', 'check')}",
            f"ExecReload=+{refresh}",
            "ExecReload=/bin/sh -c 'kill -HUP \"$$MAINPID\"'",
        ]

    def _moorage(self, *arguments: str, folders: Iterable[Path] = ()) -> str:
        if self.choices.image is None:
            return _command([sys.executable, "-I", "-m", "moorage", *arguments])
        argv = in_image.command(
            self.site,
            self.site.containers.runtime or self.choices.runtime or in_image.find_runtime(),
            Path(self.choices.image),
            arguments,
            config_path=layout.CONFIG,
            slurm_conf=self.slurm.path if self.slurm.exists and not self.slurm.is_served else None,
            folders=folders,
            files=self.tree,
        )
        return _command(argv)

    def _folders(self, daemon: str, mode: str) -> list[str]:
        cluster = self.site.cluster
        owner = cluster.slurm_user if daemon == "planner" else cluster.slurmd_user
        lines = []
        for folder in in_image.own_folders(self.site, ["daemon", daemon]):
            lines.append(_naming(folder))
            if kind := _managed_kind(folder):
                # Users may open a staged image, but not list them.
                is_cache = str(folder) == self.site.containers.cache_dir
                lines.append(f"{kind}DirectoryMode={'0711' if is_cache else mode}")
                # Running jobs and flushers use it while the daemon restarts.
                lines += ["RuntimeDirectoryPreserve=yes"] * (kind == "Runtime")
            else:
                lines.append(_making(folder, mode, owner))
                lines += [f"ReadWritePaths={_quoted(f'-{folder}')}"] * (self.choices.image is None)
        return lines


def setting(unit: str, key: str) -> str:
    """Its last value, which is the one that counts."""
    return str(["", *re.findall(rf"(?m)^\s*{key}\s*=\s*(\S+)", unit)][-1])


def gpu_right_missing_from(unit: str, site: Config) -> str | None:
    """What sharing needs that the node daemon's unit denies. One that allows more will do."""
    if not site.shares_gpus:
        return None
    is_image = f"{in_image.HOST_ROOT_VARIABLE}=" in unit
    if " --nv " not in unit if is_image else setting(unit, "PrivateDevices") == "yes":
        return "access to the GPUs"
    is_bounded = is_image or setting(unit, "CapabilityBoundingSet")
    lacks_capability = is_bounded and in_image.LIMITS_CAPABILITY not in unit
    lacks_cgroups = setting(unit, "ProtectControlGroups") == "yes"
    if in_image.sets_driver_limits(site) and (lacks_capability or lacks_cgroups):
        return "setting the driver's limits"
    folder = in_image.mps_folder(site)
    if is_image and folder and _making(folder, "0755", site.cluster.slurmd_user) not in unit:
        return f"access to {folder}"
    return None


def _making(folder: Path, mode: str, owner: str) -> str:
    # A folder that is there may be shared with others, so it keeps its owner.
    make = f'test -d "$1" || install -d -m {mode} -o "$2" "$1"'
    return f"ExecStartPre=+{_command(['/bin/sh', '-c', make, 'sh', str(folder), owner])}"


def _managed_kind(folder: Path) -> str | None:
    return (
        _MANAGED.get(str(folder.parent)) if re.fullmatch(r"moorage[\w.-]*", folder.name) else None
    )


def _naming(folder: Path) -> str:
    """The line by which a unit knows of one of its daemon's folders."""
    if kind := _managed_kind(folder):
        return f"{kind}Directory={folder.name}"
    return f"RequiresMountsFor={_quoted(str(folder))}"


def _unit(name: str, after: str, service: Sequence[str], wants: Sequence[str] = ()) -> str:
    mounts = [line for line in service if line.startswith("RequiresMountsFor=")]
    lines = [
        "# Written by `moorage install`. Change it with `systemctl edit`, so that upgrades apply.",
        "[Unit]",
        f"Description=Moorage {name}",
        "Documentation=man:moorage(1)",
        f"Wants={' '.join(['network-online.target', *wants])}",
        f"After=network-online.target remote-fs.target nss-user-lookup.target {after}",
        "StartLimitIntervalSec=0",
        *mounts,
        "",
        "[Service]",
        "Type=notify",
        f"SyslogIdentifier=moorage-{name.split()[0]}",
        "Restart=always",
        "RestartSec=5",
        "# Audit lines must not be dropped.",
        "LogRateLimitIntervalSec=0",
        *(line for line in service if line not in mounts),
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"


def _command(argv: Sequence[str]) -> str:
    return " ".join(_quoted(word).replace("$", "$$") for word in argv)


def _quoted(word: str) -> str:
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w%+,./:=@-]+", word):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
