"""From a config.json to the model that it describes."""

from collections.abc import Mapping
from typing import Any

from moorage.errors import BadInputError
from moorage.llm.advice import layers, positions, quantisation, towers
from moorage.llm.advice.fields import Fields
from moorage.llm.advice.recognition import recognise
from moorage.llm.advice.shapes import Model, Tower


def read(values: Mapping[str, Any], quantization: str | None = None) -> Model:
    """`quantization` is vLLM's flag."""
    config = Fields(values)
    found = recognise(config)
    text, family = found.text, found.family
    hidden_size, attention = layers.hidden_size(text), layers.attention(found)
    if text.count("word_embed_proj_dim", default=hidden_size) != hidden_size:
        raise BadInputError(f"{found.architecture} cannot be modelled: it projects its embeddings")
    learned = family.learned_positions
    model = Model(
        architecture=found.architecture,
        layers=layers.layers(found),
        attention=attention,
        hidden_size=hidden_size,
        vocabulary=text.count("vocab_size", "padded_vocab_size"),
        tied=text.flag("tie_word_embeddings"),
        ends_on_every_stage=family.ends_on_every_stage,
        experts_per_token=layers.experts_per_token(found),
        position_parameters=positions.trained_tokens(text) * hidden_size if learned else 0,
        rotary_values=(
            0 if learned else positions.rotary_values(text, found.kind, attention.key_size)
        ),
        tower=towers.tower(config, found.multimodal, hidden_size) if found.multimodal else Tower(),
        longest_tokens=positions.longest_tokens(text, found.kind),
        agreed_tokens=positions.agreed_tokens(text, found.kind),
        default_tokens=positions.default_tokens(text, found.kind),
        allows_float16=family.allows_float16,
    )
    holder = config if config.has(*quantisation.KEYS) else text
    return quantisation.applied(model, holder.part(*quantisation.KEYS), quantization)
