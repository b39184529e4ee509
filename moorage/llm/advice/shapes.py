"""A model, as far as its memory and speed go. Biases and norms are too small to count."""

from typing import Literal, NamedTuple


class Format(NamedTuple):
    """How a matrix's weights are stored."""

    bits: int
    # The weights that share a scale: so many outputs by so many inputs, or None for all.
    group_outputs: int | None = None
    group_inputs: int | None = None
    # With the group's zero point.
    scale_bytes: float = 0
    # What the GPU multiplies, if it is able to.
    arithmetic: Literal["", "int8", "fp8", "fp4"] = ""
    # The kernels round outputs and inputs up to this, so any split will do.
    padded_to: int = 1


class Matrix(NamedTuple):
    # As in a checkpoint, below its layer.
    name: str
    outputs: int
    inputs: int
    # What tensor parallelism divides. `kv` is outputs, down to one head.
    split: Literal["outputs", "inputs", "kv", "nothing"]
    # Of routed experts; 0 for a matrix that every token passes.
    experts: int = 0
    # None is the model's own dtype.
    format: Format | None = None

    @property
    def parameters(self) -> int:
        return self.outputs * self.inputs * max(1, self.experts)


class Layer(NamedTuple):
    matrices: tuple[Matrix, ...]
    # The latest tokens that it attends to, or None for all.
    window: int | None = None

    @property
    def experts(self) -> int:
        return max(matrix.experts for matrix in self.matrices)


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    # Of latent attention: the values that are cached for a token, whatever the heads.
    latent_size: int = 0


class Tower(NamedTuple):
    """An encoder of images, in parameters."""

    split: int = 0
    whole: int = 0


class Quantisation(NamedTuple):
    method: str
    # The oldest NVIDIA GPUs that vLLM runs it on.
    capability: float = 7.5
    # The checkpoint asks for an 8-bit cache.
    fp8_cache: bool = False
    allows_tp: bool = True


class Model(NamedTuple):
    architecture: str
    layers: tuple[Layer, ...]
    attention: Attention
    hidden_size: int
    vocabulary: int
    # The output head is the embedding.
    tied: bool
    # vLLM builds the embedding and the head on every stage of a pipeline.
    ends_on_every_stage: bool
    experts_per_token: int
    # Parameters of learned positions, and values in the rotary embedding's tables.
    position_parameters: int
    rotary_values: int
    tower: Tower
    # What --max-model-len may be in some release of vLLM, in all of them, and is by default.
    longest_tokens: int
    agreed_tokens: int
    default_tokens: int
    allows_float16: bool
    quantisation: Quantisation | None = None

    @property
    def parameters(self) -> int:
        in_layers = sum(matrix.parameters for layer in self.layers for matrix in layer.matrices)
        ends = self.vocabulary * self.hidden_size * (1 if self.tied else 2)
        return in_layers + ends + self.position_parameters + sum(self.tower)
