"""How long a model's context may be, by vLLM's rules, and what its positions take."""

from moorage.llm.advice.fields import Fields

# vLLM's, and that of most classes in transformers.
_UNSAID_TOKENS = 2048
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_STRETCHING = ("linear", "dynamic")


def trained_tokens(text: Fields) -> int:
    said = [text.count(key) for key in _LENGTHS if text.has(key)]
    return min(said, default=_UNSAID_TOKENS)


def longest_tokens(text: Fields, kind: str) -> int:
    if text.has("model_max_length"):
        return text.count("model_max_length")
    # Gemma 3's length is already the stretched one.
    return trained_tokens(text) if kind == "gemma3_text" else _stretched(text, _ropes(text)[0])


def agreed_tokens(text: Fields, kind: str) -> int:
    """What every release allows. For YaRN, 0.28 goes by its factor, and 0.32 ignores that."""
    rope = _ropes(text)[0]
    if _kind(rope) != "yarn" or text.has("model_max_length"):
        return longest_tokens(text, kind)
    return min(trained_tokens(text), _yarn_tokens(text, rope))


def default_tokens(text: Fields, kind: str) -> int:
    longest = agreed_tokens(text, kind)
    if _kind(_ropes(text)[0]) in ("longrope", "su"):
        return text.count("original_max_position_embeddings", default=longest)
    return longest


def rotary_values(text: Fields, kind: str, head_size: int) -> int:
    """vLLM keeps a cosine or a sine for each position and rotated dimension: gigabytes at most."""
    ropes = _ropes(text)
    if kind == "gemma3_text" and len(ropes) == 1:
        ropes.append(Fields({}))
    share = text.over(ropes[0].values).factor("partial_rotary_factor", "rotary_pct")
    size = text.count("qk_rope_head_dim", "rotary_dim", default=int(head_size * min(1, share)))
    # For the positions of videos, its tables are four times as long.
    return size * sum(
        _stretched(text, rope) * (4 if rope.has("mrope_section") else 1) for rope in ropes
    )


def _ropes(text: Fields) -> list[Fields]:
    """One for each type of layer."""
    rope = text.part("rope_parameters", "rope_scaling")
    nested = [rope.part(key) for key, value in rope.values.items() if isinstance(value, dict)]
    return nested or [rope]


def _kind(rope: Fields) -> str:
    return rope.text("rope_type", "type")


def _yarn_tokens(text: Fields, rope: Fields) -> int:
    original = rope.count("original_max_position_embeddings", default=trained_tokens(text))
    return max(1, int(original * rope.factor("factor")))


def _stretched(text: Fields, rope: Fields) -> int:
    trained = trained_tokens(text)
    if _kind(rope) == "yarn":
        return max(trained, _yarn_tokens(text, rope))
    return max(1, int(trained * rope.factor("factor"))) if _kind(rope) in _STRETCHING else trained
