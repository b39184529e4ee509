"""What a GPU holds beside the weights, and so what is left for the KV cache."""

from typing import NamedTuple

from moorage.llm.advice import sharding
from moorage.llm.advice.engine import Engine
from moorage.llm.advice.shapes import Model
from moorage.llm.advice.sharding import Stage

GIB = 2**30
# A process's CUDA context, which vLLM leaves out of its budget.
CONTEXT_BYTES = GIB // 2
# The most tokens that latent attention expands at once.
_EXPANDED_TOKENS = 1 << 16


class Overheads(NamedTuple):
    """benchmarks/serving_advice.py fits these to measured start-ups of vLLM 0.19 on H100."""

    # The sampler's copies of one logit, beside the head's own.
    logit_bytes: float = 12.96
    # A layer's peak, as a multiple of its feed-forward part's tensors.
    forward_factor: float = 1.145
    # Outside PyTorch: the libraries' workspaces, and with tensor parallelism, NCCL's buffers too.
    libraries_gib: float = 0.256
    libraries_with_tp_gib: float = 2.108
    graphs_gib: float = 0.447
    graphs_gib_a_layer: float = 0.0141
    graphs_gib_a_sparse_layer: float = 0.0254


FITTED = Overheads()


class Budget(NamedTuple):
    """Bytes of one GPU."""

    weights: float
    activations: float
    libraries: float
    graphs: float
    # What --gpu-memory-utilization leaves. It may be below 0.
    cache: float


def budget(
    model: Model, stage: Stage, tp: int, engine: Engine, gpu_bytes: int, fitted: Overheads = FITTED
) -> Budget:
    weights = sharding.weight_bytes(model, stage, tp, engine.dtype_bytes)
    activations = _activation_bytes(model, stage, engine, fitted)
    libraries = GIB * (fitted.libraries_with_tp_gib if tp > 1 else fitted.libraries_gib)
    graphs = GIB * fitted.graphs_gib + GIB * sum(
        count * (fitted.graphs_gib_a_sparse_layer if layer.experts else fitted.graphs_gib_a_layer)
        for layer, count in stage.layers
    )
    taken = weights + activations + libraries + (graphs if engine.later else 0)
    return Budget(weights, activations, libraries, graphs, gpu_bytes * engine.utilization - taken)


def _activation_bytes(model: Model, stage: Stage, engine: Engine, fitted: Overheads) -> float:
    """vLLM's peak in a trial of the largest batch: a forward pass, and then the sampler."""
    hidden, attention = model.hidden_size, model.attention
    value_bytes = engine.max_num_batched_tokens * engine.dtype_bytes
    downs = [
        matrix
        for layer, _ in stage.layers
        for matrix in layer.matrices
        if matrix.name.endswith("down_proj")
    ]
    inner = max((matrix.inputs for matrix in downs if not matrix.experts), default=0)
    peak = fitted.forward_factor * value_bytes * (3 * inner + 4 * hidden)
    if attention.latent_size:
        tokens = min(_EXPANDED_TOKENS, max(8 * engine.max_model_len, 64 * engine.max_num_seqs))
        expanded = max(
            matrix.outputs for matrix in stage.layers[0][0].matrices if "kv_b_proj" in matrix.name
        )
        peak = max(peak, tokens * expanded * engine.dtype_bytes + value_bytes * 4 * hidden)
    if stage.last:
        # Each GPU of the stage samples from all the logits.
        logits = engine.max_num_seqs * model.vocabulary
        peak = max(peak, logits * (fitted.logit_bytes + engine.dtype_bytes) + value_bytes * hidden)
    if expert := max((matrix.inputs for matrix in downs if matrix.experts), default=0):
        # The experts' two workspaces are kept.
        row = max(expert, hidden) + max(2 * expert, hidden)
        peak += value_bytes * model.experts_per_token * row
    return peak
