"""Checkpointing for Lightning: `Trainer(callbacks=[MoorageCallback()])`."""

from moorage.lightning.callback import MoorageCallback

__all__ = ["MoorageCallback"]
