"""`OffloadedAdamW` and DeepSpeed in turn, on one disk: time, bytes and memory, with checks."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from offload_disk import REMEDY, raw_rates

MIB, MB = 1 << 20, 10**6
CONTENDER = Path(__file__).with_name("offload_contender.py")
INSTALL = """\
  apt-get install g++ libaio-dev
  python3 -m venv ENV
  ENV/bin/pip install torch=={torch} transformers=={transformers} ninja setuptools wheel
  DS_ACCELERATOR=cpu ENV/bin/pip install --no-build-isolation deepspeed
then pass --deepspeed-python ENV/bin/python. Its first run compiles for some minutes."""
OURS = "moorage"
# The best of a search. DeepSpeed keeps any tensor smaller than a block in memory: at 16 MiB, those
# are the layers' gradients. It never cuts a parameter, so the embedding is one subgroup.
RIVALS: dict[str, dict[str, Any]] = {
    "halves": {"sub_group_size": 38_000_000, "aio": {"block_size": 16 * MIB}, "pins": "native"},
    "layers": {"sub_group_size": 5_000_000, "aio": {"block_size": 16 * MIB}, "pins": "torch"},
    "small_blocks": {"sub_group_size": 4_000_000, "aio": {"block_size": MIB}, "pins": "native"},
}
# For both sides' times. DeepSpeed's large temporaries would else be faulted in at every step.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# Of the fall in the loss. Rounding to bf16 alone makes for a hundredth.
LOSS_TOLERANCE = 0.03

Report = dict[str, Any]


def require_deepspeed(python: str) -> None:
    probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('deepspeed'))"
    try:
        subprocess.run([python, "-c", probe], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        same = {name: version(name).partition("+")[0] for name in ("torch", "transformers")}
        steps = INSTALL.format_map(same)
        raise SystemExit(f"no DeepSpeed in {python}; to get it:\n{steps}") from None


def speed(home: Path, python: str, rounds: int) -> dict[str, Any]:
    write_rate, read_rate = raw_rates(home)
    names = [OURS, *RIVALS]
    reports: dict[str, list[Report]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            reports[name].append(_turn("times", name, home, python))
            _check_transfers(name, reports[name][-1])

    def median(name: str, *keys: str) -> float:
        steps = [step for report in reports[name] for step in report["steps"]]
        return statistics.median(sum(step[key] for key in keys) for step in steps)

    def bytes_per_param(name: str) -> float:
        steps = [step for report in reports[name] for step in report["steps"]]
        moved = statistics.fmean(step["read_bytes"] + step["written_bytes"] for step in steps)
        return moved / reports[name][0]["params"]

    best = min(RIVALS, key=lambda name: median(name, "step_s"))
    best_update_s = min(median(name, "update_s") for name in RIVALS)
    losses = reports[OURS][0]["losses"]
    return {
        "bytes_per_param": bytes_per_param(OURS),
        "deepspeed_bytes_per_param": bytes_per_param(best),
        "speedup_vs_deepspeed": median(best, "step_s") / median(OURS, "step_s"),
        "update_speedup_vs_deepspeed": best_update_s / median(OURS, "update_s"),
        "step_s": median(OURS, "step_s"),
        "update_s": median(OURS, "update_s"),
        "deepspeed_step_s": median(best, "step_s"),
        "deepspeed_update_s": best_update_s,
        "deepspeed_best": best,
        **{f"deepspeed_{name}_step_s": median(name, "step_s") for name in RIVALS},
        **{f"deepspeed_{name}_bytes_per_param": bytes_per_param(name) for name in RIVALS},
        "disk_write_mb_per_s": write_rate / MB,
        "disk_read_mb_per_s": read_rate / MB,
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "loss_gap": max(_loss_gap(name, losses, r) for name in names for r in reports[name]),
    }


def memory(home: Path, python: str, rival: str) -> dict[str, float]:
    ours, theirs = (_turn("memory", name, home, python) for name in (OURS, rival))
    return {
        "memory_vs_cache": ours["extra_bytes"] / ours["cache_bytes"],
        "deepspeed_memory_vs_cache": theirs["extra_bytes"] / ours["cache_bytes"],
        "host_cache_mb": ours["cache_bytes"] / MB,
    }


def _turn(task: str, name: str, home: Path, deepspeed_python: str) -> Report:
    python = sys.executable if name == OURS else deepspeed_python
    # DeepSpeed runs the ninja that lies beside its Python.
    path = os.pathsep.join([os.path.dirname(os.path.abspath(python)), os.environ["PATH"]])
    env = os.environ | {"DS_ACCELERATOR": "cpu", "PATH": path}
    with tempfile.TemporaryDirectory(dir=home) as folder:
        report = Path(folder, "report.json")
        done = subprocess.run(
            [python, CONTENDER, task, folder, json.dumps(RIVALS.get(name, {})), report],
            env=env | KEEP_HEAP if task == "times" else env,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise SystemExit(f"{done.stdout}{done.stderr}{name} ended with {done.returncode}")
        return json.loads(report.read_text())


def _check_transfers(name: str, report: Report) -> None:
    if report["buffered_files"] or report["page_cache_bytes"] > MIB:
        raise SystemExit(
            f"{name} went through the page cache: {report['page_cache_bytes']} bytes are in it, "
            f"and {report['buffered_files']} lack O_DIRECT; {REMEDY}"
        )
    least = report["state_bytes"] - report["cache_bytes"]
    moved = min(step[key] for step in report["steps"] for key in ("read_bytes", "written_bytes"))
    if moved < least:
        raise SystemExit(
            f"a step of {name} moved {moved} bytes one way, but {least} do not fit the cache"
        )


def _loss_gap(name: str, ours: list[float], report: Report) -> float:
    theirs = report["losses"]
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    if not all(gap < LOSS_TOLERANCE * (ours[0] - ours[-1]) for gap in gaps):
        raise SystemExit(f"the contenders do not train alike: {ours} against {name}'s {theirs}")
    return max(gaps)
