"""Reads the matrices and the window of each layer."""

from moorage.errors import BadInputError
from moorage.llm.advice.fields import Fields
from moorage.llm.advice.recognition import Recognised
from moorage.llm.advice.shapes import Attention, Layer, Matrix

_MOST_LAYERS = 1000
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")


def hidden_size(text: Fields) -> int:
    return text.count("hidden_size", "n_embd", "n_embed")


def attention(found: Recognised) -> Attention:
    text = found.text
    heads = text.count("num_attention_heads", "n_head")
    if _is_latent(found):
        rotary = text.count("qk_rope_head_dim")
        key_size = text.count("qk_nope_head_dim") + rotary
        latent_size = text.count("kv_lora_rank") + rotary
        return Attention(heads, heads, key_size, text.count("v_head_dim"), latent_size)
    if text.flag("multi_query") and not text.flag("new_decoder_architecture"):
        kv_heads = 1
    else:
        spellings = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num")
        kv_heads = text.count(*spellings, default=heads)
    if heads % kv_heads:
        raise BadInputError(f"its {heads} attention heads cannot share {kv_heads} KV heads evenly")
    size = text.count("head_dim", "kv_channels", default=max(1, hidden_size(text) // heads))
    return Attention(heads, kv_heads, size, size)


def experts_per_token(found: Recognised) -> int:
    if not found.family.block:
        return 0
    chosen, experts = found.text.count("num_experts_per_tok", "experts_per_token"), _experts(found)
    if chosen > experts:
        raise BadInputError(f"each token is to take {chosen} experts, and there are {experts}")
    return chosen


def layers(found: Recognised) -> tuple[Layer, ...]:
    count = found.text.count("num_hidden_layers", "n_layer", "num_layers")
    if count > _MOST_LAYERS:
        raise BadInputError(f"it has {count:,} layers; at most {_MOST_LAYERS:,} can be modelled")
    attending = _attention_matrices(found)
    return tuple(
        Layer(attending + (_sparse(found) if _is_sparse(found, at) else _dense(found)), window)
        for at, window in enumerate(_windows(found, count))
    )


def _is_latent(found: Recognised) -> bool:
    return "kv_lora_rank" in found.family.defaults


def _experts(found: Recognised) -> int:
    return found.text.count(*_EXPERTS)


def _attention_matrices(found: Recognised) -> tuple[Matrix, ...]:
    text, hidden = found.text, hidden_size(found.text)
    heads, kv_heads, key_size, value_size, latent_size = attention(found)
    out = Matrix("self_attn.o_proj", hidden, heads * value_size, "inputs")
    query: tuple[Matrix, ...] = (Matrix("self_attn.q_proj", heads * key_size, hidden, "outputs"),)
    if not latent_size:
        key = Matrix("self_attn.k_proj", kv_heads * key_size, hidden, "kv")
        return (*query, key, key._replace(name="self_attn.v_proj"), out)
    if query_rank := text.count("q_lora_rank", default=0, least=0):
        query = (
            Matrix("self_attn.q_a_proj", query_rank, hidden, "nothing"),
            Matrix("self_attn.q_b_proj", heads * key_size, query_rank, "outputs"),
        )
    expanded = heads * (text.count("qk_nope_head_dim") + value_size)
    return (
        *query,
        Matrix("self_attn.kv_a_proj_with_mqa", latent_size, hidden, "nothing"),
        Matrix("self_attn.kv_b_proj", expanded, text.count("kv_lora_rank"), "outputs"),
        out,
    )


def _feed_forward(found: Recognised, name: str, inner: int, experts: int = 0) -> tuple[Matrix, ...]:
    hidden = hidden_size(found.text)
    up = Matrix(f"{name}.up_proj", inner, hidden, "outputs", experts)
    down = Matrix(f"{name}.down_proj", hidden, inner, "inputs", experts)
    return (up._replace(name=f"{name}.gate_proj"), up, down) if found.family.gated else (up, down)


def _dense(found: Recognised) -> tuple[Matrix, ...]:
    spellings = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
    usual = None if found.family.gated else 4 * hidden_size(found.text)
    inner = found.text.count("intermediate_size_mlp", default=0) or found.text.count(
        *spellings, default=usual
    )
    return _feed_forward(found, found.family.block or "mlp", inner)


def _sparse(found: Recognised) -> tuple[Matrix, ...]:
    text, block, experts = found.text, found.family.block, _experts(found)
    inner = text.count("moe_intermediate_size", "intermediate_size")
    router = Matrix(f"{block}.gate", experts, hidden_size(text), "nothing")
    matrices = (router, *_feed_forward(found, f"{block}.experts.0", inner, experts))
    if shared := text.count("n_shared_experts", default=0, least=0):
        return matrices + _feed_forward(found, f"{block}.shared_experts", shared * inner)
    always = inner if found.kind == "llama4_text" else 0
    if shared := text.count("shared_expert_intermediate_size", default=always, least=0):
        return matrices + _feed_forward(found, f"{block}.shared_expert", shared)
    return matrices


def _is_sparse(found: Recognised, at: int) -> bool:
    text = found.text
    if not found.family.block or at in text.items(int, "mlp_only_layers"):
        return False
    return (
        at >= text.count("first_k_dense_replace", default=0, least=0)
        and at % text.count("moe_layer_freq", default=1) == 0
        and (at + 1) % text.count("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        == 0
    )


def _windows(found: Recognised, count: int) -> list[int | None]:
    text, every = found.text, found.family.full_every
    if isinstance(pattern := text.values.get("sliding_window"), list) and pattern:
        # Mistral's own form: a window or null for each of a few layers, repeated.
        each = Fields({str(at): window for at, window in enumerate(pattern)}, "sliding_window.")
        return [each.count(str(at % len(pattern)), default=0) or None for at in range(count)]
    window = text.count("sliding_window", "attention_chunk_size", default=0, least=0)
    if not window or not text.flag("use_sliding_window", default=True):
        return [None] * count
    if types := text.items(str, "layer_types"):
        if len(types) != count:
            raise BadInputError(f"it has {count} layers, and {len(types)} layer_types")
        return [None if each == "full_attention" else window for each in types]
    if every:
        spelled = text.values.get("sliding_window_pattern")
        if isinstance(spelled, str) and spelled:
            every = len(spelled)
        else:
            every = text.count("sliding_window_pattern", "_sliding_window_pattern", default=every)
        return [window if (at + 1) % every else None for at in range(count)]
    first = text.count("max_window_layers", default=0, least=0)
    return [window if at >= first else None for at in range(count)]
