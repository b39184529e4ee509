"""GPUs by name or by description. Rates are the makers' peaks, without sparsity."""

import math
import re
from typing import NamedTuple

from moorage.errors import BadInputError
from moorage.units import parse_size_bytes, printable

# Gigabytes a second, one way.
_PCIE_3, _PCIE_4, _PCIE_5 = 16, 32, 64
_AMD = ("MI300X", "MI325X")


class Gpu(NamedTuple):
    name: str
    # As CUDA reports it, which is less than the name says.
    memory_gib: float
    bandwidth_gb_s: float
    # At 16 bits.
    tflops: float
    # One way, to the other GPUs of its node.
    link_gb_s: float = _PCIE_4
    # NVIDIA's compute capability, or the nearest to it.
    capability: float = 8.0
    # One way, from its node to the others: 400 Gb/s.
    network_gb_s: float = 50

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    @property
    def shareable(self) -> bool:
        """By --gpu-mem."""
        return not self.name.startswith(_AMD)


# Of a chip's kinds, the first is what its bare name means.
GPUS = (
    Gpu("H100-80GB", 79.19, 3350, 989, 450, 9.0),
    Gpu("H100-80GB-PCIe", 79.19, 2000, 756, _PCIE_5, 9.0),
    Gpu("H100-94GB-NVL", 93.1, 3900, 835, _PCIE_5, 9.0),
    Gpu("H200-141GB", 139.8, 4800, 989, 450, 9.0),
    Gpu("H200-141GB-NVL", 139.8, 4800, 835, _PCIE_5, 9.0),
    Gpu("H800-80GB", 79.19, 3350, 989, 200, 9.0),
    Gpu("H20-96GB", 95.0, 4000, 148, 450, 9.0),
    Gpu("GH200-96GB", 95.0, 4000, 989, 150, 9.0),
    Gpu("GH200-144GB", 142.5, 4900, 989, 450, 9.0),
    Gpu("B200-180GB", 178.3, 7700, 2250, 900, 10.0),
    Gpu("GB200-186GB", 184.0, 8000, 2500, 900, 10.0),
    Gpu("B300-288GB", 267.6, 7700, 2250, 900, 10.3),
    Gpu("A100-80GB", 79.2, 2039, 312, 300),
    Gpu("A100-80GB-PCIe", 79.2, 1935, 312),
    Gpu("A100-40GB", 39.4, 1555, 312, 300),
    Gpu("A100-40GB-PCIe", 39.4, 1555, 312),
    Gpu("A800-80GB", 79.2, 2039, 312, 200),
    Gpu("A40-48GB", 44.4, 696, 150, _PCIE_4, 8.6),
    Gpu("A30-24GB", 23.5, 933, 165),
    Gpu("A10-24GB", 22.0, 600, 125, _PCIE_4, 8.6),
    Gpu("A10G-24GB", 22.0, 600, 70, _PCIE_4, 8.6),
    Gpu("L40S-48GB", 44.4, 864, 362, _PCIE_4, 8.9),
    Gpu("L40-48GB", 44.4, 864, 181, _PCIE_4, 8.9),
    Gpu("L20-48GB", 44.4, 864, 119, _PCIE_4, 8.9),
    Gpu("L4-24GB", 22.0, 300, 121, _PCIE_4, 8.9),
    Gpu("T4-16GB", 14.6, 320, 65, _PCIE_3, 7.5),
    Gpu("V100-32GB", 31.7, 900, 125, 150, 7.0),
    Gpu("V100-32GB-PCIe", 31.7, 900, 112, _PCIE_3, 7.0),
    Gpu("V100-16GB", 15.7, 900, 125, 150, 7.0),
    Gpu("V100-16GB-PCIe", 15.7, 900, 112, _PCIE_3, 7.0),
    Gpu("RTX-PRO-6000-96GB", 95.0, 1600, 500, _PCIE_5, 12.0),
    Gpu("RTX-6000-Ada-48GB", 47.4, 960, 364, _PCIE_4, 8.9),
    Gpu("RTX-A6000-48GB", 47.4, 768, 155, _PCIE_4, 8.6),
    Gpu("RTX-A5000-24GB", 23.5, 768, 111, _PCIE_4, 8.6),
    Gpu("RTX-5090-32GB", 31.3, 1792, 210, _PCIE_5, 12.0),
    Gpu("RTX-4090-24GB", 23.5, 1008, 165, _PCIE_4, 8.9),
    Gpu("RTX-3090-24GB", 23.5, 936, 71, _PCIE_4, 8.6),
    Gpu("MI300X-192GB", 191.9, 5300, 1307, 448, 9.0),
    Gpu("MI325X-256GB", 255.9, 6000, 1307, 448, 9.0),
)

_RATES = {
    "bandwidth": "bandwidth_gb_s",
    "tflops": "tflops",
    "link": "link_gb_s",
    "network": "network_gb_s",
    "capability": "capability",
}
_EXAMPLE = "memory=44G,bandwidth=864,tflops=362"
_NOISE = re.compile(
    r"nvidia|tesla|geforce|amd|instinct|rtx|hbm\d?e?|generation|blackwell|server|edition|[hd]gx"
)
_SIZE = re.compile(r"(?:(?<![a-z\d])(\d{2,3}) ?g(?:i?b)?|(?<=\d) (\d{2,3}))(?![a-z\d])")
_FORM = re.compile(r"sxm\d?|pcie|nvl(?!ink)|nvlink")


def find(text: str) -> Gpu:
    """`H100`, `NVIDIA A100-SXM4-40GB`, `L40S,network=12.5`, or all of a description."""
    parts = [part.strip() for part in text.split(",")]
    name = "" if "=" in parts[0] else parts.pop(0)
    changes = dict(map(_change, parts))
    if name or not changes:
        gpu = _named(name)
        return gpu._replace(name=gpu.name + " (changed)" * bool(changes), **changes)
    if not {"memory_gib", "bandwidth_gb_s", "tflops"} <= changes.keys():
        raise BadInputError(f"--gpu={printable(text)}: describe at least these: {_EXAMPLE}")
    return Gpu("the described GPU", **changes)


def alternatives(text: str) -> list[str]:
    """The GPUs of other sizes that the name could also mean."""
    found = [] if "memory" in text else _matching(text.partition(",")[0])
    return [gpu.name for gpu in found if gpu.memory_gib != found[0].memory_gib]


def _named(name: str) -> Gpu:
    if found := _matching(name):
        return found[0]
    raise BadInputError(
        f"--gpu={printable(name, 60)}: not a known GPU. Describe it, as in --gpu={_EXAMPLE}, "
        f"or name one of {', '.join(gpu.name for gpu in GPUS)}"
    )


def _traits(name: str) -> tuple[str, str, str]:
    """Its chip, its gigabytes and its form."""
    words = re.sub(r"[\W_]+", " ", name.lower())
    words = re.sub(r"(?<=\d00)(?=\d\d ?g)", " ", words)
    form = _FORM.search(words)
    words = " ".join(_NOISE.sub(" ", _FORM.sub(" ", words)).split())
    size = _SIZE.search(words)
    chip = _SIZE.sub("", words).replace(" ", "")
    return chip, size[1] or size[2] if size else "", form[0] if form else ""


def _matching(name: str) -> list[Gpu]:
    chip, size, form = _traits(name)
    if chip == "gh200" and size in ("120", "480"):
        # That is the CPU's memory.
        size = "96"
    kinds = [(gpu, *_traits(gpu.name)) for gpu in GPUS]
    kinds = [kind for kind in kinds if kind[1] == chip]
    if size:
        # Sites also name a GPU by what it reports, such as 46 for 48.
        kinds = [kind for kind in kinds if abs(int(size) / int(kind[2]) - 1) < 0.08]
    if form.startswith(("sxm", "nvlink")):
        return [gpu for gpu, *_ in kinds if gpu.link_gb_s > _PCIE_5]
    if form == "pcie":
        return [gpu for gpu, *_ in kinds if gpu.link_gb_s <= _PCIE_5]
    return [gpu for gpu, *_, its_form in kinds if form in ("", its_form)]


def _change(part: str) -> tuple[str, float]:
    key, _, value = (each.strip() for each in part.partition("="))
    try:
        if key == "memory":
            field, number = "memory_gib", parse_size_bytes(value) / 2**30
            if number < 1:
                raise ValueError
        else:
            field, number = _RATES[key], float(value)
        if not (math.isfinite(number) and 1e-3 <= number <= 1e6):
            raise ValueError
    except KeyError:
        why = f"the keys are memory, {', '.join(_RATES)}"
    except ValueError:
        why = "write a size such as 48G" if key == "memory" else "write a plain number above 0"
    else:
        return field, number
    raise BadInputError(f"--gpu: {printable(part, 60)}: {why}")
