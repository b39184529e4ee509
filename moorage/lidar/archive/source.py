"""A drive that is being added: its scans, where each lies, and what tells it from another."""

import functools
from dataclasses import dataclass

import numpy as np
import xxhash

from moorage.lidar.archive.manifest import Manifest
from moorage.lidar.archive.segments import pose_bytes
from moorage.lidar.codec import Tolerance
from moorage.lidar.files.recording import Recording
from moorage.lidar.files.scans import read_scan
from moorage.lidar.frames import moved

# No LiDAR sees this far, so a scan that lies further from its origin is in map coordinates.
_SENSOR_RANGE_M = 1000.0


@dataclass(frozen=True)
class Scan:
    number: int
    name: str
    points: np.ndarray
    pose: np.ndarray
    place: np.ndarray
    checksum: int


@dataclass(frozen=True)
class Source:
    recording: Recording
    tolerance: Tolerance

    def scan(self, number: int) -> Scan:
        path, pose = self.recording.files[number], self.recording.poses[number]
        points = read_scan(path)
        # Of the points and not the file, which may since have been converted.
        checksum = xxhash.xxh3_64((points + 0.0).astype("<f8").tobytes() + pose_bytes(pose))
        checksum.update(f"{self.tolerance.kind} {self.tolerance.metres!r} {path.stem}".encode())
        centre = np.median(points, axis=0) if self._is_placed(points) else np.zeros(3)
        return Scan(number, path.stem, points, pose, moved(centre, pose), checksum.intdigest())

    def manifest(self) -> Manifest:
        first, positions = self.scan(0), self.recording.poses[:, :3, 3]
        area = tuple(positions.min(axis=0).tolist()), tuple(positions.max(axis=0).tolist())
        return Manifest(
            measure=self.tolerance.kind,
            metres=self.tolerance.metres,
            poses=xxhash.xxh3_64_hexdigest(pose_bytes(self.recording.poses)),
            first_scan=f"{first.checksum:016x}",
            area=None if self._is_placed(first.points) else area,
            scans=tuple(path.stem for path in self.recording.files),
        )

    def _is_placed(self, points: np.ndarray) -> bool:
        """Whether the scan is in map coordinates, so that its pose does not say where it lies."""
        return self._has_no_poses or bool(np.median(np.abs(points[::64]).max(1)) > _SENSOR_RANGE_M)

    @functools.cached_property
    def _has_no_poses(self) -> bool:
        return bool((self.recording.poses == np.eye(4)).all())
