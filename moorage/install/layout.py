"""Where `moorage install` puts things. docs/install.md lists them."""

from pathlib import Path
from typing import Literal

Role = Literal["controller", "node", "login"]

CONFIG_DIR = Path("/etc/moorage")
CONFIG = CONFIG_DIR / "moorage.toml"
SUBMIT_MODULE = CONFIG_DIR / "moorage_submit.lua"
POLICY_TABLE = CONFIG_DIR / "moorage_policy.lua"

# Holds the plugin's line. Slurm passes over an include that matches nothing, so a plugstack.conf
# that is shared, or served by the controller, disturbs no host that lacks Moorage.
PLUGSTACK = CONFIG_DIR / "plugstack.conf"
# Includes PLUGSTACK. It sorts last, so that other plugins see a task's own program.
DROP_IN_STEM = "zz-moorage"

PREFIX = Path("/usr/local")
# Under the prefix.
PLUGIN = Path("lib/moorage/moorage.so")

UNIT_DIR = Path("/etc/systemd/system")
PLANNER_UNIT = UNIT_DIR / "moorage-planner.service"
NODE_UNIT = UNIT_DIR / "moorage-node.service"

# Root acts on the record, so it is not in the planner's folder, which is SlurmUser's.
RECORD = Path("/var/lib/moorage-install/record.json")

# Made from moorage.toml, at each install and reload, whatever they hold.
MADE = (POLICY_TABLE, PLUGSTACK)
