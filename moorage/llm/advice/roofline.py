"""How long one stage takes over a batch: each part waits for memory or for arithmetic."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.llm.advice import capacity, sharding
from moorage.llm.advice.engine import Engine
from moorage.llm.advice.gpus import Gpu
from moorage.llm.advice.load import Load
from moorage.llm.advice.shapes import Layer, Matrix, Model
from moorage.llm.advice.sharding import Layout, Stage

Array = NDArray[np.float64]

# The rows of a stage's times.
PARTS = BANDWIDTH, COMPUTE, INTERCONNECT = range(3)
# The compute capability from which each is so many times as fast as 16 bits.
_ARITHMETIC = {"int8": (7.5, 2), "fp8": (8.9, 2), "fp4": (10.0, 4)}
# float32 gets no tensor cores.
_FLOAT32_SPEED = 1 / 16
# Rough counts: a layer's kernels, and what a mixture of experts or latent attention adds.
_KERNELS, _MORE_KERNELS = 10, 8
# Norms and residuals read or write the whole hidden state so often in a layer, on every GPU.
_HIDDEN_PASSES = 8
# The sampler reads or writes each logit about eight times, as float32.
_LOGIT_BYTES = 32


class Rates(NamedTuple):
    """How far a real server is from the makers' peaks."""

    # benchmarks/serving_advice.py fits these two to all-reduces that were measured on a DGX H100.
    all_reduce_s: float = 30.4e-6
    link_share: float = 0.781
    # The others are assumed.
    bandwidth_share: float = 0.8
    compute_share: float = 0.6
    # The least that a kernel takes in a CUDA graph.
    kernel_s: float = 4e-6
    # The CPU's work for a request in a step: scheduling, preparing inputs, and sending the token.
    host_s: float = 20e-6
    # What a message between nodes adds.
    network_s: float = 30e-6


ASSUMED = Rates()


class Roofline(NamedTuple):
    model: Model
    layout: Layout
    engine: Engine
    gpu: Gpu
    gpus_per_node: int
    load: Load
    rates: Rates = ASSUMED

    def stage_s(self, stage: Stage, decodes: float, prefill: Array) -> Array:
        """A row for each part, and a column for each count of prompt tokens beside the decodes."""
        times = np.zeros((len(PARTS), len(prefill)))
        tokens = decodes + prefill
        state_bytes = tokens * self.model.hidden_size * self.engine.dtype_bytes
        for layer, count in stage.layers:
            times += count * self._layer_s(layer, decodes, prefill)
        layers = len(stage.places)
        times[BANDWIDTH] += layers * _HIDDEN_PASSES * state_bytes / self._bytes_a_s
        times[INTERCONNECT] += 2 * layers * self._all_reduce_s(state_bytes)
        if stage.last:
            times += self._sampling_s(decodes)
        else:
            times[INTERCONNECT] += self._send_s(stage, 2 * state_bytes)
        return times

    @property
    def _bytes_a_s(self) -> float:
        return self.gpu.bandwidth_gb_s * 1e9 * self.rates.bandwidth_share

    def _flops_a_s(self, matrix: Matrix | None = None) -> float:
        speed = 1 if self.engine.dtype_bytes == 2 else _FLOAT32_SPEED
        if matrix and matrix.format and matrix.format.arithmetic:
            capability, faster = _ARITHMETIC[matrix.format.arithmetic]
            speed = faster if self.gpu.capability >= capability else speed
        return self.gpu.tflops * 1e12 * self.rates.compute_share * speed

    def _layer_s(self, layer: Layer, decodes: float, prefill: Array) -> Array:
        tokens, experts = decodes + prefill, layer.experts
        times = self._product_s([each for each in layer.matrices if not each.experts], tokens, 1)
        if experts:
            # Only the experts that some token chose are read. Routing is taken to be even.
            chosen = self.model.experts_per_token / experts
            routed = [each for each in layer.matrices if each.experts]
            times += self._product_s(routed, tokens * chosen, 1 - (1 - chosen) ** tokens)
        extras = bool(experts) + bool(self.model.attention.latent_size)
        times[COMPUTE] += (_KERNELS + _MORE_KERNELS * extras) * self.rates.kernel_s
        return times + self._attention_s(layer.window, decodes, prefill)

    def _product_s(self, matrices: Iterable[Matrix], tokens: Array, read: Array | float) -> Array:
        reading_s = arithmetic_s = 0.0
        for matrix in matrices:
            reading_s += sharding.matrix_bytes(matrix, self.engine.dtype_bytes) / self._bytes_a_s
            arithmetic_s += 2 * matrix.parameters / self._flops_a_s(matrix)
        return _slower(reading_s * read, arithmetic_s * tokens)

    def _attention_s(self, window: int | None, decodes: float, prefill: Array) -> Array:
        heads, _, key_size, value_size, latent_size = self.model.attention
        pair_s = 2 * heads / self.layout.tp / self._flops_a_s()
        seen = decodes * self.load.contexts.clip(1, window).mean()
        size_bytes = seen * capacity.token_bytes(self.model, self.layout.tp, self.engine)
        # Each head works on the whole latent, as its key and as its value.
        arithmetic_s = seen * pair_s * (2 * latent_size or key_size + value_size)
        times = _slower(size_bytes / self._bytes_a_s, np.full_like(prefill, arithmetic_s))
        before = self.load.prompt_places.clip(1, window).mean()
        times[COMPUTE] += prefill * before * pair_s * (key_size + value_size)
        return times

    def _sampling_s(self, decodes: float) -> Array:
        model, rows = self.model, np.array([decodes])
        head = Matrix("lm_head", model.vocabulary // self.layout.tp, model.hidden_size, "outputs")
        times = self._product_s([head], rows, 1)
        logits = rows * model.vocabulary
        times[BANDWIDTH] += logits * _LOGIT_BYTES / self._bytes_a_s
        # Gathering moves half of what an all-reduce does.
        times[INTERCONNECT] += self._all_reduce_s(logits * self.engine.dtype_bytes / 2)
        return times

    @property
    def _gpus_in_node(self) -> int:
        return self.layout.tp * self.layout.pp // self.layout.nodes(self.gpus_per_node)

    def _all_reduce_s(self, size_bytes: Array) -> Array:
        tp = self.layout.tp
        if tp == 1:
            return np.zeros_like(size_bytes)
        crosses = self._gpus_in_node % tp != 0
        return self._message_s(2 * (tp - 1) / tp * size_bytes, crosses)

    def _send_s(self, stage: Stage, size_bytes: Array) -> Array:
        ends_node = (stage.number + 1) * self.layout.tp % self._gpus_in_node == 0
        return self._message_s(size_bytes, ends_node)

    def _message_s(self, size_bytes: Array, crosses_nodes: bool) -> Array:
        gb_s, latency_s = self.gpu.link_gb_s, self.rates.all_reduce_s
        if crosses_nodes:
            gb_s, latency_s = min(gb_s, self.gpu.network_gb_s), latency_s + self.rates.network_s
        return latency_s + size_bytes / (gb_s * 1e9 * self.rates.link_share)


def _slower(reading_s: Array | float, arithmetic_s: Array) -> Array:
    """The time of the slower, in its part's row."""
    times = np.zeros((len(PARTS), len(arithmetic_s)))
    times[BANDWIDTH] = np.where(reading_s >= arithmetic_s, reading_s, 0)
    times[COMPUTE] = np.where(reading_s >= arithmetic_s, 0, arithmetic_s)
    return times
