"""The callback that users add.

A callback is never shown its Trainer, and is first called after the Trainer has settled where to
start. So making one wraps `Trainer.train`, which stays as it was for trainers without one.
"""

import functools
import os
from typing import Any

from transformers import Trainer, TrainerCallback

from moorage.errors import CheckpointError
from moorage.frameworks.training import Settings
from moorage.huggingface.train import Train


class MoorageCallback(TrainerCallback):  # type: ignore[misc]
    """Saves, answers notices, and resumes `Trainer.train`. Takes `Checkpointer`'s arguments."""

    def __init__(self, directory: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._settings = Settings(directory, options)
        self._train: Train | None = None
        _wrap_train()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_train": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._settings, self._train = state["_settings"], None
        _wrap_train()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._train or not self._train.has_fetched:
            raise CheckpointError(
                "this Trainer has replaced the training loop, or its get_batch_samples is never "
                "called, so MoorageCallback can neither save nor resume it"
            )

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The step itself fences, but a scaler may skip it, and evaluation may then swap weights.
        if self._train:
            self._train.fence()


@functools.cache
def _wrap_train() -> None:
    train = Trainer.train

    @functools.wraps(train)
    def train_with_moorage(
        trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kw: Any
    ) -> Any:
        ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, MoorageCallback)]
        if not ours:
            return train(trainer, resume_from_checkpoint, trial, *args, **kw)
        if len(ours) > 1:
            raise CheckpointError("the Trainer has more than one MoorageCallback; keep one")
        (callback,) = ours
        _refuse_unsupported(trainer, trial, callback._settings)
        callback._train = Train(trainer, callback._settings)
        try:
            return callback._train.run(
                lambda path: train(trainer, path, trial, *args, **kw), resume_from_checkpoint
            )
        finally:
            callback._train = None

    Trainer.train = train_with_moorage


def _refuse_unsupported(trainer: Any, trial: Any, settings: Settings) -> None:
    sharded = {
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "a model that is sharded as it loads": trainer.is_distributed_loading_by_transformers,
        "tensor parallelism": trainer.get_tp_size() > 1,
        "XLA": trainer.args.device.type == "xla",
    }
    for what in (what for what, used in sharded.items() if used):
        raise CheckpointError(
            f"MoorageCallback does not support {what}; use one device or DDP, or "
            "moorage.Checkpointer in a loop of your own"
        )
    if trial is not None:
        raise CheckpointError("MoorageCallback resumes one training, not a hyperparameter search")
    if trainer.args.auto_find_batch_size:
        raise CheckpointError(
            "MoorageCallback cannot keep its place in the data under auto_find_batch_size; "
            "set the batch size"
        )
    if settings.folder == os.path.realpath(trainer.args.output_dir):
        raise CheckpointError(
            f"{settings.folder} is also the Trainer's output_dir, where it would take Moorage's "
            "checkpoints for its own and delete them; name another folder, or one inside it"
        )
