"""How vLLM divides a model among GPUs, and which divisions it refuses."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from moorage.llm.advice.shapes import Layer, Matrix, Model

# vLLM pads the vocabulary to this.
_VOCABULARY_STEP = 64
# It splits an expert's groups of integers until they fit, down to this.
_LEAST_GROUP = 32


class Layout(NamedTuple):
    """So many replicas, each a pipeline of `pp` stages on `tp` GPUs a stage."""

    dp: int
    tp: int
    pp: int

    def nodes(self, gpus_per_node: int) -> int:
        """Of one replica. vLLM takes as many GPUs from each."""
        size = self.tp * self.pp
        return next(n for n in range(1, size + 1) if size % n == 0 and size // n <= gpus_per_node)


class Stage(NamedTuple):
    number: int
    # Its layers' places in the model.
    places: range
    # Each distinct layer, as one GPU has it, and how many are like it.
    layers: tuple[tuple[Layer, int], ...]
    last: bool


def layouts(gpus: int) -> Iterator[Layout]:
    for tp in _divisors(gpus):
        for pp in _divisors(gpus // tp):
            yield Layout(gpus // tp // pp, tp, pp)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def objection(model: Model, layout: Layout) -> str | None:
    tp, (heads, kv_heads, *_) = layout.tp, model.attention
    if layout.pp > len(model.layers):
        return f"it has only {len(model.layers)} layers"
    if tp == 1:
        return None
    if heads % tp:
        return f"its {heads} attention heads do not divide by {tp}"
    if kv_heads % tp and tp % kv_heads:
        return f"its {kv_heads} KV heads do not divide by {tp}"
    if padded_vocabulary(model) % tp:
        return f"its vocabulary of {padded_vocabulary(model):,} does not divide by {tp}"
    if model.quantisation and not model.quantisation.allows_tp:
        return f"vLLM cannot split {model.quantisation.method}'s weights"
    matrices = dict.fromkeys(matrix for layer in model.layers for matrix in layer.matrices)
    return next(filter(None, (_indivisible(model, matrix, tp) for matrix in matrices)), None)


def _indivisible(model: Model, matrix: Matrix, tp: int) -> str | None:
    stored, by_inputs = matrix.format, matrix.split == "inputs"
    if matrix.split == "nothing" or (stored and stored.padded_to > 1):
        return None
    size, name = matrix.inputs if by_inputs else matrix.outputs, matrix.name.replace(".0.", ".")
    parts = min(tp, model.attention.kv_heads) if matrix.split == "kv" else tp
    if size % parts:
        return f"the {size:,} of {name} do not divide by {tp}"
    group = stored and (stored.group_inputs if by_inputs else stored.group_outputs)
    if stored and group and matrix.experts and stored.group_outputs == 1:
        group = min(group, _LEAST_GROUP)
    if group and size // parts % group:
        return f"{name} would be {size // parts:,} wide, and is quantised in groups of {group}"
    return None


def padded_vocabulary(model: Model) -> int:
    return _rounded_up(model.vocabulary, _VOCABULARY_STEP)


def stages(model: Model, layout: Layout) -> list[Stage]:
    each, spare = divmod(len(model.layers), layout.pp)
    # The spare layers go to the stages before the last, which has the output head.
    sizes = [each + (layout.pp - 1 - spare <= at < layout.pp - 1) for at in range(layout.pp)]
    found, start = [], 0
    for number, size in enumerate(sizes):
        alike = Counter(model.layers[start : start + size])
        layers = tuple((_shard(model, layer, layout.tp), count) for layer, count in alike.items())
        found.append(Stage(number, range(start, start + size), layers, number == layout.pp - 1))
        start += size
    return found


def _shard(model: Model, layer: Layer, tp: int) -> Layer:
    def part(matrix: Matrix) -> Matrix:
        parts = {"outputs": tp, "kv": min(tp, model.attention.kv_heads)}.get(matrix.split, 1)
        step = matrix.format.padded_to if matrix.format else 1
        return matrix._replace(
            outputs=_rounded_up(matrix.outputs / parts, step),
            inputs=_rounded_up(matrix.inputs / (tp if matrix.split == "inputs" else 1), step),
        )

    return layer._replace(matrices=tuple(map(part, layer.matrices)))


def _rounded_up(size: float, step: int) -> int:
    return math.ceil(size / step) * step


def matrix_bytes(matrix: Matrix, dtype_bytes: int) -> float:
    stored = matrix.format
    if stored is None:
        return matrix.parameters * dtype_bytes
    scales = (
        math.ceil(matrix.outputs / (stored.group_outputs or matrix.outputs))
        * math.ceil(matrix.inputs / (stored.group_inputs or matrix.inputs))
        * max(1, matrix.experts)
    )
    return matrix.parameters * stored.bits / 8 + scales * stored.scale_bytes


def weight_bytes(model: Model, stage: Stage, tp: int, dtype_bytes: int) -> float:
    """On each of the stage's GPUs."""
    first = stage.number == 0 or model.ends_on_every_stage
    last = stage.last or model.ends_on_every_stage
    ends = int(first or last) if model.tied else first + last
    # Every stage builds the encoder of images, though only the first runs it.
    values = (ends * padded_vocabulary(model) * model.hidden_size + model.tower.split) / tp
    values += model.tower.whole + model.position_parameters + model.rotary_values
    total = values * dtype_bytes
    for layer, count in stage.layers:
        for matrix in layer.matrices:
            total += count * matrix_bytes(matrix, dtype_bytes)
            if matrix.name.endswith("kv_b_proj") and matrix.format:
                # Decoding folds it into the query, from a copy that is not quantised.
                total += count * matrix.parameters * dtype_bytes
    return total
