"""Gives each matrix the format that the checkpoint, or --quantization, stores it in.

Embeddings, output heads, routers and encoders of images stay whole, as in nearly all checkpoints.
"""

from collections.abc import Callable
from typing import NamedTuple

from moorage.errors import BadInputError
from moorage.llm.advice.fields import Fields
from moorage.llm.advice.modules import Modules, names
from moorage.llm.advice.shapes import Format, Matrix, Model, Quantisation
from moorage.units import printable

KEYS = ("quantization_config", "compression_config")
_IGNORED = (
    "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "llm_int8_skip_modules"
)  # fmt: skip

_FP8 = Format(8, scale_bytes=4, arithmetic="fp8")
_FP8_BY_ROW = _FP8._replace(group_outputs=1)
_MXFP8 = Format(8, 1, 32, 1, "fp8")
_NVFP4 = Format(4, 1, 16, 1, "fp4")


class Scheme(NamedTuple):
    quantisation: Quantisation
    # The first that includes a matrix counts. None for modules is all, and for a format, whole.
    rules: list[tuple[Modules | None, Format | None]]


def _scheme(
    method: str, stored: Format, only: str | None = None, capability: float = 7.5
) -> Scheme:
    return Scheme(Quantisation(method, capability), [(Modules([only]) if only else None, stored)])


def _integers(bits: int, group: int, zero_points: bool) -> Format:
    """A group of -1 is a whole row."""
    if bits > 8:
        raise BadInputError(f"its quantisation has {bits} bits a weight; at most 8 can be modelled")
    return Format(bits, 1, group if group > 0 else None, 2 + zero_points * bits / 8)


def _block(config: Fields, key: str) -> Format:
    block = config.items(int, key)
    if len(block) != 2 or min(block) < 1:
        raise config.wrong(key, "two sizes") if config.has(key) else BadInputError(f"no {key}")
    return _FP8._replace(group_outputs=block[0], group_inputs=block[1])


def _fp8(config: Fields) -> Scheme:
    key = "weight_block_size"
    return _scheme("fp8", _block(config, key) if config.has(key) else _FP8)


def _awq(config: Fields) -> Scheme:
    group = config.count("group_size", "q_group_size", default=128, least=-1)
    return _scheme("awq", _integers(config.count("bits", "w_bit"), group, zero_points=True))


def _gptq(config: Fields) -> Scheme:
    def stored(fields: Fields) -> Format:
        group = fields.count("group_size", default=128, least=-1)
        return _integers(fields.count("bits"), group, not fields.flag("sym", default=True))

    rules: list[tuple[Modules | None, Format | None]] = []
    dynamic = config.part("dynamic")
    for key in dynamic.values:
        modules = Modules([f"re:{key.removeprefix('-:').removeprefix('+:')}"])
        skipped = key.startswith("-:")
        rules.append((modules, None if skipped else stored(dynamic.part(key).over(config.values))))
    return Scheme(Quantisation("gptq", 6.0), [*rules, (None, stored(config))])


def _compressed_format(group: Fields) -> Format | None:
    if not group.has("weights"):
        return None
    weights, inputs = group.part("weights"), group.part("input_activations")
    bits, input_bits = weights.count("num_bits"), inputs.count("num_bits", default=16)
    size = weights.count("group_size", default=-1, least=-1)
    if weights.text("type") != "float":
        stored = _integers(bits, size, not weights.flag("symmetric", default=True))
        return stored._replace(arithmetic="int8" if input_bits == 8 else "")
    if weights.text("strategy") == "block":
        stored = _block(weights, "block_structure")
    elif size > 0:
        stored = Format(bits, 1, size, 1, "fp8" if bits == 8 else "fp4")
    else:
        stored = _FP8_BY_ROW
    return stored if input_bits <= bits else stored._replace(arithmetic="")


def _compressed(config: Fields) -> Scheme:
    if config.part("sparsity_config").text("format") not in ("", "dense"):
        raise BadInputError("its sparse weights cannot be modelled")
    groups = config.part("config_groups")
    rules: list[tuple[Modules | None, Format | None]] = []
    for group in map(groups.part, groups.values):
        targets = group.items(str, "targets")
        rules.append((None if "Linear" in targets else Modules(targets), _compressed_format(group)))
    # A module's name goes before its class.
    rules.sort(key=lambda rule: rule[0] is None)
    fp8_cache = config.has("kv_cache_scheme")
    return Scheme(Quantisation("compressed-tensors", fp8_cache=fp8_cache), rules)


def _modelopt(config: Fields) -> Scheme:
    algorithm = config.text("quant_algo").upper()
    formats = {
        "FP8": _FP8,
        "FP8_PER_CHANNEL_PER_TOKEN": _FP8_BY_ROW,
        "MXFP8": _MXFP8,
        "NVFP4": _NVFP4,
    }
    if algorithm not in formats:
        raise BadInputError(f"its ModelOpt quantisation {printable(algorithm)} cannot be modelled")
    fp8_cache = config.text("kv_cache_quant_algo").upper() == "FP8" or config.has("kv_cache_scheme")
    return Scheme(Quantisation("modelopt", fp8_cache=fp8_cache), [(None, formats[algorithm])])


def _bitsandbytes(config: Fields) -> Scheme:
    # vLLM unpacks nested scales, and cannot split a checkpoint that is already packed.
    stored = Format(8, 1, None, 4) if config.flag("load_in_8bit") else Format(4, 1, 64, 4)
    return Scheme(Quantisation("bitsandbytes", 7.0, allows_tp=not config.values), [(None, stored)])


def _mxfp4(_: Fields) -> Scheme:
    return _scheme("mxfp4", Format(4, 1, 32, 1, padded_to=128), "experts", 8.0)


_SAVED: dict[str, Callable[[Fields], Scheme]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed,
    "fbgemm_fp8": lambda _: _scheme("fbgemm_fp8", _FP8_BY_ROW, capability=8.0),
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
# What vLLM can make of a whole checkpoint as it loads it.
_AT_LOAD = {
    "bitsandbytes": _bitsandbytes(Fields({})),
    "experts_int8": _scheme("experts_int8", Format(8, 1, None, 4), "experts", 8.0),
    "fp8": _scheme("fp8", _FP8),
}
# Kernels and other names for the same weights.
_SAME = {
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8"), "modelopt"),
    "compressed_tensors": "compressed-tensors",
    "gpt_oss_mxfp4": "mxfp4",
}


def applied(model: Model, config: Fields, flag: str | None) -> Model:
    scheme = _chosen(config, flag)
    if scheme is None:
        return model
    ignored = Modules(entry for key in _IGNORED for entry in config.items(str, key))
    rules = [(ignored, None), *scheme.rules]

    def stored(at: int, matrix: Matrix) -> Matrix:
        if matrix.name.endswith(".gate"):
            return matrix
        spellings = names(at, matrix.name)
        fitting = (each for modules, each in rules if modules is None or modules.include(spellings))
        return matrix._replace(format=next(fitting, None))

    layers = tuple(
        layer._replace(matrices=tuple(stored(at, matrix) for matrix in layer.matrices))
        for at, layer in enumerate(model.layers)
    )
    only_cache = scheme.quantisation.fp8_cache and not scheme.rules
    formats = (matrix.format for layer in layers for matrix in layer.matrices)
    # Counting them all whole would be a guess.
    if config.values and not only_cache and not any(formats):
        raise BadInputError(
            f"its quantisation, {scheme.quantisation.method}, cannot be modelled: it names none of "
            "the matrices that are known"
        )
    return model._replace(layers=layers, quantisation=scheme.quantisation)


def _chosen(config: Fields, flag: str | None) -> Scheme | None:
    asked = _SAME.get(flag or "", flag)
    if not config.values:
        if asked and asked not in _AT_LOAD:
            raise BadInputError(
                f"--quantization={printable(flag or '')}: this checkpoint is not quantised, so "
                f"give one that is, or one of {', '.join(_AT_LOAD)}"
            )
        return _AT_LOAD[asked] if asked else None
    method = config.text("quant_method").lower()
    method = _SAME.get(method, method)
    if method not in _SAVED:
        named = printable(method, 40) or "with no quant_method"
        raise BadInputError(
            f"its quantisation, {named}, cannot be modelled; {', '.join(_SAVED)} can"
        )
    if asked not in (None, method) and not (asked == "moe_wna16" and method in ("awq", "gptq")):
        raise BadInputError(
            f"--quantization={printable(flag or '')}: this checkpoint is {method}; omit the flag"
        )
    return _SAVED[method](config)
