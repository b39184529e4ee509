"""carry.py PREFIX: adds what a package carries ready-made, so that hosts need no compiler."""

import sys
from importlib import metadata
from pathlib import Path

from moorage.cli.install import manual_files
from moorage.install import plugin

prefix = Path(sys.argv[1])
for name, text in manual_files().items():
    (prefix / name).parent.mkdir(parents=True, exist_ok=True)
    (prefix / name).write_text(text)

built = plugin.CARRIED / "built"
built.mkdir(parents=True)
built.rename(plugin.CARRIED / f"slurm-{plugin.build(built)}")

bundled = sorted(f"{found.name}=={found.version}\n" for found in metadata.distributions())
(prefix / "share/doc/moorage/bundled.txt").write_text("".join(bundled))
