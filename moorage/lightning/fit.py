"""One `Trainer.fit`: save just before a batch is fetched, and carry on from that very point.

There, validation, schedulers and every hook of the batch before are done. Lightning has no hook
at that point, and its own restart guesses from counters what is left to do, so both are replaced.
"""

import os
import signal
from collections.abc import Callable
from typing import Any

from moorage.errors import CheckpointError
from moorage.frameworks.training import TERMINATED_STATUS, Checkpoint, Settings, Training
from moorage.frameworks.wraps import Wraps
from moorage.lightning.metrics import Metrics
from moorage.lightning.package import module_of
from moorage.lightning.position import Position
from moorage.protocol.job import SOCKET_VARIABLE

Method = Callable[..., Any]


class Fit:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._wraps = Wraps()
        self._position, self._metrics = Position(trainer), Metrics(trainer)
        # What is ours to restore, from when the checkpoint is read until that is done.
        self._resumed: dict[str, Any] | None = None
        self._has_advanced = self._has_ended = False
        self._training = Training(
            settings, "lightning", trainer.global_rank, trainer.world_size, _requeue_signal(trainer)
        )

    def attach(self) -> None:
        trainer, wrap = self._trainer, self._wraps.add
        wrap(trainer._signal_connector, "register_signal_handlers", lambda register: None)
        wrap(trainer._checkpoint_connector, "resume_start", self._read)
        wrap(self._fit_loop, "run", self._run)
        wrap(self._fit_loop, "_load_combined_loader_states", self._position.before_first_iter)
        wrap(self._fit_loop, "on_advance_start", self._start_epoch)
        wrap(self._epoch_loop, "on_run_start", self._start_batches)
        wrap(self._epoch_loop, "advance", self._advance)
        wrap(self._epoch_loop._results, "update_metrics", self._metrics.update)

    def end(self, error: BaseException | None) -> None:
        self._wraps.undo()
        self._training.end(error)

    def _read(self, read: Method, path: Any = None, *args: Any, **kwargs: Any) -> None:
        checkpoint = self._training.resume(self._dump, instead_of=path)
        if checkpoint is None:
            read(path, *args, **kwargs)
            return
        loop = checkpoint["loops"]["fit_loop"]
        self._resumed = checkpoint["moorage"] | {
            "loop": loop,
            "loaders": loop["state_dict"].pop("combined_loader", []),
        }
        self._trainer._checkpoint_connector._loaded_checkpoint = checkpoint

    def _dump(self) -> Checkpoint:
        trainer = self._trainer
        checkpoint: Checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        _drop_unsaveable_hyperparameters(checkpoint)
        module = trainer.lightning_module
        checkpoint["moorage"] = {
            "ended": self._has_ended,
            "should_stop": bool(trainer.should_stop),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "position": self._position.state(),
            "metrics": self._metrics.state(),
            # A callback may have thawed some since the start.
            "trainable": {name: p.requires_grad for name, p in module.named_parameters()},
            # Only the module knows whether it is in the middle of accumulating them.
            "gradients": {}
            if module.automatic_optimization
            else {name: p.grad for name, p in module.named_parameters() if p.grad is not None},
        }
        return checkpoint

    def _run(self, run: Method) -> None:
        trainer = self._trainer
        for optimizer in trainer.optimizers:
            if hasattr(optimizer, "consolidate_state_dict"):
                raise CheckpointError(
                    f"MoorageCallback does not support the sharded {type(optimizer).__name__}"
                )
        if resumed := self._resumed:
            self._forget_restart()
            trainer.should_stop = resumed["should_stop"]
            self._metrics.load(resumed["metrics"])
            self._position.prepare(resumed["position"])
            if resumed["ended"]:
                self._position.load_between_epochs(resumed["position"], resumed["loaders"])
                self._resumed = None
        run()
        if self._has_advanced:
            # After on_train_end, which a restart that has nothing left to train does not call.
            self._has_ended = True
            self._training.save_last(trainer.global_step)
        if self._training.is_terminated():
            raise self._termination()

    def _start_epoch(self, start: Method) -> None:
        if self._resumed:
            # The epoch's counters have moved, and its on_train_epoch_start hooks have run.
            stages = module_of(self._trainer, "loops.fit_loop").RestartStage
            self._fit_loop._restart_stage = stages.RESTARTED_MID_EPOCH
            if bar := self._trainer.progress_bar_callback:
                bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            self._restart_weight_averaging()
        else:
            self._metrics.start_epoch()
        start()

    def _restart_weight_averaging(self) -> None:
        """That callback puts its scheduler in place in this hook, and averages once an epoch."""
        trainer = self._trainer
        averaging = module_of(trainer, "callbacks").StochasticWeightAveraging
        for callback in trainer.callbacks:
            if isinstance(callback, averaging) and trainer.current_epoch <= callback.swa_end:
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def _start_batches(self, start: Method, fetcher: Any) -> None:
        resumed, self._resumed = self._resumed, None
        if not resumed:
            self._position.start_epoch(start, fetcher)
            return
        # The epoch loop has just zeroed its counters. Resuming keeps it from starting the loaders.
        self._fit_loop.load_state_dict(resumed["loop"])
        start(fetcher)
        self._forget_restart()
        self._trainer.accumulate_grad_batches = resumed["accumulate_grad_batches"]
        for name, parameter in self._trainer.lightning_module.named_parameters():
            parameter.requires_grad_(resumed["trainable"].get(name, parameter.requires_grad))
            if name in resumed["gradients"]:
                parameter.grad = resumed["gradients"][name].to(parameter.device)
        self._position.load(resumed["position"], resumed["loaders"], self._training.say)

    def _advance(self, advance: Method, fetcher: Any) -> None:
        trainer, loop = self._trainer, self._epoch_loop
        self._has_advanced = True
        # It is restarting only from a ckpt_path, and may then still owe a validation.
        if loop._accumulated_batches_reached() and not loop.restarting:
            signals = self._training.tick(trainer.global_step)
            if signal.SIGTERM in signals:
                raise self._termination()
            for number in signals:
                self._answer_requeue_signal(number)
        self._position.advance(advance, fetcher)
        # If no optimizer has stepped, nothing else keeps a callback from swapping the weights.
        self._training.fence()

    def _answer_requeue_signal(self, number: int) -> None:
        trainer = self._trainer
        if os.environ.get(SOCKET_VARIABLE):
            self._training.say(
                f"saved step {trainer.global_step} for {signal.Signals(number).name}; Moorage, and "
                "not Lightning, requeues this job: at its time limit, with --ckpt-continue"
            )
            return
        # Nobody else would requeue it. Lightning does, but writes no checkpoint beside ours.
        wraps = Wraps()
        wraps.add(trainer, "save_checkpoint", lambda *args, **kwargs: None)
        try:
            trainer._signal_connector._slurm_sigusr_handler_fn(number, None)
        finally:
            wraps.undo()

    def _forget_restart(self) -> None:
        for loop in (self._fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()

    def _termination(self) -> BaseException:
        kind: type[SystemExit] = module_of(self._trainer, "utilities.exceptions").SIGTERMException
        return kind(TERMINATED_STATUS)


def _requeue_signal(trainer: Any) -> list[int]:
    """The signal on which Lightning would have saved and requeued, if any."""
    environment = trainer._accelerator_connector.cluster_environment
    slurm = module_of(trainer, "plugins.environments").SLURMEnvironment
    if not isinstance(environment, slurm) or not environment.auto_requeue:
        return []
    number = environment.requeue_signal
    return [number] if signal.getsignal(number) == signal.SIG_DFL else []


def _drop_unsaveable_hyperparameters(checkpoint: Checkpoint) -> None:
    """They may be any object, and the script makes them again at every start."""
    for prefix in ("", "datamodule_"):
        checkpoint.pop(f"{prefix}hparams_type", None)
        if (key := f"{prefix}hyper_parameters") in checkpoint:
            checkpoint[key] = {k: v for k, v in checkpoint[key].items() if _is_plain(v)}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
