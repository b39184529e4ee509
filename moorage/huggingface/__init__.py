"""Checkpointing for Hugging Face's Trainer: `Trainer(callbacks=[MoorageCallback()])`."""

from importlib.util import find_spec

if not all(map(find_spec, ("torch", "transformers", "accelerate"))):
    raise ModuleNotFoundError(
        "moorage.huggingface needs torch, transformers and accelerate; run: "
        'pip install "moorage[huggingface]"',
        name="transformers",
    )

from moorage.huggingface.callback import MoorageCallback

__all__ = ["MoorageCallback"]
