"""Runs Slurm's commands, with output in a form that does not depend on the caller's settings."""

import os
import secrets
import subprocess
from collections.abc import Mapping, Sequence

from moorage.errors import MoorageError
from moorage.units import printable

# Slurm's clients retry an absent controller for about 20 s by themselves.
_TIMEOUT_S = 30
_UNSET = ("(null)", "N/A", "n/a")


class SlurmError(MoorageError):
    """A command failed, or the controller did not answer."""


class Commands:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        source = os.environ if environment is None else environment
        defaults = (
            "SQUEUE_",
            "SINFO_",
            "SCONTROL_",
            "SCANCEL_",
            "SLURM_CLUSTERS",
            "SLURM_TOPO_LEN",
            "SLURM_BITSTR_LEN",
        )
        self._environment = {k: v for k, v in source.items() if not k.startswith(defaults)}
        self._environment["SLURM_TIME_FORMAT"] = "%s"

    def run(self, *argv: str) -> str:
        shown = printable(" ".join(argv[:4]), 80)
        try:
            done = subprocess.run(
                argv,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
                check=False,
            )
        except OSError as error:
            raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise SlurmError(f"{shown}: no answer in {_TIMEOUT_S} s") from None
        if done.returncode != 0:
            said = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise SlurmError(f"{shown}: {printable(said)}")
        return done.stdout.decode(errors="replace")

    def table(self, argv: Sequence[str], fields: Sequence[str]) -> list[dict[str, str]]:
        """The rows that squeue or sinfo prints for `--Format` names, or for `%` codes."""
        # Names and comments may hold any character, so only a secret can part the fields.
        end = f"<{secrets.token_hex(8)}>"
        if fields[0].startswith("%"):
            layout = "--format=" + "".join(field + end for field in fields)
        else:
            layout = "--Format=" + ",".join(f"{field}:0{end}" for field in fields)
        cells = [c.strip() for c in self.run(*argv, "--all", "--noheader", layout).split(end)[:-1]]
        if len(cells) % len(fields):
            raise SlurmError(f"{argv[0]} printed {len(cells)} cells for {len(fields)} columns")
        values = ["" if cell in _UNSET else cell for cell in cells]
        return [
            dict(zip(fields, values[start : start + len(fields)], strict=True))
            for start in range(0, len(values), len(fields))
        ]
