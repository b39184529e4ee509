"""The callback that users add. It holds only settings between fits, so it can be pickled."""

import os
from typing import Any

from moorage.errors import CheckpointError
from moorage.lightning.package import module_of, preferred

# Before any import of torch, so that a missing extra is named as such.
_Callback = preferred().Callback

from moorage.frameworks.training import Settings  # noqa: E402
from moorage.lightning.fit import Fit  # noqa: E402


class MoorageCallback(_Callback):  # type: ignore[misc,valid-type]
    """Saves, answers notices, and resumes `Trainer.fit`. Takes `Checkpointer`'s arguments."""

    def __init__(self, directory: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._settings = Settings(directory, options)
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        callbacks = module_of(trainer, "callbacks")
        kinds = callbacks.LearningRateFinder, callbacks.BatchSizeFinder
        finders = [each for each in trainer.callbacks if isinstance(each, kinds)]
        if any(finder._early_exit for finder in finders):
            return  # A Tuner's trial, and not the training.
        if finders:
            raise CheckpointError(
                f"MoorageCallback cannot resume beside a {type(finders[0]).__name__}, which loads "
                "checkpoints of its own; use Tuner before fit instead"
            )
        if sum(isinstance(each, MoorageCallback) for each in trainer.callbacks) > 1:
            raise CheckpointError("the Trainer has more than one MoorageCallback; keep one")
        _refuse_sharding(trainer)
        self._fit = Fit(trainer, self._settings)
        self._fit.attach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.end(error)


def _refuse_sharding(trainer: Any) -> None:
    kinds, strategy = module_of(trainer, "strategies"), trainer.strategy
    whole = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy)
    if not whole or isinstance(strategy, kinds.DeepSpeedStrategy | kinds.SingleDeviceXLAStrategy):
        raise CheckpointError(
            f"MoorageCallback does not support {type(strategy).__name__}; use one device or DDP, "
            "or moorage.Checkpointer in a loop of your own"
        )
