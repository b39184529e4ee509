"""However the demo ends, it leaves no process behind, and no folder that nobody wants."""

import contextlib
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from moorage.errors import BadInputError
from moorage.sandbox.cluster import Sandbox

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Cleanup:
    """Turns the first signal into SystemExit, but never in the middle of cleaning up."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._shielded = False

    @contextlib.contextmanager
    def workspace(self, wanted: Path | None) -> Iterator[Path]:
        """`wanted` stays. A temporary folder stays only after a failure, for its logs."""
        # A signal that the caller ignores, as nohup does, stays ignored.
        heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        folder = _empty_folder(wanted) if wanted else Path(tempfile.mkdtemp(prefix="moorage-demo-"))
        before = {number: signal.signal(number, self._on_signal) for number in heeded}
        keep = wanted is not None
        try:
            yield folder
        except Exception as error:
            has_logs = any(folder.iterdir())
            keep = has_logs and (keep or not isinstance(error, BrokenPipeError))
            raise
        finally:
            self._shielded = True
            if not keep and wanted is None:
                shutil.rmtree(folder, ignore_errors=True)
            for number, handler in before.items():
                signal.signal(number, handler)
            if keep:
                print(f"moorage: the demo's logs are in {folder}", file=sys.stderr)

    @contextlib.contextmanager
    def sandbox(self, folder: Path) -> Iterator[None]:
        """Brings down the sandbox in `folder`, however far it came up."""
        try:
            yield
        finally:
            self._shielded = True
            # No sandbox got as far as its first file.
            with contextlib.suppress(BadInputError):
                Sandbox(folder).down()
            self._shielded = False
            if self._signal:
                raise SystemExit(128 + self._signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._signal is None:
            self._signal = number
            if not self._shielded:
                # asyncio, which asks the planner, would swallow an exception of our own.
                raise SystemExit(128 + number)


def _empty_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier run's checkpoints and logs would be taken for this one's.
        if any(folder.iterdir()):
            raise BadInputError(f"--dir={folder}: not empty; name a new or empty folder")
    except OSError as error:
        raise BadInputError(f"--dir={folder}: {error.strerror}") from None
    return folder.absolute()
