"""Counts the encoder of images that stands before a language model."""

from moorage.llm.advice.fields import Fields
from moorage.llm.advice.shapes import Tower


def _sizes(layers: int, width: int, inner: int) -> dict[str, object]:
    return {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}


# Their classes' own, by the whole model's type. SigLIP's and CLIP's are the same.
_DEFAULTS = {
    **dict.fromkeys(("kimi_k25", "kimi_vl"), _sizes(27, 1152, 4304)),
    "llama4": _sizes(34, 768, 5632),
    "mistral3": _sizes(24, 1024, 4096),
    "qwen2_vl": _sizes(32, 0, 0) | {"embed_dim": 1280},
    "qwen2_5_vl": _sizes(32, 3584, 3420),
    "qwen3_vl": _sizes(27, 1152, 4304) | {"deepstack_visual_indexes": [8, 16, 24]},
}


def tower(config: Fields, kind: str, hidden_size: int) -> Tower:
    vision = config.part("vision_config")
    vision = vision.over(_DEFAULTS.get(kind.removesuffix("_moe"), _sizes(12, 768, 3072)))
    width = vision.count("embed_dim", "hidden_size")
    inner = 4 * width if kind == "qwen2_vl" else vision.count("intermediate_size")
    gated = kind in ("mistral3", "qwen2_5_vl") or vision.text("model_type") == "pixtral"
    blocks = vision.count("depth", "num_hidden_layers") * width * (4 * width + (2 + gated) * inner)
    # Most projectors take four patches at once.
    merger = 4 * width * (4 * width + hidden_size)
    if kind.startswith(("qwen", "kimi")):
        return Tower(blocks + merger * (1 + len(vision.items(int, "deepstack_visual_indexes"))))
    if kind == "llama4":
        adapter = vision.count("projector_output_dim", default=4096)
        return Tower(blocks + adapter * (inner + adapter + hidden_size))
    if kind == "gemma3":
        return Tower(blocks, width * hidden_size)
    return Tower(blocks + hidden_size * (width + hidden_size))
