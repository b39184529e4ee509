"""The calls by which Slurm is reached, made by its commands. `backends` has pyslurm's."""

import math
import os
import secrets
import subprocess
from collections.abc import Iterable, Mapping, Sequence

from moorage.errors import MoorageError
from moorage.slurm import records, values
from moorage.units import printable

# Slurm's clients retry an absent controller for about 20 s by themselves.
TIMEOUT_S = 30
_UNSET = dict.fromkeys(("(null)", "N/A", "n/a"), "")

Row = dict[str, str]


class SlurmError(MoorageError):
    """A command failed, or the controller did not answer."""


class Commands:
    """Output is in a form that does not depend on the caller's settings."""

    def __init__(
        self, environment: Mapping[str, str] | None = None, timeout_s: float | None = None
    ) -> None:
        self._timeout_s = timeout_s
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

    def close(self) -> None:
        """The commands leave nothing running."""

    def run(self, *argv: str) -> str:
        shown = printable(" ".join(argv[:4]), 80)
        timeout_s = self._timeout_s or TIMEOUT_S
        try:
            done = subprocess.run(
                argv,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout_s,
                check=False,
            )
        except OSError as error:
            raise SlurmError(f"cannot run {argv[0]}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise SlurmError(f"{shown}: no answer in {timeout_s:g} s") from None
        if done.returncode != 0:
            said = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise SlurmError(f"{shown}: {printable(said)}")
        return done.stdout.decode(errors="replace")

    def table(self, argv: Sequence[str], fields: Sequence[str]) -> list[Row]:
        """The rows that squeue or sinfo prints for `--Format` names, or for `%` codes."""
        # Names and comments may hold any character, so only a secret can part the fields.
        end = f"<{secrets.token_hex(8)}>"
        if fields[0].startswith("%"):
            layout = "--format=" + "".join(field + end for field in fields)
        else:
            layout = "--Format=" + ",".join(f"{field}:0{end}" for field in fields)
        cells = cleaned(self.run(*argv, "--all", "--noheader", layout).split(end)[:-1])
        if len(cells) % len(fields):
            raise SlurmError(f"{argv[0]} printed {len(cells)} cells for {len(fields)} columns")
        return [
            dict(zip(fields, cells[start : start + len(fields)], strict=True))
            for start in range(0, len(cells), len(fields))
        ]

    def show(self, entity: str) -> list[Row]:
        text = self.run("scontrol", "--all", "--oneliner", "show", entity)
        return [values.pairs(line) for line in text.splitlines()]

    def job_rows(self, job: str | None = None) -> list[Row]:
        """Of every job in the queue, or of one in any state."""
        selection = [] if job is None else ["--states=all", f"--jobs={job}"]
        return self.table(["squeue", *selection], records.JOB_FIELDS)

    def reservation_rows(self) -> list[Row]:
        return [row for row in self.show("reservation") if "ReservationName" in row]

    def free_licenses(self) -> dict[str, int]:
        return {r["LicenseName"]: int(r["Free"]) for r in self.show("licenses") if "Free" in r}

    def create_reservation(self, name: str, hosts: str, uid: int, lease_s: float) -> None:
        self.run(
            *("scontrol", "create", "reservation", f"ReservationName={name}", "StartTime=now"),
            *(f"EndTime={_after(lease_s)}", f"Nodes={hosts}", f"Users={uid}"),
            # Without the last two, a lease that runs out kills or holds the urgent job.
            "Flags=IGNORE_JOBS,FLEX,NO_HOLD_JOBS_AFTER_END",
        )

    def update_reservation(self, name: str, lease_s: float, hosts: str | None = None) -> None:
        nodes = [] if hosts is None else [f"Nodes={hosts}"]
        end = f"EndTime={_after(lease_s)}"
        self.run("scontrol", "update", f"ReservationName={name}", *nodes, end)

    def delete_reservation(self, name: str) -> None:
        self.run("scontrol", "delete", f"ReservationName={name}")

    def set_reservation(self, job: str, name: str) -> None:
        self.run("scontrol", "update", f"JobId={job}", f"ReservationName={name}")

    def set_switches(self, job: str, count: int) -> None:
        self.run("scontrol", "update", f"JobId={job}", f"Switches={count}")

    def set_start(self, jobs: Sequence[str], delay_s: float) -> None:
        self.run("scontrol", "update", f"JobId={','.join(jobs)}", f"StartTime={_after(delay_s)}")

    def requeue(self, jobs: Sequence[str]) -> None:
        # Without `Incomplete`, a job that its owner has just cancelled would come back.
        self.run("scontrol", "requeue", "Incomplete", *jobs)

    def cancel(self, jobs: Sequence[str]) -> None:
        self.run("scancel", *jobs)

    def send_signal(self, job: str, name: str, batch: bool) -> None:
        self.run("scancel", f"--signal={name}", *(["--batch"] if batch else []), job)

    def notify(self, raw_id: int, text: str) -> None:
        self.run("scontrol", "notify", str(raw_id), text)


def cleaned(cells: Iterable[str]) -> list[str]:
    """Empty for a value that is not set. A long queue has too many for a Python call each."""
    stripped = [*map(str.strip, cells)]
    return [*map(_UNSET.get, stripped, stripped)]


def _after(seconds: float) -> str:
    return f"now+{math.ceil(seconds)}"
