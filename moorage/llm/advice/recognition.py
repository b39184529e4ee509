"""Tells a config's family, or refuses it by name."""

import re
from typing import NamedTuple

from moorage.errors import BadInputError
from moorage.llm.advice.families import BY_CLASS, FAMILIES, MULTIMODAL, NESTED_SIZES, Family
from moorage.llm.advice.fields import Fields
from moorage.units import printable

_RECURRENT = re.compile(
    "mamba|ssm_|rwkv|recurrent|^linear_(att|conv|key)|^conv(_kernel|_L_cache|$)|^state_size"
    "|^hybrid_override"
)
_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention")


class Recognised(NamedTuple):
    architecture: str
    # The language model's `model_type`, and its fields with their defaults.
    kind: str
    family: Family
    text: Fields
    # The whole model's `model_type`, if it takes images.
    multimodal: str | None


def recognise(config: Fields) -> Recognised:
    classes, model_type = config.items(str, "architectures"), config.text("model_type")
    if not classes and not model_type:
        if base := config.text("base_model_name_or_path"):
            raise BadInputError(f"it is an adapter's config; give its base, {printable(base)}")
        raise BadInputError("it has no `architectures` or `model_type`; is it a config.json?")
    # vLLM goes by the class.
    known = next((name for name in classes if name in BY_CLASS), None)
    name = printable(known or (classes[0] if classes else model_type), 80)
    kind = BY_CLASS[known] if known else "" if classes else model_type
    text = config.part("text_config") if config.has("text_config") else config
    multimodal = kind if kind in MULTIMODAL else None
    if multimodal:
        named = text.text("model_type")
        kind = named if named and not named.startswith(multimodal) else MULTIMODAL[kind].text
        name += "" if kind in FAMILIES else f" around {printable(kind, 40)}"
    if why := _obstacle(config, text) or ("" if kind in FAMILIES else _unknown(name, model_type)):
        raise BadInputError(f"{name} cannot be modelled: {why}")
    if text is not config:
        text = text.over(NESTED_SIZES.get(kind, {}))
        # Mistral 3's class saves a `true` here, whatever its language model does.
        if config.has("tie_word_embeddings") and multimodal != "mistral3":
            text = text.over({"tie_word_embeddings": config.flag("tie_word_embeddings")})
    return Recognised(name, kind, FAMILIES[kind], text.over(FAMILIES[kind].defaults), multimodal)


def _obstacle(config: Fields, text: Fields) -> str:
    if config.flag("is_encoder_decoder") or text.flag("add_cross_attention"):
        return "it is an encoder-decoder"
    layers = text.items(str, "layer_types", "layers_block_type")
    keys = [key for key in text.values if text.has(key)]
    if any(map(_RECURRENT.search, [config.text("model_type"), *keys, *layers])):
        return "it has state-space or linear-attention layers, whose state is no KV cache"
    if odd := [layer for layer in layers if layer not in _ATTENTION]:
        return f"it has layers of the type {printable(odd[0], 40)}"
    if text.has("index_topk"):
        return "its sparse attention has a cache of its own"
    if text.values.get("num_kv_shared_layers"):
        return "its layers share their caches"
    return ""


def _unknown(name: str, model_type: str) -> str:
    if re.search("Classification|MaskedLM|Reward|QuestionAnswering|(?<!Head)Model$", name):
        return "it is not a generating model, and keeps no KV cache between steps"
    known = ", ".join(sorted({*FAMILIES, *MULTIMODAL} - {model_type}))
    return f"it is none of the known architectures ({known})"
