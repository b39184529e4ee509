"""`OffloadedAdamW` training distilgpt2 in bf16, against DeepSpeed's ZeRO-3 NVMe offload.

Run it as root, for FUSE. docs/benchmarks.md has the methods.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import offload_multipath
import offload_rivalry
import offload_split

PARTS = "speed", "memory", "multipath", "split"


def figures(home: Path, parts: list[str], python: str, rounds: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if {"speed", "memory"} & set(parts):
        offload_rivalry.require_deepspeed(python)
    if "speed" in parts:
        found |= offload_rivalry.speed(home, python, rounds)
    if "memory" in parts:
        rival = found.get("deepspeed_best", next(iter(offload_rivalry.RIVALS)))
        found |= offload_rivalry.memory(home, python, rival)
    if "multipath" in parts:
        found |= offload_multipath.figures(home)
    if "split" in parts:
        found |= offload_split.measure()
    return {name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object of figures")
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--dir", default="/var/tmp", help="on the disk to measure, with 3 GB free")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender")
    parser.add_argument(
        "--deepspeed-python", default=sys.executable, metavar="PATH", help="a Python with DeepSpeed"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds={options.rounds}: give 1 or more")
    if not Path(options.dir).is_dir():
        parser.error(f"--dir={options.dir}: not a folder")
    with tempfile.TemporaryDirectory(prefix="moorage-offload-", dir=options.dir) as home:
        parts = options.only or list(PARTS)
        found = figures(Path(home).resolve(), parts, options.deepspeed_python, options.rounds)
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        print(*(f"{name:40} {value}" for name, value in found.items()), sep="\n")


if __name__ == "__main__":
    main()
