"""Every change that Moorage makes to Slurm. Each is safe to repeat, or expires by itself."""

from collections.abc import Sequence

from moorage.slurm.commands import Commands, SlurmError
from moorage.slurm.values import hostlist

# job_submit.lua keeps other jobs out of reservations with this prefix.
RESERVATION_PREFIX = "moorage_"
PLACEMENT_PREFIX = f"{RESERVATION_PREFIX}gpu_"

# A start within a second of the requeue is refused by the nodes, and fails the job for good.
RELEASE_S = 3


def reservation_for(job: str) -> str:
    return RESERVATION_PREFIX + job


class Actions:
    def __init__(self, backend: Commands) -> None:
        self._backend = backend

    def reserve(self, name: str, nodes: Sequence[str], uid: int, lease_s: float) -> None:
        """Over running jobs. Its end harms no job that is attached to it."""
        self._backend.create_reservation(name, hostlist(nodes), uid, lease_s)

    def renew(self, name: str, lease_s: float) -> None:
        self._backend.update_reservation(name, lease_s)

    def move(self, name: str, nodes: Sequence[str], lease_s: float) -> None:
        self._backend.update_reservation(name, lease_s, hostlist(nodes))

    def unreserve(self, name: str) -> None:
        try:
            self._backend.delete_reservation(name)
        except SlurmError as error:
            # One that has expired is gone already.
            if "reservation is invalid" not in str(error):
                raise

    def attach(self, job: str, reservation: str) -> None:
        """An empty name detaches the job."""
        self._backend.set_reservation(job, reservation)

    def allow_switches(self, job: str, count: int) -> None:
        self._backend.set_switches(job, count)

    def requeue(self, jobs: Sequence[str]) -> None:
        """One that has ended stays ended."""
        self._backend.requeue(jobs)

    def start_after(self, jobs: Sequence[str], delay_s: float) -> None:
        self._backend.set_start(jobs, delay_s)

    def cancel(self, jobs: Sequence[str]) -> None:
        self._backend.cancel(jobs)

    def signal(self, job: str, signal: str) -> None:
        """`USR1` reaches the job's steps, and `B:USR1` its batch shell."""
        self._backend.send_signal(job, signal.removeprefix("B:"), signal.startswith("B:"))

    def tell(self, raw_id: int, text: str) -> None:
        """Print a line in a running job's log, or on the terminal of its srun or salloc."""
        self._backend.notify(raw_id, text)
