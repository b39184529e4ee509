"""vLLM's flags, read as it reads them, with its defaults for the model and the GPU."""

import re
from typing import NamedTuple

from moorage.errors import BadInputError
from moorage.llm.advice.gpus import Gpu
from moorage.llm.advice.shapes import Model
from moorage.units import printable

# The release whose start-ups were measured.
MEASURED = (0, 19)
# From here on CUDA graphs come out of the cache's memory, and its tokens are logged another way.
LATER = (0, 21)

_DTYPE_BYTES = {"half": 2, "float16": 2, "bfloat16": 2, "float": 4, "float32": 4}
_CACHE_BYTES = {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "float16": 2, "bfloat16": 2}


class Flags(NamedTuple):
    """As they were given. A `max_model_len` of -1 is `auto`."""

    max_model_len: int | None = None
    gpu_memory_utilization: float | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    version: tuple[int, int] | None = None


class Engine(NamedTuple):
    max_model_len: int
    # vLLM may lower that to what fits.
    shortens: bool
    utilization: float
    max_num_seqs: int
    max_num_batched_tokens: int
    dtype_bytes: int
    cache_dtype_bytes: int
    later: bool


def parse_count(flag: str, text: str | None) -> int | None:
    """`32k` is 32,000 and `32K` is 32,768."""
    if text is None:
        return None
    if flag == "--max-model-len" and text.strip().lower() in ("auto", "-1"):
        return -1
    match = re.fullmatch(r"(\d{1,10})([KM]?)|(\d{1,10}(?:\.\d+)?)([km])", text.strip(), re.ASCII)
    if match:
        unit = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[match[2] or match[4] or ""]
        if tokens := int(float(match[1] or match[3]) * unit):
            return tokens
    raise BadInputError(f"{flag}={printable(text)}: not a count; write 8192, 8K or 8k")


def parse_version(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(?:\D\S*)?", text.strip(), re.ASCII)
    if not match:
        raise BadInputError(f"--vllm-version={printable(text)}: not a version; write 0.32")
    return int(match[1]), int(match[2])


def resolve(flags: Flags, model: Model, gpu: Gpu) -> Engine:
    later = (flags.version or MEASURED) >= LATER
    utilization = flags.gpu_memory_utilization
    if utilization is None:
        utilization = 0.92 if later else 0.9
    if not 0 < utilization <= 1:
        raise BadInputError(
            f"--gpu-memory-utilization={utilization:g}: write a share of at most 1, such as 0.9"
        )
    length = flags.max_model_len
    length = model.default_tokens if length is None or length == -1 else length
    if length > model.longest_tokens:
        raise BadInputError(
            f"--max-model-len={length}: the model's longest context is {model.longest_tokens}"
        )
    large = gpu.memory_gib >= 70 and "A100" not in gpu.name
    seqs = flags.max_num_seqs or (1024 if large else 256)
    usual = 16_384 if later and gpu.memory_gib >= 160 else 8192 if large else 2048
    tokens = flags.max_num_batched_tokens or min(usual, seqs * length)
    if flags.max_num_seqs and seqs > tokens:
        raise BadInputError(
            f"--max-num-seqs={seqs}: vLLM wants it at most --max-num-batched-tokens, here {tokens}"
        )
    dtype_bytes = _dtype_bytes(flags.dtype, model, gpu)
    cache_bytes = 1 if model.quantisation and model.quantisation.fp8_cache else dtype_bytes
    if flags.kv_cache_dtype != "auto":
        cache_bytes = _choice("--kv-cache-dtype", flags.kv_cache_dtype, _CACHE_BYTES)
    shortens = flags.max_model_len == -1
    return Engine(
        length, shortens, utilization, min(seqs, tokens), tokens, dtype_bytes, cache_bytes, later
    )


def _dtype_bytes(dtype: str, model: Model, gpu: Gpu) -> int:
    has_bfloat16 = gpu.capability >= 8
    if dtype == "auto":
        # vLLM halves a float32 checkpoint.
        return 2 if has_bfloat16 or model.allows_float16 else 4
    size = _choice("--dtype", dtype, _DTYPE_BYTES)
    if dtype == "bfloat16" and not has_bfloat16:
        raise BadInputError(f"--dtype=bfloat16: {gpu.name} has none; omit the flag")
    if dtype in ("half", "float16") and not model.allows_float16:
        raise BadInputError(f"--dtype={dtype}: vLLM refuses it for {model.architecture}")
    return size


def _choice(flag: str, value: str, sizes: dict[str, int]) -> int:
    if value not in sizes:
        raise BadInputError(f"{flag}={printable(value)}: write auto, {', '.join(sizes)}")
    return sizes[value]
