"""A 2-D acoustic wave solver and its discrete adjoint, as in full-waveform inversion.

With m = (velocity * STEP_S / CELL_M)**2, the sponge's damping g and the five-point Laplacian L:

    (1 + g) u[n+1] = 2 u[n] - (1 - g) u[n-1] + m (L u[n] + source[n])

The misfit is half the squared difference between the receivers' traces and the observed ones. Its
adjoint q obeys the same equation backwards in time, with that difference r as the source, and

    d misfit / d velocity = 2 / velocity * sum over n of u[n] (L q[n] + r[n])

so the adjoint pass needs every forward field, last first. Each rank holds a slab of rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from mpi4py import MPI
    from numpy.typing import DTypeLike

CELL_M, STEP_S, PEAK_HZ = 10.0, 1.5e-3, 10.0
STABLE_M_PER_S = CELL_M / STEP_S / 2**0.5
MIN_SIZE = 32
# Two wavelengths in the top layer.
SPONGE_CELLS = 40
# Ahead of the wavefront, values fall through the denormals, which are many times slower. Adding
# and subtracting this rounds them to zero, far below the precision of the wave itself.
FLUSH = 1e-10


def velocity_model(size: int, lens: float = 1.0) -> np.ndarray:
    """Metres a second, by depth and offset: dipping, folded layers, and a slow lens off centre."""
    z, x = np.ogrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    depth = z - 0.12 * x + 0.02 * np.sin(9 * x)
    layers = np.array([2000, 2500, 3100, 2800, 3700])[np.digitize(depth, [0.22, 0.38, 0.55, 0.7])]
    blob = np.exp(-(((x - 0.6) / 0.16) ** 2) - ((z - 0.42) / 0.07) ** 2)
    return layers + 300 * z - 600 * lens * blob


class Solver:
    """One shot over a square model. Given `comm`, every rank makes the same calls."""

    def __init__(
        self,
        velocity: np.ndarray,
        steps: int | None = None,
        comm: MPI.Comm | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        size = len(velocity)
        rank, ranks = (0, 1) if comm is None else (comm.rank, comm.size)
        if velocity.shape != (size, size) or size < max(MIN_SIZE, ranks):
            raise ValueError(
                f"{velocity.shape}: give a square of side {max(MIN_SIZE, ranks)} or more"
            )
        if not 0 < velocity.min() <= velocity.max() < STABLE_M_PER_S:
            raise ValueError(f"velocities must lie between 0 and {STABLE_M_PER_S:.0f} m/s")
        self.comm, self.dtype = comm, np.dtype(dtype)
        # By default, time for the wavelet, and for the lens's echo to return.
        self.steps = 3 * size + 150 if steps is None else steps
        rows = slice(size * rank // ranks, size * (rank + 1) // ranks)
        self.velocity = velocity[rows].astype(dtype)
        self.shape, self.field_bytes = self.velocity.shape, self.velocity.nbytes

        width = min(SPONGE_CELLS, size // 6)
        cells = np.arange(size)
        ramp = (np.maximum(width - np.minimum(cells, cells[::-1]), 0) / width) ** 2
        damping = 3 / width * (ramp[rows, None] + ramp)
        push = (velocity[rows] * STEP_S / CELL_M) ** 2 / (1 + damping)
        # The side columns stay zero, so the stencil can run over the rows as one flat array.
        push[:, [0, -1]] = 0
        self.push, self.keep = push.astype(dtype), ((1 - damping) / (1 + damping)).astype(dtype)

        # Indices into the slab, which select nothing on the ranks that lack the row.
        row = width + 1 - rows.start
        line = slice(row, row + 1) if row >= 0 else slice(0)
        self.source, self.receivers = (line, 2 * size // 5), (line, slice(width, -width, 2))
        self.traces = np.zeros((self.steps, *self.velocity[self.receivers].shape), dtype)

    def forward(self) -> Iterator[np.ndarray]:
        """Yields each step's field, which later steps overwrite, and fills `traces`."""
        phase = (np.pi * (PEAK_HZ * STEP_S * np.arange(self.steps) - 1.2)) ** 2
        ricker = (1 - 2 * phase) * np.exp(-np.minimum(phase, 50))
        wave = _Wave(self)
        for step, amplitude in enumerate(ricker.astype(self.dtype)):
            wave.find_force(self.source, amplitude)
            field = wave.advance()
            self.traces[step] = field[self.receivers]
            yield field

    def record(self) -> np.ndarray:
        """The traces of a forward pass whose fields nobody needs."""
        for _ in self.forward():
            pass
        return self.traces.copy()

    def misfit(self, observed: np.ndarray | float = 0.0) -> float:
        """Of the latest forward pass."""
        mine = 0.5 * float(np.square(self.traces - observed, dtype=np.float64).sum())
        return mine if self.comm is None else self.comm.allreduce(mine)

    def gather(self, slab: np.ndarray) -> np.ndarray:
        """The whole grid, on every rank."""
        return slab if self.comm is None else np.concatenate(self.comm.allgather(slab))


class Adjoint:
    """The backward pass, after a whole forward one."""

    def __init__(self, solver: Solver, observed: np.ndarray | float = 0.0) -> None:
        self._solver, self._wave = solver, _Wave(solver)
        self._residuals = list(solver.traces - observed)
        self._sum = np.zeros(solver.shape, solver.dtype)
        self._product = np.empty_like(self._sum)

    def step(self, field: np.ndarray) -> None:
        """Takes the forward fields one by one, last first."""
        force = self._wave.find_force(self._solver.receivers, self._residuals.pop())
        self._sum += np.multiply(field, force, out=self._product)
        self._wave.advance()

    def gradient(self) -> np.ndarray:
        """Of the misfit by the velocity, on this rank's slab."""
        return 2 * self._sum / self._solver.velocity


class _Wave:
    """Two time levels, each with a halo row above and below. A step allocates no array."""

    def __init__(self, solver: Solver) -> None:
        rows, columns = solver.shape
        self._solver = solver
        self._now, self._before = np.zeros((2, rows + 2, columns), solver.dtype)
        self._force = np.empty(solver.shape, solver.dtype)

    def find_force(self, where: tuple[slice, slice | int], source: np.ndarray) -> np.ndarray:
        """L u + source, valid until `advance`."""
        self._exchange_halos()
        now, force, columns = self._now.ravel(), self._force.ravel(), self._solver.shape[1]
        np.multiply(now[columns:-columns], -4, out=force)
        for start in (0, columns - 1, columns + 1, 2 * columns):
            force += now[start : start + force.size]
        self._force[where] += source
        return self._force

    def advance(self) -> np.ndarray:
        # The scheme, rearranged to work in place: u + keep (u - u_before) + push force.
        now, after = self._now[1:-1], self._before[1:-1]
        np.subtract(now, after, out=after)
        after *= self._solver.keep
        self._force *= self._solver.push
        after += self._force
        after += now
        after += FLUSH
        after -= FLUSH
        self._now, self._before = self._before, self._now
        return after

    def _exchange_halos(self) -> None:
        comm, now = self._solver.comm, self._now
        if comm is None:
            return
        requests = []
        for peer, edge, halo in ((comm.rank - 1, 1, 0), (comm.rank + 1, -2, -1)):
            if 0 <= peer < comm.size:
                requests += [comm.Irecv(now[halo], peer), comm.Isend(now[edge], peer)]
        for request in requests:
            request.Wait()
