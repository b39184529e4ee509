"""An archive of three generated drives of one route, beside no references, Draco and LAZ."""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import lidar_pair_peers as peers
import numpy as np
from lidar_pair import METRES, PEERS, POINT_BYTES, errors, read
from scipy.spatial import KDTree

from moorage.lidar import bounds, codec
from moorage.lidar.archive import adding, getting, survey
from moorage.lidar.archive.drives import Drive
from moorage.lidar.archive.source import Source
from moorage.lidar.files.recording import find_recording

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "lidar"))
import generate

# The archive's constants were chosen on seed 0, and the codec was trained on 1000 and up.
SEED, DRIVES, SCANS = 7, 3, 36
# The archive keeps each pose, so the others must too. They pay for no index and no checksum.
POSE_BYTES = 96


def quietly(share):
    pass


def snapped_error(scan, tree, step_m, kind):
    cells, origin = peers.merged(scan, step_m)
    return errors(tree, cells * step_m + origin)[kind]


def peers_on(scan, tree, step_m, kind, sizes):
    """Adds each one's bytes, and returns the error of what they decode to."""
    clouds = []
    for peer, (pack, unpack) in PEERS.items():
        data = pack(scan, step_m)
        sizes[peer] += len(data) + POSE_BYTES
        clouds.append(unpack(data))
    # Both decode to one grid, so one measure serves.
    assert np.allclose(*(np.sort(cloud, axis=0) for cloud in clouds), atol=1e-3)
    return errors(tree, clouds[0])[kind]


def at_tolerance(folders, scratch, kind):
    archive, tolerance = scratch / kind, codec.Tolerance(kind, METRES)
    start = time.process_time()
    for folder in folders:
        adding.add(archive, Source(find_recording(folder, None, None), tolerance), (0, 1), quietly)
    add_s, get_s, points, step_m = time.process_time() - start, [], 0, None
    sizes, ours, theirs = Counter(), [], []
    for path in (path for folder in folders for path in sorted(folder.glob("*.bin"))):
        scan, out = read(path), scratch / "got.bin"
        tree = KDTree(scan, balanced_tree=False)
        points += len(scan)
        # Each from nothing, as a command would.
        start = time.process_time()
        getting.get_scan(Drive.asked_for(archive, path.parent.name), path.stem, out)
        get_s.append(time.process_time() - start)
        ours.append(errors(tree, read(out))[kind])
        alone = codec.encode(scan, bounds.for_codec(tolerance))
        sizes["no_reference"] += len(alone.data) + POSE_BYTES
        # The peers' grid follows their error, so they meet the bound only on average.
        step_m = step_m or METRES * METRES / snapped_error(scan, tree, METRES, kind)
        theirs.append(peers_on(scan, tree, step_m, kind, sizes))
        step_m *= METRES / theirs[-1]
    if max(ours) > METRES:
        raise SystemExit(f"the archive's {kind} error is {max(ours)} m")

    name, raw_bytes = f"{kind}_15cm", POINT_BYTES * points
    size_bytes = sum(path.stat().st_size for path in archive.rglob("*") if path.is_file())
    drives = survey.survey(archive, None, False, quietly)
    return {
        f"archive_ratio_{name}": round(raw_bytes / size_bytes, 1),
        **{f"archive_ratio_{name}_{k}": round(raw_bytes / each, 1) for k, each in sizes.items()},
        f"archive_error_m_{name}": round(max(ours), 4),
        f"archive_mean_error_m_{name}_peers": round(float(np.mean(theirs)), 4),
        f"archive_bytes_{name}": size_bytes,
        f"archive_map_bytes_{name}": sum(drive.map_bytes for drive in drives),
        f"archive_key_scans_{name}": sum(drive.key_scans for drive in drives),
        f"archive_add_ms_{name}": round(1000 * add_s / len(ours)),
        f"archive_get_ms_{name}": round(1000 * float(np.median(get_s))),
    }


def figures():
    with tempfile.TemporaryDirectory() as name:
        scratch, sensor = Path(name), generate.Sensor()
        folders = [
            generate.write_drive(scratch / f"drive-{at}", generate.drive(SEED, at, SCANS, sensor))
            for at in range(DRIVES)
        ]
        # So that compiling is not timed.
        first, second = map(read, sorted(folders[0].glob("*.bin"))[:2])
        for kind in ("rmse", "max"):
            packed = codec.encode(second, codec.Tolerance(kind, METRES), [codec.Reference(first)])
            codec.decode(packed.data, [first])
        found = at_tolerance(folders, scratch, "rmse") | at_tolerance(folders, scratch, "max")
    return {"archive_generated_scans": DRIVES * SCANS} | found
