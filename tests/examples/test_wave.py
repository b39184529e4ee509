"""examples/wave: its gradient is right, and the same from a history on several ranks."""

import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from tests.cluster import Job
from tests.support import ROOT, wait_for

wave = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "wave" / "solver.py")))
# Not a multiple of the four ranks, so their slabs differ.
SIZE = 62


def gradient_in_memory(dtype):
    observed = wave.Solver(wave.velocity_model(SIZE), dtype=dtype).record()
    solver = wave.Solver(wave.velocity_model(SIZE, lens=1 / 3), dtype=dtype)
    fields = [field.copy() for field in solver.forward()]
    adjoint = wave.Adjoint(solver, observed)
    for field in reversed(fields):
        adjoint.step(field)
    return adjoint.gradient()


def test_gradient_agrees_with_finite_differences_of_the_misfit():
    observed = wave.Solver(wave.velocity_model(SIZE), dtype=np.float64).record()
    velocity = wave.velocity_model(SIZE, lens=1 / 3)

    def misfit(change):
        solver = wave.Solver(velocity + change, dtype=np.float64)
        solver.record()
        return solver.misfit(observed)

    exact, single = gradient_in_memory(np.float64), gradient_in_memory(np.float32)

    for change in np.random.default_rng(0).normal(scale=0.01, size=(3, SIZE, SIZE)):
        difference = (misfit(change) - misfit(-change)) / 2
        assert np.sum(exact * change) == pytest.approx(difference, rel=1e-6, abs=0)
    assert single.dtype == np.float32
    assert np.linalg.norm(single - exact) < 1e-3 * np.linalg.norm(exact)


@pytest.mark.one_release
def test_four_ranks_with_a_tenth_of_the_history_cached_give_the_same_bits(start_cluster):
    cluster = start_cluster(2, with_moorage=False)
    (cluster.work / "examples").symlink_to(ROOT / "examples")
    argv = ["sbatch", "--parsable", "examples/wave/gradient.sh", f"--size={SIZE}", "--check"]
    # The ranks may outnumber the cores.
    job = Job(cluster, cluster.out(*argv, env={"OMPI_MCA_mpi_yield_when_idle": "1"}), cluster.work)

    wait_for(lambda: job.state in ("COMPLETED", "FAILED"), "the job to end", timeout_s=180)

    assert (job.state, job.field("NumNodes")) == ("COMPLETED", "2")
    assert "4 ranks" in job.log
    assert "bit-equal to the all-in-memory gradient: yes" in job.log
    sizes = re.search(r"history (\d+) bytes cache (\d+) bytes", job.log.replace(",", ""))
    assert int(sizes[1]) >= 10 * int(sizes[2])
    gradient = np.load(cluster.work / "gradient.npy")
    assert gradient.any()
    assert np.array_equal(gradient, gradient_in_memory(np.float32))
