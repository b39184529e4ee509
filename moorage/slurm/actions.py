"""Every change that Moorage makes to Slurm. Each is safe to repeat, or expires by itself."""

import math
from collections.abc import Sequence

from moorage.slurm.commands import Commands, SlurmError
from moorage.slurm.values import hostlist

# job_submit.lua keeps other jobs out of reservations with this prefix.
RESERVATION_PREFIX = "moorage_"

# A start within a second of the requeue is refused by the nodes, and fails the job for good.
RELEASE_S = 3


def reservation_for(job: str) -> str:
    return RESERVATION_PREFIX + job


class Actions:
    def __init__(self, commands: Commands) -> None:
        self._run = commands.run

    def reserve(self, name: str, nodes: Sequence[str], uid: int, lease_s: float) -> None:
        self._run(
            *("scontrol", "create", "reservation", f"ReservationName={name}", "StartTime=now"),
            *(f"EndTime={_after(lease_s)}", f"Nodes={hostlist(nodes)}", f"Users={uid}"),
            # Without the last two, a lease that runs out kills or holds the urgent job.
            "Flags=IGNORE_JOBS,FLEX,NO_HOLD_JOBS_AFTER_END",
        )

    def renew(self, name: str, lease_s: float) -> None:
        self._run("scontrol", "update", f"ReservationName={name}", f"EndTime={_after(lease_s)}")

    def move(self, name: str, nodes: Sequence[str], lease_s: float) -> None:
        self._run(
            *("scontrol", "update", f"ReservationName={name}", f"Nodes={hostlist(nodes)}"),
            f"EndTime={_after(lease_s)}",
        )

    def unreserve(self, name: str) -> None:
        try:
            self._run("scontrol", "delete", f"ReservationName={name}")
        except SlurmError as error:
            # One that has expired is gone already.
            if "reservation is invalid" not in str(error):
                raise

    def attach(self, job: str, reservation: str) -> None:
        """An empty name detaches the job."""
        self._run("scontrol", "update", f"JobId={job}", f"ReservationName={reservation}")

    def allow_switches(self, job: str, count: int) -> None:
        self._run("scontrol", "update", f"JobId={job}", f"Switches={count}")

    def requeue(self, jobs: Sequence[str]) -> None:
        # Without `Incomplete`, a job that its owner has just cancelled would come back.
        self._run("scontrol", "requeue", "Incomplete", *jobs)

    def start_after(self, jobs: Sequence[str], delay_s: float) -> None:
        self._run("scontrol", "update", f"JobId={','.join(jobs)}", f"StartTime={_after(delay_s)}")

    def cancel(self, jobs: Sequence[str]) -> None:
        self._run("scancel", *jobs)

    def signal(self, job: str, signal: str) -> None:
        """`USR1` reaches the job's steps, and `B:USR1` its batch shell."""
        target = ["--batch"] if signal.startswith("B:") else []
        self._run("scancel", f"--signal={signal.removeprefix('B:')}", *target, job)

    def tell(self, raw_id: int, text: str) -> None:
        """Print a line in a running job's log, or on the terminal of its srun or salloc."""
        self._run("scontrol", "notify", str(raw_id), text)


def _after(seconds: float) -> str:
    return f"now+{math.ceil(seconds)}"
