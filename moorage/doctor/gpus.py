"""Compares the GPUs that the driver shows with those that Slurm hands out."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator

from moorage.doctor import files, patience
from moorage.doctor.findings import Finding, Topic
from moorage.doctor.host import Host
from moorage.slurm.values import counts
from moorage.units import format_count

GPUS = Topic("gpus")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def check(host: Host) -> Iterator[Finding]:
    row = (host.nodes or {}).get(host.node)
    promised = counts(row.get("Gres", ""))["gpu"] if row else 0
    in_slurm = f"Slurm hands out {format_count(promised, 'GPU')}"
    if not (program := shutil.which("nvidia-smi", path=host.environment.get("PATH"))):
        if (host.root / "dev/kfd").exists():
            yield GPUS.note(f"AMD's driver is loaded, and its GPUs are not counted; {in_slurm}")
        elif promised or _on_the_bus(host):
            text = (
                f"{in_slurm}, PCI has {_on_the_bus(host)} of NVIDIA's, and there is no nvidia-smi"
            )
            yield GPUS.warning(text, "install the driver, or correct the node's Gres")
        else:
            yield GPUS.ok("none found")
        return
    ran = patience.run([program, "-L"], host.timeout_s, host.environment)
    if ran.status != 0:
        if ran.status is not None and not promised and not _on_the_bus(host):
            # Nodes with GPUs and without often boot one image.
            yield GPUS.ok("none found")
        else:
            say = GPUS.error if promised else GPUS.warning
            yield say(f"nvidia-smi fails: {ran.last_words}", "see `dmesg`, and reload the driver")
        return
    found: Counter[str] = Counter()
    for name, below in re.findall(
        r"(?m)^GPU \d+: (.*?)(?: \(UUID.*)?$((?:\n +MIG .*)*)", ran.output
    ):
        # Slurm counts each MIG instance as a GPU.
        instances = below.count("\n")
        found[f"MIG instance of {name}" if instances else name] += instances or 1
    shown = ", ".join(f"{count} x {name}" for name, count in found.items()) or "no GPU"
    text = f"the driver shows {shown}"
    if row is None:
        yield GPUS.note(f"{text}; not compared with Slurm")
    elif found.total() == promised:
        yield GPUS.ok(f"{text}, and {in_slurm}")
    elif "SLURM_JOB_ID" in host.environment:
        yield GPUS.note(f"{text} to this job, and {in_slurm}", "run outside a job")
    elif found.total() < promised:
        yield GPUS.error(f"{text}, but {in_slurm}", "see `dmesg` for a lost GPU, or correct Gres")
    else:
        fix = f"set Gres=gpu:{found.total()} for {host.node}, and list them in gres.conf"
        yield GPUS.warning(f"{text}, but {in_slurm}", fix)


def _on_the_bus(host: Host) -> int:
    return sum(
        files.value(device / "vendor") == _NVIDIA
        and files.value(device / "class").startswith(_DISPLAY_CLASS)
        for device in host.root.glob("sys/bus/pci/devices/*")
    )
