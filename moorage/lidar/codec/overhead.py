"""Guesses poses by correlating views from above, at every heading. It takes z to be up."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from moorage.lidar.codec.values import Floats

# In the alignment's voxels: a view is 135 m wide for a car's scan.
_PIXEL, _PIXELS = 2.0, 96
_HEADINGS, _GUESSES = 72, 4
# Voxels above the lowest in their column by this much are walls, trees or cars.
_RAISED = 0.7


def guesses(scan: Floats, reference: Floats) -> Iterator[Floats]:
    """The likeliest first. Both clouds lie around the origin, with a point for each voxel."""
    angles = np.arange(_HEADINGS) * 2 * np.pi / _HEADINGS
    views = _views(np.exp(1j * angles)[:, None] * _raised(scan))
    spectrum = np.fft.rfft2(_views(_raised(reference)[None]))
    # Broad shapes, such as the disc that each sensor sees, say nothing about the place.
    waves = np.hypot(np.fft.fftfreq(_PIXELS)[:, None], np.fft.rfftfreq(_PIXELS))
    spectrum *= np.minimum(waves / 0.1, 1)
    matches = np.fft.irfft2(np.fft.rfft2(views).conj() * spectrum).reshape(_HEADINGS, -1)
    scores = matches.max(axis=1)
    peaks = np.flatnonzero((scores >= np.roll(scores, 1)) & (scores >= np.roll(scores, -1)))
    for heading in peaks[np.argsort(-scores[peaks])][:_GUESSES]:
        pixels = np.array(divmod(int(matches[heading].argmax()), _PIXELS))
        cos, sin = np.cos(angles[heading]), np.sin(angles[heading])
        pose = np.eye(4)
        pose[:2, :2] = [[cos, -sin], [sin, cos]]
        pose[:2, 3] = ((pixels + _PIXELS // 2) % _PIXELS - _PIXELS // 2) * _PIXEL
        moved = scan @ pose[:3, :3].T + pose[:3, 3]
        floors = _floors(reference), _floors(moved)
        both = np.isfinite(floors[0]) & np.isfinite(floors[1])
        if both.any():
            pose[2, 3] = np.median(floors[0][both] - floors[1][both])
        yield pose


def _pixels(places: NDArray[np.complex128]) -> NDArray[np.int64]:
    x, y = (np.floor(part / _PIXEL).astype(np.int64) for part in (places.real, places.imag))
    return x % _PIXELS * _PIXELS + y % _PIXELS


def _places(points: Floats) -> NDArray[np.complex128]:
    return points[:, 0] + 1j * points[:, 1]


def _floors(points: Floats) -> Floats:
    floors = np.full(_PIXELS**2, np.inf)
    np.minimum.at(floors, _pixels(_places(points)), points[:, 2])
    return floors


def _raised(points: Floats) -> NDArray[np.complex128]:
    places = _places(points)
    return places[points[:, 2] > _floors(points)[_pixels(places)] + _RAISED]


def _views(places: NDArray[np.complex128]) -> NDArray[np.float32]:
    views = np.zeros((len(places), _PIXELS**2), np.float32)
    np.put_along_axis(views, _pixels(places), 1, axis=1)
    return views.reshape(-1, _PIXELS, _PIXELS)
