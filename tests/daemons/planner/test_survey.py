from moorage.config import Config
from moorage.daemons.planner.reports import Reports
from moorage.daemons.planner.state import State
from moorage.daemons.planner.survey import Survey
from moorage.policies.cluster import Job
from moorage.slurm.queries import Settings


def test_long_queue_brings_the_cutoff_forward():
    settings = Settings(30, 60, False, False, False, False, 0, False, (0, 0))

    def budget_s(queued):
        jobs = {str(n): Job(str(n), state="PENDING") for n in range(queued)}
        return Survey(Config(), settings, jobs, Reports(), State(), now=0).budget_s(deadline=300)

    assert (budget_s(100), budget_s(10_000)) == (257, 253)
