"""Runs a sandbox's two daemons in the runtime image, as a site's service units do."""

import os
from pathlib import Path

from moorage import config
from moorage.sandbox.files import Layout
from moorage.slurm import in_image


def prepare(layout: Layout) -> None:
    """Only root's mount of a SIF outlives the node daemon, as flushers must. Others unpack it."""
    assert layout.image
    if os.geteuid() == 0 or os.path.isdir(layout.image):
        _path(layout).symlink_to(layout.image)
        return
    runtime = in_image.find_runtime(config.load(layout.path("etc", "moorage.toml")))
    in_image.unpack(runtime, Path(layout.image), _path(layout))


def command(layout: Layout, kind: str) -> list[str]:
    config_path, arguments = layout.path("etc", "moorage.toml"), ["daemon", kind]
    site = config.load(config_path)
    for folder in in_image.own_folders(site, arguments):
        folder.mkdir(exist_ok=True)
    return in_image.command(
        site,
        in_image.find_runtime(site),
        _path(layout),
        arguments,
        config_path=config_path,
        slurm_conf=layout.path("etc", "slurm.conf"),
    )


def _path(layout: Layout) -> Path:
    return layout.path("lib", "runtime")
