"""One `Trainer.train`: save just before a step's batches are fetched, and carry on from there.

There, the logging, evaluation and saving of the step before are done. No callback is called then.
"""

import os
import signal
from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import ExportableState

from moorage.frameworks.training import TERMINATED_STATUS, Checkpoint, Settings, Training
from moorage.frameworks.wraps import Wraps
from moorage.huggingface.position import Position

Method = Callable[..., Any]

# The rest of TrainerState follows from the arguments, which may have changed.
_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


class Train:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self._wraps = Wraps()
        self._position = Position(trainer)
        # From when the checkpoint is read until all of it is restored.
        self._resumed: Checkpoint | None = None
        self.has_fetched = self._has_ended = False
        _disarm_jit_checkpoints(trainer)
        args = trainer.args
        self._training = Training(settings, "huggingface", args.process_index, args.world_size, [])

    def run(self, train: Method, path: Any) -> Any:
        try:
            named = "the Trainer's own last checkpoint" if path is True else path
            self._resumed = self._training.resume(self._dump, instead_of=named)
            self._attach()
            result = train(None if self._resumed else path)
            if self._training.is_terminated():
                raise SystemExit(TERMINATED_STATUS)
        except BaseException as error:
            self._training.end(error)
            raise
        finally:
            self._wraps.undo()
        self._training.end(None)
        return result

    def fence(self) -> None:
        self._training.fence()

    def _attach(self) -> None:
        trainer, wrap = self._trainer, self._wraps.add
        wrap(trainer, "_run_epoch", self._position.run_epoch)
        wrap(trainer, "get_resumed_dataloader", self._position.skip)
        wrap(trainer, "_load_rng_state", self._position.load_trainers_generators)
        wrap(trainer, "get_batch_samples", self._fetch)
        wrap(trainer, "_finalize_training", self._finalize)
        if self._resumed:
            wrap(trainer, "_init_training_state", self._load_progress)
            wrap(trainer, "_prepare_for_training", self._load_tensors)
            wrap(trainer, "_evaluate", self._evaluate)

    def _dump(self) -> Checkpoint:
        trainer = self._trainer
        # A schedule-free optimizer rewrites the weights in this call, which comes next anyway.
        trainer.optimizer.train()
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "trainer_state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "callbacks": {key: each.state() for key, each in self._callbacks().items()},
            "moorage": {
                "ended": self._has_ended,
                "stopped_early": self._has_ended
                and trainer.state.global_step < trainer.state.max_steps,
                "position": self._position.state(),
                "unlogged_loss": trainer._tr_loss,
                "unlogged_flos": trainer.current_flos,
                "logged_at": trainer._globalstep_last_logged,
            },
        }

    def _load_progress(self, init: Method, max_steps: int, *args: Any) -> tuple[int, int]:
        init(max_steps, *args)
        assert self._resumed
        state, ours = self._trainer.state, self._resumed["moorage"]
        vars(state).update(self._resumed["trainer_state"])
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            state.best_model_checkpoint = None
        for key, callback in self._callbacks().items():
            for name, value in (
                self._resumed["callbacks"].get(key, {}).get("attributes", {}).items()
            ):
                setattr(callback, name, value)
        if ours["stopped_early"] or state.global_step >= max_steps:
            return state.num_train_epochs, 0
        return self._position.load(ours["position"]), 0

    def _load_tensors(self, prepare: Method, *args: Any) -> Any:
        prepared = prepare(*args)
        assert self._resumed
        for name, part in self._parts().items():
            if name in self._resumed:
                part.load_state_dict(self._resumed.pop(name))
        return prepared

    def _load_logging(self) -> None:
        """The Trainer zeroes these after the other steps of a resume."""
        resumed, self._resumed = self._resumed, None
        if resumed:
            trainer, ours = self._trainer, resumed["moorage"]
            trainer._tr_loss.copy_(ours["unlogged_loss"])
            trainer._globalstep_last_logged = ours["logged_at"]
            trainer.current_flos = ours["unlogged_flos"]
            # The train_loss that it returns is a mean over this start's steps alone.
            trainer._total_loss_scalar = -trainer._tr_loss.item()
            if not self.has_fetched:
                self._position.set_generators(ours["position"]["now"])

    def _evaluate(self, evaluate: Method, *args: Any, **kwargs: Any) -> Any:
        """The first start has done eval_on_start, and early stopping has counted it."""
        return None if self._resumed else evaluate(*args, **kwargs)

    def _fetch(self, fetch: Method, batches: Any, count: int, device: Any) -> Any:
        self.has_fetched = True
        self._load_logging()
        self._position.catch_up(batches)
        step = self._trainer.state.global_step
        if self._position.is_known and signal.SIGTERM in self._training.tick(step):
            raise SystemExit(TERMINATED_STATUS)
        return self._position.fetch(fetch, batches, count, device)

    def _finalize(self, finalize: Method, *args: Any) -> Any:
        self._load_logging()
        if self.has_fetched:
            # Before load_best_model_at_end, which a restart does again.
            self._has_ended = True
            self._training.save_last(self._trainer.state.global_step)
        return finalize(*args)

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        parts = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "lr_scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                key = type(callback).__name__
                while key in found:
                    key += "'"
                found[key] = callback
        return found


def _disarm_jit_checkpoints(trainer: Any) -> None:
    """On SIGTERM it would write a checkpoint of its own, then end training as if it were done."""
    for callback in trainer.callback_handler.callbacks:
        if manager := getattr(callback, "jit_manager", None):
            callback.jit_manager = None
            if signal.getsignal(signal.SIGTERM) == manager._sigterm_handler:
                signal.signal(signal.SIGTERM, manager._original_sigterm_handler or signal.SIG_DFL)
