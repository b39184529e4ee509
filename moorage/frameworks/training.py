"""One call of `fit` or `train`, as a Checkpointer sees it: resume, tick, and end."""

import inspect
import os
import signal
from collections.abc import Callable
from typing import Any

from moorage.checkpoint.checkpointer import Checkpointer
from moorage.checkpoint.log import say
from moorage.errors import CheckpointError
from moorage.frameworks.signals import Signals
from moorage.protocol.job import DIRECTORY_VARIABLE
from moorage.units import printable

Checkpoint = dict[str, Any]

TERMINATED_STATUS = 128 + signal.SIGTERM

# The second fold of a cross-validation would otherwise "resume" the first, and train nothing.
_finished_folders: set[str] = set()


class Settings:
    """Checkpointer's arguments, kept until the ranks exist."""

    def __init__(self, directory: str | os.PathLike[str] | None, options: dict[str, Any]) -> None:
        inspect.signature(Checkpointer).bind(directory, **options)
        self.directory, self.options = directory, options

    @property
    def folder(self) -> str:
        named = self.directory or os.environ.get(DIRECTORY_VARIABLE, "")
        return os.path.realpath(os.path.expanduser(named)) if named else ""


class _State:
    """Has the framework dump its state only when a save needs it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.waiting_room: Any = None
        self.dump: Callable[[], Checkpoint] = dict
        self.loaded: Checkpoint | None = None
        self.dumps = 0

    def state_dict(self) -> Checkpoint:
        self.dumps += 1
        return self.dump()

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self.loaded = checkpoint

    def __moorage_room__(self, shape: tuple[int, ...]) -> Any:
        from moorage.offload.waiting import WaitingRoom

        self.waiting_room = self.waiting_room or WaitingRoom(self._folder)
        return self.waiting_room.tensor(shape)


class Training:
    """All ranks make the same calls. `save_signals` ask for a save, as SIGTERM always does."""

    def __init__(
        self, settings: Settings, framework: str, rank: int, ranks: int, save_signals: list[int]
    ) -> None:
        self._folder, self._framework = settings.folder, framework
        self._rank, self._ranks = rank, ranks
        self._state = _State(self._folder)
        self._has_ticked = False
        self._ckpt = Checkpointer(settings.directory, **settings.options)
        self._signals = Signals([signal.SIGTERM, *save_signals])

    def resume(self, dump: Callable[[], Checkpoint], instead_of: object) -> Checkpoint | None:
        """The newest whole checkpoint. `dump` makes those to come, with a dict under "moorage"."""
        step = self._ckpt.restore(self._state)
        checkpoint, self._state.loaded = self._state.loaded, None
        self._state.waiting_room = None
        self._state.dump = lambda: self._labelled(dump())
        if checkpoint is None:
            return None
        folder = printable(self._folder)
        self._check(checkpoint.get("moorage"), folder)
        self.say(
            f"resuming at step {step} from {folder}"
            + (f", and not from {printable(str(instead_of))}" if instead_of else "")
            + ("; training had ended there" if checkpoint["moorage"]["ended"] else "")
        )
        return checkpoint

    def tick(self, step: int) -> set[int]:
        """Between two steps. Returns the signals that came, once this step is durable."""
        dumps = self._state.dumps
        self._ckpt.tick(step, self._state)
        # The first tick dumps the state once only to check it.
        has_saved = self._state.dumps - dumps > (0 if self._has_ticked else 1)
        self._has_ticked = True
        signals = self._signals.take()
        # After SIGTERM it is `end` that waits for the tick's own save.
        if signals and not (has_saved and signals == {signal.SIGTERM}):
            self._ckpt.save(step, self._state).wait("durable")
        if signal.SIGTERM in signals:
            self._ckpt.close()
            self.say(f"stopping for SIGTERM; step {step} is saved")
        return signals

    def save_last(self, step: int) -> None:
        """Returns once the weights may change again."""
        self._ckpt.save(step, self._state).wait("captured")

    def is_terminated(self) -> bool:
        return signal.SIGTERM in self._signals.take()

    def fence(self) -> None:
        self._ckpt.fence()

    def end(self, error: BaseException | None) -> None:
        """Only without an error does Moorage hear that the job has finished."""
        try:
            self._ckpt.__exit__(type(error) if error else None, error, None)
        finally:
            self._signals.close()
        if error is None:
            _finished_folders.add(self._folder)

    def say(self, text: str) -> None:
        if self._rank == 0:
            say(text)

    def _labelled(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint["moorage"] |= {"framework": self._framework, "ranks": self._ranks}
        return checkpoint

    def _check(self, label: Any, folder: str) -> None:
        if not isinstance(label, dict) or label.get("framework") != self._framework:
            raise CheckpointError(
                f"{folder} holds checkpoints that moorage.{self._framework} did not save; "
                "name another folder"
            )
        if self._folder in _finished_folders:
            raise CheckpointError(
                f"{folder} holds a training that this process has just finished; give each "
                "training a MoorageCallback with a folder of its own"
            )
        if label["ranks"] != self._ranks:
            raise CheckpointError(
                f"the training in {folder} ran on {label['ranks']} rank(s), and this job has "
                f"{self._ranks}; its place in the data holds only for {label['ranks']}"
            )


def check_same_epochs(saved_batches: float, batches: float) -> None:
    if saved_batches != batches:
        raise CheckpointError(
            f"an epoch had {saved_batches} batches when the checkpoint was saved, and now has "
            f"{batches}; resume with the same data and batch size, or name another folder"
        )
