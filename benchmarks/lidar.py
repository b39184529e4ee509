"""LiDAR: one real revisit beside Draco and LAZ, and an archive of three generated drives.

docs/benchmarks.md has the methods.
"""

import argparse
import json
import os
from pathlib import Path

PARTS = "pair", "archive"
DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object of figures")
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--data", type=Path, default=DATA, help="the public data")
    options = parser.parse_args()
    parts, revisit, found = options.only or PARTS, options.data / "lidar" / "kitti08", {}
    # Before numpy loads. Draco has one thread, and idle BLAS threads would count as our time.
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if "pair" in parts:
        if not revisit.is_dir():
            parser.error(f"--data={options.data}: it has no folder lidar/kitti08")
        import lidar_pair

        found |= lidar_pair.figures(revisit)
    if "archive" in parts:
        import lidar_archive

        found |= lidar_archive.figures()
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        print(*(f"{name:40} {value}" for name, value in found.items()), sep="\n")


if __name__ == "__main__":
    main()
