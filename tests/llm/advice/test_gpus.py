import pytest

from moorage.errors import BadInputError
from moorage.llm.advice import gpus


def test_every_gpu_is_found_by_its_own_name():
    assert tuple(gpus.find(gpu.name) for gpu in gpus.GPUS) == gpus.GPUS


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("h100", "H100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100-80GB"),
        ("H100-SXM5", "H100-80GB"),
        ("H100 PCIe", "H100-80GB-PCIe"),
        ("h100_nvl", "H100-94GB-NVL"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB-PCIe"),
        ("a100-40", "A100-40GB"),
        ("a10040gb", "A100-40GB"),
        ("l40s-46g", "L40S-48GB"),
        ("A10", "A10-24GB"),
        ("a10g", "A10G-24GB"),
        ("Tesla V100-SXM2-16GB", "V100-16GB"),
        ("NVIDIA GH200 480GB", "GH200-96GB"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090-24GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada-48GB"),
        ("rtxa6000", "RTX-A6000-48GB"),
        ("AMD Instinct MI300X", "MI300X-192GB"),
    ],
)
def test_names_from_nvidia_smi_and_slurm_are_understood(typed, name):
    assert gpus.find(typed).name == name


def test_a_gpu_can_be_described_or_changed():
    assert gpus.find("memory=48G, bandwidth=864,tflops=362")[1:4] == (48, 864, 362)
    assert gpus.find("H200,network=12.5")[1:] == (*gpus.find("H200")[1:-1], 12.5)


def test_a_name_of_two_sizes_tells_of_the_other():
    assert gpus.alternatives("A100") == ["A100-40GB", "A100-40GB-PCIe"]
    assert gpus.alternatives("A100-80GB") == []


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("H100-40GB", "not a known GPU"),
        ("", "not a known GPU"),
        ("memory=48G", "describe at least"),
        ("L4,memory=48", "a size such as 48G"),
        ("L4,tflops=nan", "a plain number"),
        ("L4,speed=1", "the keys are"),
    ],
)
def test_an_unknown_gpu_is_never_guessed(typed, cause):
    with pytest.raises(BadInputError, match=cause):
        gpus.find(typed)
